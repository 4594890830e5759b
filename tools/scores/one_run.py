"""Runs a training script, and saves what it found: ``one_run.py OUTPUT SCRIPT [ARGUMENTS]``.

With ``FILM`` in the environment, it then saves an animation of the trained agent at that path.
"""

import contextlib
import io
import json
import os
import platform
import resource
import runpy
import sys
from pathlib import Path

# A curve names the versions of those that its script has imported.
LIBRARIES = ["torchrl_modules_ref", "stable_baselines3", "torch", "tensordict", "gymnasium"]
LIBRARIES += ["mujoco", "ale_py", "vmas", "pettingzoo", "minari", "transformers"]

output, sys.argv = Path(sys.argv[1]), sys.argv[2:]
is_resumed = output.with_suffix("").exists()  # the folder of its checkpoint
with contextlib.redirect_stdout(io.StringIO()) as printed:
    names = runpy.run_path(sys.argv[0], run_name="__main__")

found = {"score": round(names["score"], 3), "steps": names["args"].steps}
found["curve"] = [[step, float(f"{value:.4g}")] for step, value in names.get("curve", {}).items()]
found["printed"] = printed.getvalue()
found["versions"] = {"Python": platform.python_version()} | {
    name: sys.modules[name].__version__ for name in LIBRARIES if name in sys.modules
}
if not is_resumed:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    found["cost"] = {"cpu_seconds": round(usage.ru_utime + usage.ru_stime), "peak_bytes": peak}
if "figures" in names:
    found["figures"] = {label: round(value, 3) for label, value in names["figures"].items()}
if "seconds" in names:
    found |= {"start": names["start"], "seconds": names["seconds"]}
if not output.exists():  # or else this run was only for the film
    output.write_text(json.dumps(found))

if film := os.environ.get("FILM"):
    runpy.run_path(str(Path(__file__).with_name("films.py")))["save_film"](names, film)
