"""What a user overrides or assigns on a transform or a hasher takes effect, or is refused."""

import functools
import itertools

import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torch import nn

from tests.both_ways import assert_same
from tests.contract.rules import public_subclasses
from tests.envs.toys import Ticker, steady
from tests.overriding import WAYS, check_overrides, overrides_called, public_methods
from torchrl_modules_ref import data, envs


def codes(text):
    return list(text.encode())


codes.decode = lambda ids: bytes(ids).decode()


class Talker(Ticker):
    def __init__(self):
        super().__init__()
        self.observation_spec = self.observation_spec.clone().set("text", data.NonTensor(()))

    def observe(self):
        return super().observe().set("text", "ab"[self.clock % 2])


KEYS = {"in_keys": ["observation"]}
BOTH_WAYS = KEYS | {"in_keys_inv": ["push"]}
IMAGE = {"in_keys": ["image"]}
# For each class, its arguments, and other values for some of them.
TRANSFORMS = {
    "ActionDiscretizer": (
        {"num_intervals": 4, "action_key": "push"},
        {"num_intervals": 3, "sampling": 1, "out_action_key": "choice"},
    ),
    "ActionMask": ({}, {}),
    "CatFrames": (
        KEYS | {"N": 2, "dim": -1, "padding": "constant"},
        {"N": 3, "padding": "same", "padding_value": 2},
    ),
    "CatTensors": (
        {"in_keys": ["wide", "observation"], "sort": False},
        {"out_key": "all", "del_keys": False, "sort": True, "in_keys": ["observation", "wide"]},
    ),
    "CenterCrop": (IMAGE | {"w": 2, "h": 2}, {"w": 3, "h": 3}),
    "ClipTransform": (BOTH_WAYS | {"low": 0.0}, {"low": 0.5, "high": 0.5}),
    "DTypeCastTransform": (
        {"dtype_in": torch.uint8, "dtype_out": torch.int16, "in_keys": ["pixels"]},
        {"dtype_out": torch.float32},
    ),
    "DoubleToFloat": ({"in_keys": ["wide"], "in_keys_inv": ["push"]}, {"out_keys": ["narrow"]}),
    "ExcludeTransform": ({}, {"inverse": True}),
    "FiniteTensorDictCheck": ({}, {}),
    "FlattenObservation": ({"first_dim": -3, "last_dim": -2}, {"first_dim": -2, "last_dim": -1}),
    "GrayScale": (IMAGE, {"out_keys": ["gray"]}),
    "Hash": (
        {"in_keys": ["text"], "out_keys": ["h"], "in_keys_inv": ["text"], "out_keys_inv": ["h"]},
        {"hash_fn": "MD5", "seed": 1, "output": "word", "max_size": 1, "repertoire": {}},
    ),
    "ObservationNorm": (
        BOTH_WAYS | {"loc": 1.0, "scale": 2.0},
        {"loc": torch.tensor(3.0), "scale": 3.0, "standard_normal": True},
    ),
    "PermuteTransform": (IMAGE | {"dims": (-1, -2)}, {"dims": (-1, -3, -2)}),
    "ReduceTransform": (
        {"in_keys": ["wide", "observation"], "out_key": "y", "fn": torch.mul},
        {"fn": torch.add, "out_key": "z", "del_keys": True},
    ),
    "RenameTransform": (
        BOTH_WAYS | {"out_keys": ["y"], "out_keys_inv": ["u"]},
        {"create_copy": True, "out_keys": ["z"]},
    ),
    "Resize": (IMAGE | {"w": 2, "h": 2}, {"w": 3, "h": 3, "interpolation": "nearest"}),
    "Reward2GoTransform": ({}, {"gamma": 0.5}),
    "RewardClipping": ({"clamp_min": 0.0}, {"clamp_min": 2.0, "clamp_max": 1.5}),
    "RewardScaling": ({"loc": 1.0, "scale": 2.0}, {"loc": 2.0, "scale": torch.tensor(3.0)}),
    "SelectTransform": ({}, {"keep_rewards": False}),
    "SignTransform": (BOTH_WAYS, {"out_keys": ["sign"]}),
    "SqueezeTransform": ({"dim": -1, "in_keys": ["column"]}, {"dim": -2}),
    "Stack": (
        {"in_keys": ["wide", "wide"], "out_key": "y"},
        {"dim": -2, "out_key": "z", "del_keys": False, "in_key_inv": "u", "out_keys_inv": ["push"]},
    ),
    "ToTensorImage": ({}, {"dtype": torch.uint8, "from_int": False, "unsqueeze": True}),
    "Tokenizer": (
        {"in_keys": ["text"], "out_keys": ["ids"], "tokenizer": codes, "max_length": 2},
        {"max_length": 3, "tokenizer": lambda x: [7], "additional_tokens": ["a"]},
    ),
    "UnaryTransform": (
        BOTH_WAYS | {"out_keys": ["y"], "fn": torch.neg, "inv_fn": torch.neg},
        {"fn": torch.abs, "inv_fn": torch.abs},
    ),
    "UnsqueezeTransform": (BOTH_WAYS | {"dim": -1}, {"dim": -2}),
    "RewardNorm": ({"gamma": 0.9}, {"gamma": 0.1, "clip": 0.01, "eps": 99.0}),
    "VecNorm": ({}, {"decay": 0.5, "eps": 9.0, "shapes": [(), ()]}),
    "VecNormV2": (KEYS, {"decay": 0.5, "eps": 9.0, "stateful": False, "reduce_batch_dims": True}),
}
POSITIONAL = {"ExcludeTransform": ["wide"], "SelectTransform": ["observation"]}
# The tests of the environments have these.
ELSEWHERE = ("compose", "episodes", "placing", "priming", "returns", "skipping", "trajectories")
ELSEWHERE += ("mean_action_selector", "dreamer", "count_bonus", "rnd")  # each has its own tests
ELSEWHERE += (
    "rb_transforms",
    "sequences",
    "action_chunks",
)  # and those of stored sequences have these
ELSEWHERE += ("gym_transforms", "recorder")  # which need a simulator, and have tests of their own
FREEZING = {"frozen_copy", "freeze"}
LEFT_TO_USERS = {
    "CatFrames": {"make_rb_transform_and_sampler"},
    "Hash": {"update_repertoire"},
    "ObservationNorm": {"init_stats"},
    "RewardNorm": {"unfreeze", "to_observation_norm", "denorm"},
    "VecNorm": {"unfreeze", "to_observation_norm", "denorm"},
    "VecNormV2": {"unfreeze", "to_observation_norm", "denorm"},
}


