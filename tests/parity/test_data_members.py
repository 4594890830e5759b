"""The objects of ``data``, beside TorchRL's."""

import inspect

import pytest
import torch
from tensordict import TensorDict

from tests.parity.members import unexplained
from tests.parity.packages import BOTH
from torchrl_modules_ref import data

ROWS = TensorDict(x=[1, 2], batch_size=2)
SPECS = {
    "Binary": (1,),
    "Categorical": (3, (2,)),
    "MultiCategorical": ([2, 3], (4, 2)),
    "MultiOneHot": ([2, 3],),
    "OneHot": (3, (2, 3)),
}
ARGUMENTS = SPECS | {
    "BinaryToDecimal": (4, "cpu", torch.int32, True),
    "Bounded": (0, 1, (1,)),
    "BoundedContinuous": (0, 1, (1,)),
    "LazyMemmapStorage": (2,),
    "LazyTensorStorage": (2,),
    "MultiStep": (0.9, 2),
    "QueryModule": (["x"],),
    "Storage": (2,),
    "TensorStorage": (ROWS,),
}
# TorchRL builds no object of these: they are abstract, or need its compiled extension.
NO_OBJECT = ("SampleUnit", "TensorSpec", "Writer", "Prioritized")
NAMES = [
    name
    for name in data.__all__
    if inspect.isclass(getattr(data, name)) and name not in NO_OBJECT and NO_OBJECT[-1] not in name
    if name not in ("LazyFrameStorage", "SimHash")  # which TorchRL lacks
]


def build(package, name):
    kind = getattr(package, name)
    if name == "TensorDictMap":
        return kind.from_tensordict_pair(ROWS, ROWS, ["x"])
    return kind(slice_len=2) if "Slice" in name else kind(*ARGUMENTS.get(name, ()))


@pytest.mark.parametrize("name", NAMES)
def test_each_member_of_an_object_is_here_or_explained(name):
    assert unexplained(*(build(package, name) for package in BOTH)) == []


@pytest.mark.parametrize("name", ["Bounded", "Categorical"])
def test_each_member_of_a_box_is_here_or_explained(name):
    assert unexplained(*(build(package, name).space for package in BOTH)) == []


@pytest.mark.parametrize("name", SPECS)
def test_values_are_listed_in_the_same_order(name):
    ours, theirs = (build(package, name) for package in BOTH)
    assert torch.equal(ours.enumerate(), theirs.enumerate())
    assert ours.cardinality() == theirs.cardinality()


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "min", "median"])
def test_the_best_items_go_to_the_same_places(reduction):
    items = TensorDict(next={"reward": torch.randn(24, 3)}, batch_size=24)

    def run(package):
        writer = package.TensorDictMaxValueWriter(reduction=reduction)
        buffer = package.TensorDictReplayBuffer(storage=package.LazyTensorStorage(4), writer=writer)
        places = [buffer.extend(part).tolist() for part in items.clone().chunk(4)]
        return places, buffer[:]["next", "reward"].tolist(), buffer.write_count

    ours, theirs = map(run, BOTH)
    assert ours == theirs
