"""Buffers give the same answers with their shortcuts as without them."""

import tempfile
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from tests.both_ways import both_ways
from tests.contract.rules import public_subclasses
from tests.data.replay_buffers.parts import SAMPLERS, WideFrames, steps
from torchrl_modules_ref import data
from torchrl_modules_ref.data.replay_buffers.ring import Storage
from torchrl_modules_ref.data.replay_buffers.samplers.base import Sampler
from torchrl_modules_ref.data.replay_buffers.trajectories import Boundaries

DONE = ("next", "done")
KINDS = {kind.__name__: kind for kind in public_subclasses(Storage)}
KINDS["LazyFrameStorage"] = WideFrames
SLICERS = [name for name in SAMPLERS if "Slice" in name]


def inverting(kind):
    """Stores each flag as its opposite, so that a way round ``get`` or ``set`` shows."""

    def flipped(items):
        if isinstance(items, list):
            return list(map(flipped, items))
        return items.copy().set(DONE, ~items[DONE])

    class Inverting(kind):
        def set(self, cursor, data):
            super().set(cursor, flipped(data))

        def get(self, index):
            return flipped(super().get(index))

    return Inverting


class Scene:
    """Two buffers on one storage. Each operation takes a seed, and returns what a user would see."""

    def __init__(self, storage, sampler, other, rows, lanes, subclass, prefetch, marks, strict):
        self.lanes, self.count = () if storage == "ListStorage" else lanes, 0
        self.marks, self.size, self.given = marks, rows * max(self.lanes, default=1), None
        kind = inverting(KINDS[storage]) if subclass else KINDS[storage]
        options = {"ndim": 2} if self.lanes else {}
        if storage == "TensorStorage":
            first = self.steps(np.random.default_rng(0), rows)
            self.given = first.transpose(0, -1).contiguous() if self.lanes else first
        self.storage = kind(self.size if self.given is None else self.given, **options)
        self.buffers = [
            data.TensorDictReplayBuffer(
                storage=self.storage,
                sampler=self.sampler(name, strict),
                batch_size=6,
                prefetch=prefetch,
                generator=torch.Generator().manual_seed(0),
            )
            for name in (sampler, other)
        ]
        self.main = self.buffers[0]

    def sampler(self, name, strict):
        options = {"max_capacity": 99, "alpha": 0.7, "beta": 0.5} if "Prior" in name else {}
        options |= {"num_slices": 2, "strict_length": strict} if "Slice" in name else {}
        return getattr(data, name)(**options)

    def steps(self, random, count):
        shape, self.count = (*self.lanes, count), self.count + count
        x = torch.arange(self.count - count, self.count).expand(shape).clone()
        done = torch.from_numpy(random.random((*shape, 1)) < 0.2)
        made = TensorDict(x=x, next={"done": done}, batch_size=shape)
        if self.marks == "ids":
            made["episode"] = x // 7
        elif self.marks == "observations":
            made["next", "x"] = x + torch.from_numpy(random.choice([1] * 6 + [0], shape))
        return made.set("td_error", torch.from_numpy(random.random(shape) * 3))

    def place(self, random):
        return tuple(int(random.integers(size or 1)) for size in reversed(self.storage.shape))

    def extend(self, random):
        written = self.steps(random, int(random.integers(1, 12)))
        buffer = self.buffers[random.integers(2)]
        return buffer.extend(written, update_priority=bool(random.integers(2)))

    def add(self, random):
        return self.main.add(self.steps(random, 1)[..., 0])

    def assign(self, random):
        for _ in range(random.integers(1, 4)):
            item = self.main[place := self.place(random)]
            item[DONE] ^= bool(random.integers(2))
            item["x"] += int(random.integers(2))
            if random.integers(2):
                self.buffers[random.integers(2)][place] = item
            else:
                self.storage[place[::-1]] = item.exclude("index")

    def write_back(self, random):
        batch = self.main.sample()
        self.main[tuple(batch["index"].view(len(batch), -1).T.flip(0))] = batch

    def assign_an_entry(self, random):
        self.main[DONE] = torch.from_numpy(random.random((*self.storage.shape[::-1], 1)) < 0.2)

    def edit_in_place(self, random):
        self.storage._settle()
        if self.given is not None:
            self.given[DONE][self.place(random)[::-1]].logical_not_()

    def prioritize(self, random):
        batch = self.main.sample()
        self.extend(random)
        self.main.update_tensordict_priority(batch.set("td_error", batch["x"] % 5 + 0.5))

    def change_a_setting(self, random):
        name = ["strict_length", "max_priority_within_buffer"][random.integers(2)]
        if hasattr(self.main, name):
            setattr(self.main, name, not getattr(self.main, name))

    def empty(self, random):
        self.main.empty()

    def save(self, random):
        self.saved = self.main.state_dict()
        with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync"):
            self.main.dumps(folder)
            self.main.loads(folder)
        return self.saved["storage"]

    def load(self, random):
        if hasattr(self, "saved"):
            self.main.load_state_dict(self.saved)

    def look(self, random):
        return self.main["x"], self.main[DONE], self.main[self.place(random)]

    def draw(self, size):
        return [self.attempt(buffer.sample, size) for buffer in self.buffers]

    def attempt(self, operation, *args):
        """What is refused must be refused both ways, and nothing else may go wrong."""
        try:
            return operation(*args)
        except (RuntimeError, IndexError, KeyError, TypeError) as error:
            if len(self.storage) and not any(x in str(error) for x in ("longest", "A ListStorage")):
                raise
            return type(error).__name__


