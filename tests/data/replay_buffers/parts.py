"""Every storage and sampler, and steps whose entries all tell their number."""

import torch
from tensordict import NonTensorStack, TensorDict

from tests.steps import assert_same
from torchrl_modules_ref import data
from torchrl_modules_ref._core.trees import node_at


class WideFrames(data.LazyFrameStorage):
    """Takes the entry "wide" for a frame, in the items that have one."""

    def __init__(self, max_size, ndim=1):
        super().__init__(max_size, "wide", frame_dims=1, ndim=ndim)

    def _allocate(self, node, size, device):
        self._paths = [path for path in self._paths if node_at(node, path)]
        return super()._allocate(node, size, device)


STORAGES = {
    "ListStorage": data.ListStorage,
    "LazyTensorStorage": data.LazyTensorStorage,
    "LazyMemmapStorage": data.LazyMemmapStorage,
    "LazyFrameStorage": WideFrames,
}
SAMPLERS = {
    "RandomSampler": lambda: data.RandomSampler(),
    "SamplerWithoutReplacement": lambda: data.SamplerWithoutReplacement(),
    "PrioritizedSampler": lambda: data.PrioritizedSampler(1000, 0.7, 0.5),
    "SliceSampler": lambda: data.SliceSampler(slice_len=2),
    "SliceSamplerWithoutReplacement": lambda: data.SliceSamplerWithoutReplacement(slice_len=2),
    "PrioritizedSliceSampler": lambda: data.PrioritizedSliceSampler(1000, 0.7, 0.5, slice_len=2),
}


def make(storage="LazyTensorStorage", sampler="RandomSampler", size=20, seed=None, **options):
    return data.TensorDictReplayBuffer(
        storage=STORAGES[storage](size),
        sampler=SAMPLERS[sampler](),
        generator=None if seed is None else torch.Generator().manual_seed(seed),
        **{"batch_size": 4} | options,
    )


def steps(start, stop, episode=5, text=True):
    x = torch.arange(start, stop)
    later = {"x": x + 1, "done": ((x + 1) % episode == 0).unsqueeze(-1)}
    rows = TensorDict(x=x, wide=x[:, None].repeat(1, 3).float(), next=later, batch_size=len(x))
    return rows.set("text", NonTensorStack(*map(str, x.tolist()))) if text and len(x) else rows


def assert_whole(batch):
    x = batch["x"]
    assert torch.equal(batch["next", "x"], x + 1)
    assert (batch["wide"] == x.unsqueeze(-1)).all()
    if "text" in batch:
        assert batch.get("text").tolist() == list(map(str, x.tolist()))


def assert_same_batches(actual, expected):
    assert_same(actual.exclude("text"), expected.exclude("text"), rtol=0, atol=0)
    if "text" in expected:
        assert actual.get("text").tolist() == expected.get("text").tolist()


def train(buffer, rounds=6, start=100):
    """Samples, sets priorities and writes, and returns the samples."""
    batches = []
    for i in range(rounds):
        batches.append(batch := buffer.sample())
        buffer.update_tensordict_priority(batch.copy().set("td_error", batch["x"] % 7 + 0.5))
        if i % 3 == 2:
            buffer.extend(steps(start + i - 2, start + i + 1, text="text" in batch))
    return batches