def built(make, name, **changes):
    return make(*POSITIONAL.get(name, ()), **TRANSFORMS[name][0] | changes)


def stored():
    return _stored().clone()


@functools.cache
def _stored():
    steps = Talker().rollout(3, steady(Talker()))
    return steps.set("reward", steps["next", "reward"])


def played(transform):
    if isinstance(transform, envs.Reward2GoTransform):
        return transform.inv(stored())
    env = Talker().append_transform(transform)
    return env.rollout(2, steady(env))


def test_every_class_is_here():
    kinds = set(public_subclasses(envs.Transform)) - {envs.ObservationTransform}  # a base class
    assert {x.__name__ for x in kinds if not x.__module__.endswith(ELSEWHERE)} == set(TRANSFORMS)
    hashers = [x for x in public_subclasses(nn.Module) if ".map." in x.__module__]
    assert {x.__name__ for x in hashers} == set(HASHERS)


# They share the code that calls most of these, so the classes take turns with the ways.
@pytest.mark.parametrize(
    ("name", "way"),
    sorted({*zip(TRANSFORMS, itertools.cycle(WAYS)), *(("Hash", way) for way in WAYS)}),
)
def test_the_methods_of_a_transform(name, way, monkeypatch):
    kind, raw = getattr(envs, name), stored()

    def use(make):
        steps = played(transform := built(make, name))
        transform.load_state_dict(transform.state_dict())
        buffer = data.ReplayBuffer(transform=transform)
        buffer.extend(raw[:2].update(steps[:2]) if name != "Reward2GoTransform" else raw)
        buffer.storage[:2] = raw[:2]
        buffer[:2]

    # These are about a transform's container, and no class here has its own.
    names = public_methods(kind) - {"clone", "empty_cache", "reset_parent", "dump", "close"}
    names -= {"set_missing_tolerance", "transform_fake_tensordict"}
    names -= FREEZING
    monkeypatch.setattr("tests.overriding.public_methods", lambda kind: names)
    left = {x for x in names if x.startswith("transform_")} if name == "Reward2GoTransform" else ()
    check_overrides(kind, use, way, LEFT_TO_USERS.get(name, left))


def test_a_buffer_freezes_a_copy_of_running_statistics():
    def use(make):
        (buffer := data.ReplayBuffer(transform=make())).extend(stored())
        buffer.sample(2)

    assert overrides_called(envs.VecNorm, use, "subclass", FREEZING) == FREEZING


def hooks_of(kind):
    """Lists the documented hooks that a class fills in."""
    documented = ["_apply_transform", "_transform_spec", "_call", "_step", "_reset"]
    return [x for x in documented if getattr(kind, x) is not getattr(envs.Transform, x)]


@pytest.mark.parametrize("name", [x for x in TRANSFORMS if x != "Reward2GoTransform"])
def test_the_hooks_are_called_in_an_environment(name):
    kind = getattr(envs, name)
    hooks = {*hooks_of(kind), "_step", "_reset", "_inv_call"}
    if name != "CatFrames":  # whose step needs more than one tensordict
        hooks.add("_call")
    if "in_keys_inv" in TRANSFORMS[name][0] and name != "RenameTransform":
        hooks.add("_inv_apply_transform")
    for hook in hooks:
        assert overrides_called(kind, lambda x: played(built(x, name)), "subclass", [hook]), hook


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("VecNorm", {}),
        ("RenameTransform", {"in_keys": ["wide", "reward"], "out_keys": ["y", "pay"]}),
        ("Tokenizer", {}),
        ("DoubleToFloat", {"in_keys": None, "in_keys_inv": None}),
    ],
)
def test_an_overridden_call_sees_resets_steps_and_stored_steps(name, changes):
    class Marking(getattr(envs, name)):
        def _call(self, tensordict):
            return super()._call(tensordict).apply(torch.zeros_like, filter_empty=False)

    steps = played(built(Marking, name, **changes))
    for result in (steps, steps["next"], built(Marking, name, **changes)(stored())):
        assert not result["image"].any()