OPERATIONS = [
    *["extend", "assign", "edit_in_place"] * 3,
    *("add", "write_back", "assign_an_entry", "prioritize", "change_a_setting"),
    *("empty", "save", "load", "look"),
]
OPTIONS = {
    "other": SLICERS,
    "rows": range(4, 15),
    "lanes": [(), (2,)],
    "subclass": [False, False, True],
    "prefetch": [None, None, 2],
    "marks": ["flags", "ids", "observations"],
    "strict": [True, False],
}


@pytest.mark.parametrize("storage", KINDS)
@pytest.mark.parametrize("sampler", [kind.__name__ for kind in public_subclasses(Sampler)])
@settings(max_examples=2)
@given(seed=st.integers(0, 2**32))
def test_any_sequence_of_operations(storage, sampler, seed):
    def run():
        random = np.random.default_rng([seed, *map(ord, storage + sampler)])
        options = {name: some[random.integers(len(some))] for name, some in OPTIONS.items()}
        scene, seen = Scene(storage, sampler, **options), []
        for name in ("extend", *random.choice(OPERATIONS, 12)):
            seen.append(scene.attempt(getattr(scene, name), random))
            if random.random() < 0.7:
                seen.append(scene.draw([6, 6, 4][random.integers(3)]))
        return seen, scene.main.state_dict()["sampler"]

    both_ways(run)


@pytest.mark.parametrize("sampler", SLICERS)
@pytest.mark.parametrize("count", [300, 1100, 2500])
def test_more_edits_than_a_storage_remembers(sampler, count):
    def run():
        options = {"max_capacity": 3000, "alpha": 1, "beta": 1} if "Prior" in sampler else {}
        slicer = getattr(data, sampler)(slice_len=3, end_key=DONE, **options)
        buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(3000), sampler=slicer)
        buffer.extend(steps(0, 3500, text=False))
        buffer.sample(3)
        for part in torch.randperm(3000)[:count].split(250):
            buffer[part] = buffer[part].set(DONE, torch.rand(len(part), 1) < 0.2)
        return buffer.sample(3000)["x"]

    both_ways(run)


def given_flags(sampler, **options):
    """Returns a buffer, and the flags that end its two episodes of six steps."""
    rows = steps(0, 12, episode=6, text=False)
    return buffer_of(data.TensorStorage(rows), sampler, **options), rows[DONE]


def in_inference_mode(sampler):
    with torch.inference_mode():
        return given_flags(sampler)


def in_a_list(sampler):
    buffer, flags = buffer_of(data.ListStorage(), sampler), steps(0, 12, episode=6)[DONE]
    buffer.extend([{"x": x, "next": {"done": flag}} for x, flag in enumerate(flags)])
    return buffer, flags


def in_the_sampler(sampler):
    rows = steps(0, 12, episode=6, text=False)
    buffer = buffer_of(data.LazyTensorStorage(12), sampler, ends=rows[DONE].flatten())
    buffer.extend(rows)
    return buffer, rows[DONE]


