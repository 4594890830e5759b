"""Each public member of TorchRL's classes is here, or explained in the table of differences.

This file sees what the classes define. What only their objects have is tested with each part.
"""

import importlib
import inspect

import pytest

from tests.parity.members import unexplained
from tests.parity.test_signatures import PUBLIC
from torchrl_modules_ref._core.differences.table import rows

CLASSES = {name: found for name, found in PUBLIC.items() if inspect.isclass(found[0])}


def peer(name):
    path = CLASSES[name][1][0].replace("torchrl_modules_ref", "torchrl")
    return getattr(importlib.import_module(path), name)


def each(kind, column):
    return [(name, row[column].split()) for row in rows(kind) for name in row["names"].split()]


@pytest.mark.parametrize("name", CLASSES)
def test_each_member_is_here_or_explained(name):
    assert unexplained(CLASSES[name][0], peer(name)) == []


@pytest.mark.parametrize(("name", "members"), each("members", "members"))
def test_an_explained_member_is_not_here(name, members):
    assert not set(members) & set(dir(CLASSES[name][0]))


@pytest.mark.parametrize(("name", "hooks"), each("hooks", "hooks"))
def test_a_hook_that_we_never_call_is_refused(name, hooks):
    ours = CLASSES[name][0]
    for hook in hooks:
        assert hasattr(peer(name), hook)
        with pytest.raises(TypeError, match=f"Mine defines {hook},"):
            type(ours)("Mine", (ours,), {hook: lambda self: None})
