"""One run of a script in a process of its own. It is kept, so that a stopped job can go on."""

import ast
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

from tools.scores.turns import take_turns, time_within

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
    output = _kept(name, seed, steps)
    if not output.exists():
        _finish(_launch(name, seed, steps, output))
    return _read(name, seed, output)


def run_in_turns(names, seed):
    """Times scripts in short turns, so that a change in the machine's speed hits all."""
    outputs = [_kept(name, seed) for name in names]
    if not all(output.exists() for output in outputs):
        drafts = [output.with_suffix(".draft") for output in outputs]
        processes = [_launch(name, seed, None, x) for name, x in zip(names, drafts, strict=True)]
        for process, turns, draft in zip(processes, take_turns(processes), drafts, strict=True):
            _finish(process)
            found = json.loads(draft.read_text())
            found["seconds"] = time_within(turns, found["start"], found["start"] + found["seconds"])
            draft.with_suffix(".json").write_text(json.dumps(found))
    return [_read(name, seed, output) for name, output in zip(names, outputs, strict=True)]


def _kept(name, seed, steps=None):
    KEPT.mkdir(parents=True, exist_ok=True)
    return KEPT / f"{name}-{digest(name)}-{seed}-{steps or 'all'}.json"


def _launch(name, seed, steps, output):
    command = [sys.executable, HERE / "one_run.py", output, script(name), f"--seed={seed}"]
    command += [f"--steps={steps}"] if steps else []
    quiet = os.environ | {"MPLBACKEND": "Agg", "TQDM_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=quiet, stdout=subprocess.DEVNULL)


def _finish(process):
    if process.wait():
        raise subprocess.CalledProcessError(process.returncode, process.args)


def _read(name, seed, output):
    found = json.loads(output.read_text())
    if found.pop("start", None) is not None:
        found["seconds"] = round(found["seconds"], 1)
    print(f"{name}, seed {seed}, {found['steps']:,} steps: {found['score']}", flush=True)
    return found
