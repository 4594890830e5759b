"""A buffer calls the overrides of its own methods, and of those of its parts."""

import copy
import itertools
import threading

import pytest
import torch
from tensordict import TensorDict

from tests.contract.rules import public_subclasses
from tests.data.replay_buffers.parts import SAMPLERS, STORAGES, assert_whole, steps
from tests.overriding import WAYS, check_overrides, overrides_called
from torchrl_modules_ref import data, envs
from torchrl_modules_ref.data.replay_buffers.ring import Storage
from torchrl_modules_ref.data.replay_buffers.samplers.base import Sampler

ways = pytest.mark.parametrize("way", WAYS)
every_storage = pytest.mark.parametrize("storage", STORAGES)
PRIORITIES = {"alpha": 0.5, "beta": 0.5}


def kinds(*found):
    return pytest.mark.parametrize("kind", found, ids=lambda kind: kind.__name__)


def is_dataset(kind):
    return ".datasets." in kind.__module__  # which adds only a constructor


def rows(start=0, stop=10):
    return steps(start, stop, text=False).set("td_error", torch.ones(stop - start))


def use_all(buffer, folder):
    buffer.extend(rows())
    buffer.add(rows(10, 11)[0])
    batch = next(iter(buffer))
    buffer[0] = buffer[0]
    buffer.update_priority([0], 2.0)
    if hasattr(buffer, "update_tensordict_priority"):
        buffer.update_tensordict_priority(batch)
    buffer.can_sample()
    buffer.save(folder)
    buffer.load(folder)


@ways
@kinds(data.ReplayBuffer, *(x for x in public_subclasses(data.ReplayBuffer) if not is_dataset(x)))
def test_buffers(kind, way, tmp_path):
    def use(make):
        options = dict(PRIORITIES) if "Prioritized" in kind.__name__ else {}
        sampler = data.PrioritizedSampler(99, **PRIORITIES)
        options["storage"] = data.LazyTensorStorage(99)
        buffer = make(batch_size=2, sampler=sampler, transform=lambda x: x, **options)
        use_all(buffer, tmp_path)
        buffer.append_transform(lambda x: x)
        buffer.update_({"x": torch.zeros(11, dtype=torch.long)}).sample(wait=True)

    left = {"add", "extend", "empty", "save", "dump", "load"}  # collectors call `extend`
    left |= {"mark_update", "next", "set_storage", "set_writer", "update_"}
    left |= {"update_tensordict_priority" if "TensorDict" in kind.__name__ else "update_priority"}
    if way == "instance":  # the constructor calls these
        left |= {"append_transform", "set_sampler"}
    check_overrides(kind, use, way, left)


def build_storage(make, kind):
    if kind is data.LazyFrameStorage:
        return make(10, "wide", frame_dims=1)
    return make(rows()) if kind is data.TensorStorage else make(10)


@ways
@kinds(*public_subclasses(Storage))
def test_storages(kind, way, tmp_path):
    def use(make):
        use_all(data.ReplayBuffer(storage=build_storage(make, kind), batch_size=2), tmp_path)

    check_overrides(kind, use, way, {"contains", "flatten", "save", "dump", "load"})


# Each way into a storage and out of it, alone.
ACCESSES = {
    "add": ("set", lambda b: b.add(rows()[0])),
    "extend": ("set", lambda b: b.extend(rows())),
    "assign": ("__setitem__", lambda b: b.__setitem__(1, rows()[0])),
    "assign by set": ("set", lambda b: b.__setitem__(1, rows()[0])),
    "sample": ("get", lambda b: b.sample()),
    "index": ("__getitem__", lambda b: b[1]),
    "index by get": ("get", lambda b: b[1]),
    "one entry": ("get", lambda b: b["x"]),
    "length": ("__len__", lambda b: len(b)),
}


@pytest.mark.parametrize("access", ACCESSES)
@kinds(*public_subclasses(Storage))
def test_each_access_alone(kind, access):
    name, call = ACCESSES[access]
    source = data.ReplayBuffer(storage=build_storage(kind, kind))
    source.extend(rows())

    def use(make):
        buffer = data.ReplayBuffer(storage=build_storage(make, kind), batch_size=2)
        vars(buffer.storage).update(vars(source.storage))
        call(buffer)

    assert overrides_called(kind, use, "subclass", [name]) == {name}