def behind_get(sampler):
    class Outside(data.LazyTensorStorage):
        def get(self, index):
            return super().get(index).set(DONE, rows[DONE][index])

    (buffer := buffer_of(Outside(12), sampler)).extend(rows := steps(0, 12, 6, text=False))
    return buffer, rows[DONE]


def buffer_of(storage, sampler, **options):
    options |= {"max_capacity": 12, "alpha": 1, "beta": 1} if "Prior" in sampler else {}
    return data.ReplayBuffer(
        storage=storage, sampler=getattr(data, sampler)(slice_len=3, **options)
    )


def starts(buffer, draws=25):
    return {x for _ in range(draws) for x in buffer.sample(60)["x"][::3].tolist()}


@pytest.mark.parametrize("sampler", SLICERS)
@pytest.mark.parametrize(
    "make", [given_flags, in_inference_mode, in_a_list, in_the_sampler, behind_get]
)
def test_no_slice_crosses_an_end_that_was_written_without_a_trace(make, sampler):
    buffer, flags = make(sampler)
    assert starts(buffer, 1) <= {0, 1, 2, 3, 6, 7, 8, 9}
    flags.numpy()[2] = True
    assert starts(buffer, 12) <= {0, 3, 6, 7, 8, 9}


@pytest.mark.parametrize("sampler", SLICERS)
def test_an_edit_without_a_trace_may_make_room_for_a_slice(sampler):
    buffer, flags = given_flags(sampler)
    flags.fill_(True)
    with pytest.raises(RuntimeError, match="longest stored trajectory has 1"):
        buffer.sample(3)
    flags.data[4:6] = False
    assert starts(buffer, 1) == {4}


def test_a_draw_that_is_refused_leaves_the_pass_as_it_was():
    buffer, _ = given_flags("SliceSamplerWithoutReplacement", shuffle=False)
    buffer.sample(3)
    buffer.slice_len = 7
    with pytest.raises(RuntimeError, match="longest"):
        buffer.sample(7)
    buffer.slice_len = 3
    assert buffer.sample(3)["x"].min() >= 6


def test_an_end_that_is_removed_without_a_trace_is_found_at_a_trajectorys_edge():
    buffer, flags = given_flags("SliceSampler")
    buffer.sample(3)
    flags.data[5] = False
    assert starts(buffer, 8) == set(range(10))


@pytest.mark.parametrize("sampler", SLICERS)
@pytest.mark.parametrize("make", [given_flags, in_the_sampler])
def test_an_edit_that_torch_counts_takes_effect_at_once(make, sampler):
    def run():
        buffer, flags = make(sampler)
        buffer.sample(3)
        flags[5] = False
        return buffer.sample(90)["x"]

    both_ways(run)


@pytest.fixture
def steps_read(monkeypatch):
    counts, begins = [], Boundaries.begins

    def counting(self, storage, times, *args):
        counts.append(times.size)
        return begins(self, storage, times, *args)

    monkeypatch.setattr(Boundaries, "begins", counting)
    return counts


@pytest.mark.parametrize("sampler", SLICERS)
@pytest.mark.parametrize("storage", KINDS)
def test_only_what_was_written_is_read_again(storage, sampler, steps_read):
    rows = steps(0, 500, text=False)
    storage = KINDS[storage](rows.clone() if storage == "TensorStorage" else 500)
    buffer = data.ReplayBuffer(storage=storage, sampler=SAMPLERS[sampler])
    buffer.cache_values = True
    buffer.extend(rows)
    buffer.sample(2)
    steps_read.clear()
    buffer[100] = buffer[4]
    buffer.extend(rows[:3])
    buffer.sample(2)
    assert sum(steps_read) == 2 + 3


def test_an_edit_of_another_entry_is_no_reason_to_read_again(steps_read):
    rows = steps(0, 500, text=False)
    buffer = data.ReplayBuffer(storage=data.TensorStorage(rows), sampler=SAMPLERS["SliceSampler"])
    buffer.sample(2)
    rows["wide"].zero_()
    buffer.sample(2)
    assert steps_read == [500, 3, 3]
