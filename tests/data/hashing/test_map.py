import io
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorStack, TensorDict

from torchrl_modules_ref.data import QueryModule, RandomProjectionHash, SipHash, TensorDictMap

GOLDEN = Path(__file__).parents[2] / "golden"


def keys(*values):
    return TensorDict(k=torch.tensor(values, dtype=torch.long), batch_size=[len(values)])


def rows(*values):
    return TensorDict(v=torch.tensor(values, dtype=torch.long), batch_size=[len(values)])


def new_map(**options):
    return TensorDictMap.from_tensordict_pair(keys(), rows(), ["k"], **options)


def ordered(new, old=None):
    return new if old is None else new - old * 2


@pytest.mark.parametrize("write_fn", [None, ordered])
@given(st.lists(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 9)), max_size=8), max_size=4))
def test_acts_as_a_dict_written_one_element_at_a_time(write_fn, batches):
    store, model = new_map(write_fn=write_fn), {}
    for pairs in batches:
        store[keys(*(k for k, _ in pairs))] = rows(*(v for _, v in pairs))
        for key, value in pairs:
            model[key] = write_fn(value, model.get(key)) if write_fn else value
    assert len(store) == len(model)
    assert store.contains(keys(*range(7))).tolist() == [key in model for key in range(7)]
    if model:
        assert store[keys(*model)]["v"].tolist() == list(model.values())


def test_batch_shapes_and_a_given_storage():
    storage = rows(*[0] * 7)
    store = TensorDictMap(query_module=QueryModule(["k"]), storage=storage)
    store[keys(*range(6)).view(2, 3)] = rows(*range(10, 16)).view(2, 3)
    store[keys(9)[0]] = rows(1)[0]
    assert store[keys(5, 9).view(2, 1)]["v"].tolist() == [[15], [1]]
    assert store(keys(9)[0])["v"].shape == ()
    assert (storage["v"].tolist(), store.max_size) == ([*range(10, 16), 1], 7)
    store.clear()
    assert keys(9) not in store


def notes():
    source = TensorDict(text=NonTensorStack("a", "bc"), x=torch.eye(2), batch_size=[2])
    dest = TensorDict(note=NonTensorStack("one", "two"), n={"m": [1.0, 2]}, batch_size=[2])
    hashers = {"text": SipHash(), "x": RandomProjectionHash()}
    return (
        source,
        dest,
        TensorDictMap.from_tensordict_pair(source, dest, ["text", "x"], hash_module=hashers),
    )


def test_strings_and_a_projection_survive_saving():
    source, dest, store = notes()
    store[source] = dest
    torch.save(store.state_dict(), file := io.BytesIO())
    for saved in (io.BytesIO(file.getvalue()), GOLDEN / "tensordict_map_v1.pt"):
        loaded = notes()[2]
        loaded.load_state_dict(torch.load(saved, weights_only=True))
        found = loaded[source[torch.tensor([1, 0])]]
        assert (list(found["note"]), found["n", "m"].tolist()) == (["two", "one"], [2, 1])


@pytest.mark.parametrize(
    ("item", "value", "message"),
    [
        (keys(1, 2, 3), rows(0, 0, 0), "3 keys, and max_size=2"),
        (keys(1, 2), rows(0, 0).float(), "The rows hold"),
        (keys(1, 2), rows(0, 0).rename_key_("v", "w"), "The rows hold"),
        (keys(1, 2), rows(0), "batch shape"),
        (rows(1), rows(0), "needs the key 'k'"),
    ],
)
def test_a_failed_write_changes_nothing(item, value, message):
    store = new_map(max_size=2)
    store[keys(1)] = rows(5)
    with pytest.raises((KeyError, ValueError), match=message):
        store[item] = value
    assert (len(store), store[keys(1)]["v"].item()) == (1, 5)


def test_reading_an_unknown_key():
    store = new_map()
    store[keys(1)] = rows(5)
    with pytest.raises(KeyError, match=r"1 of 2 keys are not in the map, the first at \[1\]"):
        store[keys(1, 2)]
    assert len(store) == 1


def test_query_options():
    query, data = (
        QueryModule(["k"], "i", "h", hash_module=lambda x: x % 2, clone=True),
        keys(3, 4, 5),
    )
    assert query(data, extend=False)["i"].tolist() == [0, 0, 0]
    assert query(data)["h"].tolist() == [1, 0, 1]
    assert list(data.keys()) == ["k"]
    query(data, clone=False, write_hash=False)
    assert data.exclude("k").to_dict(convert_tensors=True) == {"i": [0, 1, 0]}