@ways
@kinds(*public_subclasses(Sampler))
def test_samplers(kind, way, tmp_path):
    def use(make):
        options = {"max_capacity": 99, **PRIORITIES} if "Prioritized" in kind.__name__ else {}
        options |= {"slice_len": 2} if "Slice" in kind.__name__ else {}
        use_all(data.TensorDictReplayBuffer(sampler=make(**options), batch_size=2), tmp_path)

    check_overrides(kind, use, way)


@ways
@kinds(*public_subclasses(data.Writer))
def test_writers(kind, way, tmp_path):
    ranks = kind is data.TensorDictMaxValueWriter

    def use(make):
        use_all(data.ReplayBuffer(writer=make("x") if ranks else make(), batch_size=2), tmp_path)

    check_overrides(kind, use, way, () if ranks else {"write_at"})


def hidden(kind):
    """Stores every entry under another key, so that a read which passes over ``get`` finds none."""

    def each(change, items):
        return list(map(change, items)) if isinstance(items, list) else change(items)

    class Hidden(kind):
        def set(self, cursor, data, *, set_cursor=True):
            packed = each(lambda x: TensorDict(packed=x, batch_size=x.shape), data)
            super().set(cursor, packed, set_cursor=set_cursor)

        def get(self, index):
            return each(lambda x: x["packed"], super().get(index))

    return Hidden


@every_storage
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("prefetch", [None, 2])
def test_a_storage_that_encodes_its_items_serves_as_any_other(storage, sampler, prefetch):
    def run(kind):
        buffer = data.TensorDictReplayBuffer(
            storage=kind(12),
            sampler=SAMPLERS[sampler],
            batch_size=4,
            prefetch=prefetch,
            transform=data.MultiStep(0.5, 2),
            generator=torch.Generator().manual_seed(0),
        )
        found = []
        for start in range(0, 21, 7):
            buffer.extend(rows(start, start + 7).set(("next", "reward"), torch.ones(7, 1)))
            found.append(buffer.sample().to_dict())
        return found

    torch.testing.assert_close(run(hidden(STORAGES[storage])), run(STORAGES[storage]))


@pytest.mark.parametrize("ndim", [1, 2])
def test_one_entry_is_replaced_through_the_overrides(ndim):
    buffer = data.ReplayBuffer(storage=hidden(data.LazyTensorStorage)(10, ndim=ndim))
    buffer.extend(rows(0, 4).expand(*[2] * (ndim - 1), 4))
    buffer["next", "x"] = buffer["x"] * 10
    assert buffer[..., 3]["next", "x"].unique().tolist() == [30]


@every_storage
def test_set_is_told_the_places_and_may_write_item_by_item_or_leave_some_out(storage):
    class Even(STORAGES[storage]):
        def set(self, cursor, data):
            places.append(cursor.tolist())
            for place, item in zip(cursor, data[data % 2 == 0], strict=False):
                super().set(place, item)

    buffer, places = data.ReplayBuffer(storage=Even(3)), []
    indices = [buffer.extend(torch.arange(start, start + 4)).tolist() for start in (0, 4)]
    assert (places, indices) == ([[0, 1, 2, 0], [2, 0, 1, 2]], [[0, 1], [2, 0]])
    assert (buffer[:].tolist(), buffer.write_count) == ([6, 2, 4], 4)


@every_storage
def test_set_by_hand_adds_after_the_last_item_and_otherwise_replaces(storage):
    storage = STORAGES[storage](3)
    storage.set(range(2), torch.tensor([1, 2]))
    for cursor, options in ((2, {"set_cursor": False}), (3, {})):
        with pytest.raises(IndexError):
            storage.set(cursor, torch.tensor(9), **options)
    storage[2] = torch.tensor(3)
    storage[0] = torch.tensor(4)
    buffer = data.ReplayBuffer(storage=storage)
    assert (buffer[:].tolist(), buffer.add(torch.tensor(5))) == ([4, 2, 3], 0)


def test_a_prefetching_thread_may_read_while_a_write_waits_for_it():
    def reads_more(batch):
        writing.wait(5)
        return batch + 2 * buffer.storage.get(0)

    class Announcing(data.LazyTensorStorage):
        def set(self, cursor, data):
            if len(self):
                writing.set()
            super().set(cursor, data)

    writing = threading.Event()
    buffer = data.ReplayBuffer(
        storage=Announcing(1), batch_size=1, prefetch=1, transform=reads_more
    )
    buffer.add(1)
    writing.set(), buffer.sample(), writing.clear()
    (writer := threading.Thread(target=buffer.add, args=(10,), daemon=True)).start()
    writer.join(10)
    assert not writer.is_alive()
    assert [buffer.sample().item() for _ in range(2)] == [3, 30]


