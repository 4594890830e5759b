"""The two packages, so that one function can build the same thing from each."""

import importlib
from types import SimpleNamespace

PATHS = [
    "collectors",
    "data",
    "envs",
    "modules",
    "objectives",
    "objectives.value",
    "objectives.value.functional",
]


def _namespace(package):
    modules = [importlib.import_module(f"{package}.{path}") for path in PATHS]
    return SimpleNamespace(**{name: value for m in modules for name, value in vars(m).items()})


OURS, THEIRS = BOTH = _namespace("torchrl_modules_ref"), _namespace("torchrl")
TOLERANCE = {"atol": 1e-5, "rtol": 1e-5}