@pytest.mark.parametrize("method", ["reproducible_hash", "hash_to_repertoire_key"])
def test_the_methods_of_hash_that_take_no_self(method):
    replacements = {
        "reproducible_hash": classmethod(lambda cls, text, seed=None: torch.tensor([len(text)])),
        "hash_to_repertoire_key": staticmethod(lambda digest: (digest.numel() // 16,)),
    }
    hashed = type("Own", (envs.Hash,), {method: replacements[method]})("s", "h", "t", "h")
    assert hashed.inv(hashed(TensorDict(s="ab")))["t"] == "ab"
    assert hashed.repertoire == {(2,): "ab"}


@pytest.mark.parametrize(
    ("name", "argument"), [(name, x) for name, (_, others) in TRANSFORMS.items() for x in others]
)
def test_an_assignment_to_a_transform(name, argument):
    kind, value = getattr(envs, name), TRANSFORMS[name][1][argument]
    transform = built(kind, name)
    try:
        setattr(transform, argument, value)
    except (AttributeError, TypeError):
        return assert_same(played(transform), played(built(kind, name)))
    assert_same(played(transform), played(built(kind, name, **{argument: value})))


def test_keys_that_are_assigned_replace_those_that_would_be_found():
    cast, joined = envs.DoubleToFloat(), envs.CatTensors()
    cast.in_keys, cast.out_keys, joined.in_keys = ["wide"], ["narrow"], ["narrow", "observation"]
    steps = played(envs.Compose(cast, joined))
    assert (steps["wide"].dtype, steps["observation_vector"].shape) == (torch.float64, (2, 4))


def rows():
    return TensorDict(x=torch.eye(2), s=NonTensorStack("a", "b"), batch_size=2)


def use_hasher(make, *args):
    for holder in (
        envs.Hash("x", "h", hash_fn=make(*args)),
        data.QueryModule("x", hash_module=make(*args)),
    ):
        holder(rows())


def use_map(store):
    store[rows()] = rows()
    assert rows() in store
    nn.Sequential(store)(rows())
    holder = nn.Sequential(store)
    holder.load_state_dict(holder.state_dict())


def new_map(make=data.TensorDictMap, query=None):
    query = data.QueryModule("s") if query is None else query
    return make(query_module=query, storage=data.LazyTensorStorage(9))


# How the package comes to call each class, and the methods that only users call.
HASHERS = {
    "SipHash": (use_hasher, ()),
    "RandomProjectionHash": (use_hasher, ()),
    "SimHash": (use_hasher, ()),
    "BinaryToDecimal": (lambda make: use_hasher(make, 2, "cpu", torch.long), ()),
    "HashToInt": (
        lambda make: use_map(new_map(query=data.QueryModule("s", hash_to_int=make()))),
        (),
    ),
    "QueryModule": (lambda make: use_map(new_map(query=make("s"))), ()),
    # torch loads a module's children without their load_state_dict.
    "TensorDictMap": (
        lambda make: use_map(new_map(make)),
        ("clear", "get", "items", "keys", "load_state_dict", "values"),
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", HASHERS)
def test_the_methods_of_a_hasher(name, way):
    use, left = HASHERS[name]
    check_overrides(getattr(data, name), use, way, left)


def test_a_map_reads_and_counts_through_its_own_dunders():
    def use(make):
        (store := new_map(make))[rows()] = rows()
        store(rows())
        store.values()

    names = {"__getitem__", "__len__"}
    assert overrides_called(data.TensorDictMap, use, "subclass", names) == names


def test_assignments_to_hashers():
    x, hasher, query, store = torch.eye(2), data.SipHash(), data.QueryModule("x"), new_map()
    hasher.key, hasher.rounds = bytes(range(16)), (2, 4)
    assert torch.equal(hasher(x), data.SipHash(key=hasher.key, rounds=(2, 4))(x))
    assert hasher.key == bytes(range(16))
    query.index_key, store.out_keys = "row", ["x"]
    assert ("row" in query(rows()), query.out_keys[0]) == (True, "row")
    store[rows()] = rows()
    assert list(store[rows()].keys()) == ["x"]
    refused = {
        query: ["in_keys", "hash_module"],
        store: ["in_keys", "max_size"],
        data.BinaryToDecimal(2, "cpu", torch.long): ["num_bits", "dtype", "device"],
        data.RandomProjectionHash(): ["n_components"],
    }
    for module, names in refused.items():
        for name in names:
            with pytest.raises(AttributeError, match=name):
                setattr(module, name, None)
