"""Runs a training script, and saves what it found: ``one_run.py OUTPUT SCRIPT [ARGUMENTS]``."""

import json
import runpy
import sys
from pathlib import Path

_, output, *sys.argv = sys.argv
names = runpy.run_path(sys.argv[0], run_name="__main__")
found = {"score": round(names["score"], 2), "steps": names["args"].steps}
found["curve"] = [[step, round(value, 1)] for step, value in names.get("curve", {}).items()]
if "seconds" in names:
    found |= {"start": names["start"], "seconds": names["seconds"]}
Path(output).write_text(json.dumps(found))
