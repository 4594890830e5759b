"""Runs a training script, and saves what it found: ``one_run.py OUTPUT SCRIPT [ARGUMENTS]``."""

import json
import platform
import resource
import runpy
import sys
from pathlib import Path

# A curve names the versions of those that its script has imported.
LIBRARIES = ["torchrl_modules_ref", "stable_baselines3", "torch", "tensordict", "gymnasium"]
LIBRARIES += ["mujoco", "ale_py", "vmas", "pettingzoo", "minari", "transformers"]

_, output, *sys.argv = sys.argv
is_resumed = Path(output).with_suffix("").exists()  # the folder of its checkpoint
names = runpy.run_path(sys.argv[0], run_name="__main__")
found = {"score": round(names["score"], 3), "steps": names["args"].steps}
found["curve"] = [[step, float(f"{value:.4g}")] for step, value in names.get("curve", {}).items()]
found["versions"] = {"Python": platform.python_version()} | {
    name: sys.modules[name].__version__ for name in LIBRARIES if name in sys.modules
}
usage = resource.getrusage(resource.RUSAGE_SELF)
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
if not is_resumed:
    found["cost"] = {"cpu_seconds": round(usage.ru_utime + usage.ru_stime), "peak_bytes": peak}
if "figures" in names:
    found["figures"] = {label: round(value, 3) for label, value in names["figures"].items()}
if "seconds" in names:
    found |= {"start": names["start"], "seconds": names["seconds"]}
Path(output).write_text(json.dumps(found))