@pytest.mark.parametrize("prefetch", [None, 3])
@pytest.mark.parametrize(("draws", "sizes"), [(1, [2, 2, 1]), (2, [4, 3])])
def test_a_loop_ends_with_the_pass_whatever_sample_does(prefetch, draws, sizes):
    class Joined(data.ReplayBuffer):
        def sample(self):
            next(iter(other))  # whose every batch ends a pass
            return -torch.cat([super(Joined, self).sample() for _ in range(draws)])

    options = {"sampler": data.SamplerWithoutReplacement, "batch_size": 2}
    buffer, other = Joined(prefetch=prefetch, **options), data.ReplayBuffer(**options)
    buffer.extend(torch.arange(1, 6)), other.add(0)
    batches = list(itertools.islice(buffer, 9))
    assert list(map(len, batches)) == sizes
    assert sorted(torch.cat(batches)[:5].tolist()) == [-5, -4, -3, -2, -1]


def test_a_loop_ends_if_sample_asks_the_sampler_itself():
    class Direct(data.ReplayBuffer):
        def sample(self):
            return self.sampler.sample(self.storage, 2)[0]

    (buffer := Direct(sampler=data.SamplerWithoutReplacement())).extend(range(3))
    assert [len(x) for x in itertools.islice(buffer, 9)] == [2, 1]


def noting(kind):
    class Noting(kind):
        note = None

        def state_dict(self):
            return {"base": super().state_dict(), "note": self.note}

        def load_state_dict(self, state):
            super().load_state_dict(state["base"])
            self.note = state["note"]

    return Noting


@every_storage
def test_a_subclass_saves_its_own_state_and_opens_checkpoints_without_it(storage, tmp_path):
    def make():
        return noting(data.ReplayBuffer)(storage=noting(STORAGES[storage])(10))

    buffer, restored = make(), make()
    buffer.extend(rows())
    buffer.note, buffer.storage.note = "outer", "inner"
    buffer.dumps(tmp_path)
    restored.loads(tmp_path)
    assert (restored.note, restored.storage.note, len(restored)) == ("outer", "inner", 10)
    assert_whole(restored[:])


def test_a_subclass_opens_a_checkpoint_that_its_overrides_never_saw(pytestconfig):
    storage, sampler = noting(data.LazyTensorStorage)(8), SAMPLERS["PrioritizedSampler"]
    buffer = noting(data.TensorDictReplayBuffer)(storage=storage, sampler=sampler)
    buffer.loads(pytestconfig.rootpath / "tests" / "golden" / "replay_buffer_v1")
    assert buffer["x"].tolist() == [8, 9, 10, 3, 4, 5, 6, 7]


def test_an_override_may_edit_the_state_that_it_loads(tmp_path):
    class Doubling(data.LazyTensorStorage):
        def load_state_dict(self, state):
            state["columns"][()].mul_(2)
            super().load_state_dict(state)

    (buffer := data.ReplayBuffer(storage=Doubling(2))).add(3)
    buffer.dumps(tmp_path)
    buffer.loads(tmp_path)
    assert buffer[0] == 6


@every_storage
def test_a_copy_keeps_the_attributes_of_a_subclass(storage):
    (original := noting(STORAGES[storage])(2)).note = "kept"
    assert copy.deepcopy(original).note == "kept"


def times(scale):
    return envs.ObservationNorm(0.0, float(scale), in_keys=["wide"])


def test_a_buffer_follows_its_compose():
    buffer = data.ReplayBuffer(transform=(chain := envs.Compose()))
    buffer.append_transform(times(2)).extend(rows(1, 2))
    chain.append(times(3)), chain.append(times(5))
    assert buffer.sample(1)["wide"].unique() == 30
    buffer.insert_transform(1, times(7))
    assert [link.scale for link in buffer.transform] == [3, 7, 5, 2]
    assert buffer.state_dict()["transforms"]["transforms.2.scale"] == 5


@pytest.mark.parametrize("name", ["forward", "inv", "_inv_call"])
def test_an_override_on_a_compose_is_refused(name):
    own = type("Own", (envs.Compose,), {name: lambda self, x: x})
    with pytest.raises(TypeError, match=f"pass over Own.{name}. Put"):
        data.ReplayBuffer(transform=envs.Compose(own(times(2))))
