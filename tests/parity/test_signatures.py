"""Holds the table of left-out arguments, which the docs show, against both packages."""

import enum
import importlib
import inspect
import tomllib
from pathlib import Path

import pytest
import torch

from tests.contract.rules import public_names
from tests.parity.members import explained
from torchrl_modules_ref._core.differences.table import rows

TABLE = tomllib.loads((Path(__file__).parents[2] / "docs" / "differences.toml").read_text())
PUBLIC = {
    name: (obj, shared)
    for name, (obj, paths) in public_names().items()
    if (shared := [path for path in paths if path.partition(".")[2] not in TABLE["own_paths"]])
    and name not in TABLE["own"]
}
# TorchRL has it only here.
PUBLIC["DuelingMlpDQNet"] = PUBLIC["DuelingMlpDQNet"][0], ["torchrl_modules_ref.modules.models"]


def arguments(obj):
    """Returns the named parameters, with those that ``**options`` passes to the base class."""
    follows = getattr(obj, "__wrapped__", None) is not torch.compile  # which lends only its name
    function = obj.__init__ if inspect.isclass(obj) else obj
    found = inspect.signature(function, follow_wrapped=follows).parameters
    named = {k: p for k, p in found.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    named.pop("self", None)
    return arguments(obj.__mro__[1]) | named if "options" in found else named


def default(parameter):
    value = parameter.default
    if isinstance(value, enum.Enum):
        return value.name
    return value.__name__ if inspect.isclass(value) else value


@pytest.mark.parametrize("name", PUBLIC)
def test_same_paths_arguments_order_and_defaults(name):
    obj, paths = PUBLIC[name]
    for path in paths:
        peer = getattr(
            importlib.import_module(path.replace("torchrl_modules_ref", "torchrl")), name
        )
    if not inspect.isroutine(obj) and not inspect.isclass(obj):
        assert type(obj).__name__ == type(peer).__name__
        return
    if inspect.isclass(obj) and issubclass(obj, enum.Enum):
        assert set(peer.__members__) - set(obj.__members__) == explained(obj)
        return
    listed = [row for row in rows("arguments", name) if not row.get("unlisted")]
    left_out = {key: off for row in listed for key, off in row["off"].items()}
    ours, theirs = arguments(obj), arguments(peer)
    assert set(theirs) - set(ours) == set(left_out)
    for key, off in left_out.items():  # a program may spell out TorchRL's default
        given = repr(theirs[key].default)
        assert given.startswith("<") or off == "any" or given in off.split(" | "), key
    if name in TABLE["reordered"]:
        return
    ranged = TABLE["range_defaults"].get(name, [])
    assert all(ours[key].default is None is not theirs[key].default for key in ranged)
    squared = [key for key, names in TABLE["squared_defaults"].items() if name in names.split()]
    squared = [
        key for key in squared if key in ours and key in theirs
    ]  # or it is passed on to a parent
    assert all((ours[key].default, theirs[key].default) == (None, "smooth_l1") for key in squared)
    shared = [key for key in theirs if key in ours and key not in (*ranged, *squared)]
    assert [default(ours[key]) for key in shared] == [default(theirs[key]) for key in shared]
    # A positional call means the same here, as far as the first argument that is left out.
    positional = [
        [k for k, p in side.items() if p.kind != p.KEYWORD_ONLY] for side in (ours, theirs)
    ]
    cut = next((i for i, key in enumerate(positional[1]) if key in left_out), len(positional[1]))
    assert positional[0][:cut] == positional[1][:cut]
    assert cut == len(positional[1]) or len(positional[0]) == cut
