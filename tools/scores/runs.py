"""One run of a script in a process of its own. It is kept, so that a stopped job can go on."""

import ast
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
KEPT = ROOT / "build" / "scores"


def script(name):
    return (HERE if name.startswith("sb3_") else ROOT / "gallery" / "training") / f"{name}.py"


def digest(name):
    """Identifies a script's code, whatever its prose and its layout."""
    _, *code = ast.parse(script(name).read_text(encoding="utf-8")).body
    return hashlib.sha256("\n".join(map(ast.unparse, code)).encode()).hexdigest()[:16]


def run(name, seed, steps=None):
    output = KEPT / f"{name}-{digest(name)}-{seed}-{steps or 'all'}.json"
    if not output.exists():
        KEPT.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, HERE / "one_run.py", output, script(name), f"--seed={seed}"]
        command += [f"--steps={steps}"] if steps else []
        quiet = os.environ | {"MPLBACKEND": "Agg", "TQDM_DISABLE": "1", "OMP_NUM_THREADS": "1"}
        subprocess.run(command, env=quiet, stdout=subprocess.DEVNULL, check=True)
    found = json.loads(output.read_text())
    print(f"{name}, seed {seed}, {found['steps']:,} steps: {found['score']}", flush=True)
    return found
