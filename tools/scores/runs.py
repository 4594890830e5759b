"""One run of a script in a process of its own. It is kept, so that a stopped job can go on."""

import ast
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tools.scores.turns import take_turns, time_within

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
KEPT = ROOT / "build" / "scores"


def script(name):
    """The scripts that only race are here, and the others in the gallery."""
    own = HERE / f"{name}.py"
    return own if own.exists() else ROOT / "gallery" / "training" / own.name


def digest(name):
    """Identifies a script's code, whatever its prose and its layout."""
    _, *code = ast.parse(script(name).read_text(encoding="utf-8")).body
    return hashlib.sha256("\n".join(map(ast.unparse, code)).encode()).hexdigest()[:16]


def run(name, seed, options=(), film=None):
    """Runs a script, or goes on from its checkpoint, and returns what it found.

    ``film`` is a path for an animation of the trained agent.
    """
    output = _kept(name, seed, "untimed", *options)
    kept_film = output.with_suffix(".webp")
    if not output.exists() or (film and not kept_film.exists()):
        is_resumable = '"--folder"' in script(name).read_text(encoding="utf-8")
        folder = [f"--folder={output.with_suffix('')}"] * is_resumable
        _finish(_launch(name, seed, [*options, *folder], output, kept_film if film else ""))
    if film:
        shutil.copyfile(kept_film, film)
    found = _read(name, seed, output)
    return {field: x for field, x in found.items() if field not in ("start", "seconds")}


def forget(name):
    """Removes a script's kept runs and their checkpoints."""
    for path in KEPT.glob(f"{name}-*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def run_in_turns(jobs, seed):
    """Times scripts in short turns, so that a change in the machine's speed hits all.

    ``jobs`` has each script's options, and the result has what each found, with its seconds.
    """
    outputs = {name: _kept(name, seed, "timed", *options) for name, options in jobs.items()}
    if not all(output.exists() for output in outputs.values()):
        drafts = {name: output.with_suffix(".draft") for name, output in outputs.items()}
        processes = [_launch(name, seed, jobs[name], drafts[name]) for name in jobs]
        for name, process, turns in zip(jobs, processes, take_turns(processes), strict=True):
            _finish(process)
            found = json.loads(drafts[name].read_text())
            own = time_within(turns, found["start"], found["start"] + found["seconds"])
            outputs[name].write_text(json.dumps(found | {"seconds": round(own, 2)}))
    return {name: _read(name, seed, output) for name, output in outputs.items()}


def _kept(name, seed, *kind):
    KEPT.mkdir(parents=True, exist_ok=True)
    return KEPT / f"{name}-{digest(name)}-{seed}-{''.join(kind)}.json"


def _launch(name, seed, options, output, film=""):
    command = [sys.executable, HERE / "one_run.py", output, script(name), f"--seed={seed}"]
    quiet = os.environ | {"MPLBACKEND": "Agg", "TQDM_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    quiet |= {"FILM": str(film), "SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
    quiet["MUJOCO_GL"] = "osmesa" if film else "disable"
    return subprocess.Popen([*command, *options], env=quiet)


def _finish(process):
    if process.wait():
        raise subprocess.CalledProcessError(process.returncode, process.args)


def _read(name, seed, output):
    found = json.loads(output.read_text())
    print(f"{name}, seed {seed}, {found['steps']:,} steps: {found['score']}", flush=True)
    return found
