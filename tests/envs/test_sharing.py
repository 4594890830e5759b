"""What the members of a batch share, and what they do not."""

import copy
import sys
import threading

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from tests.envs.toys import Ticker, steady
from tests.steps import assert_same
from torchrl_modules_ref import envs as E
from torchrl_modules_ref.data import RandomProjectionHash

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
close = torch.testing.assert_close
LENGTHS = [{"length": 2}, {"length": 3}, {"length": 5}]


def forked(*args, **kwargs):
    method = "fork" if sys.platform == "linux" else None
    return E.ParallelEnv(*args, mp_start_method=method, **kwargs)


@pytest.fixture(params=[E.SerialEnv, forked])
def batch(request):
    """Makes three unlike members, each with what a function returns after it."""
    made = []

    def build(transform=None, make=None, **options):
        if make is None:
            options["create_env_kwargs"] = LENGTHS
        make = make or (lambda length: Ticker(length).append_transform(transform()))
        made.append(request.param(3, make, **options))
        return made[-1]

    yield build
    for env in made:
        env.close()


def play(env, steps=6):
    return env.rollout(steps, steady(env), break_when_any_done=False)


def norm_to_z(**options):
    return E.VecNorm(["wide"], ["z"], **options)


@pytest.mark.parametrize("given", ["each its own", "one", "clones"])
def test_running_statistics_are_those_of_all_the_members(batch, given):
    norm, outside = norm_to_z(decay=1), norm_to_z(decay=1)
    makers = {"each its own": lambda: norm_to_z(decay=1), "one": lambda: norm, "clones": norm.clone}
    env = batch(makers[given])
    play(env)
    play(E.SerialEnv(3, Ticker, create_env_kwargs=LENGTHS).append_transform(outside))
    for each in env.transform + ([] if given == "each its own" else [norm]):
        close(each.get_extra_state(), outside.get_extra_state())
    steps = play(env.eval())
    close(steps["z"].float(), (steps["wide"].float() - outside.loc["wide"]) / outside.scale["wide"])


def test_the_sums_decay_once_a_step_however_many_members_there_are(batch):
    env = batch(lambda: norm_to_z(decay=0.5))
    env.step(steady(env)(env.reset()))
    assert env.transform[2].get_extra_state()["wide_count"] == 3 * 0.5 + 3


def test_serial_and_parallel_pool_alike():
    def make(length):
        code = E.Hash("observation", "code", hash_fn=RandomProjectionHash())
        return Ticker(length).append_transform(E.Compose(E.VecNorm(), code))

    results = []
    for kind in (E.SerialEnv, forked):
        torch.manual_seed(0)
        env = kind(3, make, create_env_kwargs=LENGTHS)
        results.append(play(env))
        env.close()
    assert_same(*results, atol=0, rtol=0)


def test_a_batch_of_batches_has_one_scale(batch):
    def inner():
        return E.SerialEnv(
            3,
            lambda length: Ticker(length).append_transform(norm_to_z(decay=1)),
            create_env_kwargs=LENGTHS,
        )

    env = batch(make=inner)
    first = env.reset()["wide"].flatten(0, 1)
    sums = [x for key, x in env.state_dict().items() if key.endswith("_extra_state")]
    assert len(sums) == 9
    for each in sums:
        close(each["wide_sum"], first.sum(0))


@pytest.mark.parametrize("member", [0, 2])
def test_freezing_or_loading_one_members_normaliser_reaches_all(batch, member):
    env, other = batch(norm_to_z), norm_to_z()
    other(TensorDict(wide=[[1.0, 1.0], [5.0, 5.0]], batch_size=[2]))
    play(env)
    env.transform[member].freeze().load_state_dict(other.state_dict())
    steps = play(env)
    close(steps["z"], (steps["wide"] - 3) / 2)


def test_a_state_whose_members_differ_is_pooled(batch):
    env, state = batch(norm_to_z), {}
    for i, mean in enumerate([0.0, 3.0, 12.0]):
        (norm := norm_to_z())(TensorDict(wide=[mean, mean]))
        state |= norm.state_dict(prefix=f"worker{i}.transform.")
    env.load_state_dict(state)
    assert [x.loc["wide"].tolist() for x in env.transform] == [[5, 5]] * 3


def test_a_batch_for_evaluation_follows_training_and_adds_nothing(batch):
    training = Ticker().append_transform(norm := norm_to_z())
    play(training, 2)
    env = batch(lambda: norm.clone().freeze())
    play(training)
    before, steps = norm.get_extra_state(), play(env)
    close(norm.get_extra_state(), before)
    close(steps["z"].float(), (steps["wide"].float() - norm.loc["wide"]) / norm.scale["wide"])
    assert not norm.frozen


def test_measured_statistics_are_pooled_and_given_ones_are_kept(batch):
    def measured(length):
        env = Ticker(length).append_transform(
            E.ObservationNorm(None, None, ["wide"], ["z"], standard_normal=True)
        )
        env.transform.init_stats(4)
        return env

    def given(length):
        return Ticker(length).append_transform(E.ObservationNorm(length, 1.0, ["wide"], ["z"]))

    mean = sum(measured(**x).transform.loc for x in LENGTHS) / 3
    env = batch(make=measured, create_env_kwargs=LENGTHS)
    steps, norm = play(env), env.transform[0]
    close(norm.loc, mean)
    close(steps["z"], (steps["wide"] - norm.loc) / norm.scale)
    first = batch(make=given, create_env_kwargs=LENGTHS).reset()
    assert (first["z"] - first["wide"])[:, 0].round().tolist() == [2, 3, 5]


@pytest.mark.parametrize("declared", [False, True], ids=["tried out", "drawn at the first step"])
def test_one_state_has_one_projection(batch, declared):
    def hashed(projection):
        spec = E.Hash("wide", "x", hash_fn=RandomProjectionHash())
        spec = Ticker().append_transform(spec).observation_spec["x"] if declared else None
        ones = E.UnaryTransform("wide", "ones", fn=torch.ones_like)
        return E.Compose(ones, E.Hash("ones", "code", hash_fn=projection, output_spec=spec))

    assert len(play(batch(lambda: hashed(RandomProjectionHash())))["code"].unique()) == 1
    projection = RandomProjectionHash()
    codes = play(batch(lambda: hashed(projection)))["code"]
    assert codes.unique() == projection(torch.ones(1, 2))


@pytest.mark.parametrize("given", ["each its own", "a transform", "a dictionary"])
def test_every_digest_can_be_looked_up_here(batch, given):
    table = {}
    hashed = E.Hash("wide", "code", repertoire=table)
    makers = {
        "each its own": lambda: E.Hash("wide", "code", repertoire={}),
        "a transform": lambda: hashed,
        "a dictionary": lambda: E.Hash("wide", "code", repertoire=table),
    }
    env = batch(makers[given])
    here = env.transform[1] if given == "each its own" else hashed
    steps = play(env)
    for part in (steps, steps["next"]):
        close(here.get_input_from_hash(part["code"]), part["wide"], atol=0, rtol=0)


def test_two_members_values_with_one_digest_are_refused(batch):
    env = batch(lambda: E.Hash("wide", "code", hash_fn=lambda x: 7, repertoire={}))
    with pytest.raises(ValueError, match="digest"):
        env.reset()


def test_a_network_in_the_members_follows_its_training(batch):
    network = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval()
    env = batch(lambda: E.UnaryTransform("observation", "z", fn=lambda x: network(x[None])[0]))
    for _ in range(2):
        first = env.reset()
        close(first["z"], network(first["observation"]))
        network[0].weight.data.add_(1)
        network[1].running_mean.add_(1)


def test_what_a_workers_function_does_to_its_copy_of_a_network_stands():
    layer = nn.Linear(2, 1)

    def make(value):
        nn.init.zeros_(layer.weight), nn.init.constant_(layer.bias, value)
        return Ticker().append_transform(E.UnaryTransform("observation", "z", fn=layer))

    env = forked(2, make, create_env_kwargs=[{"value": 3}, {"value": 4}])
    first = env.reset()
    env.close()
    assert first["z"].flatten().tolist() == [3, 4]
    assert layer.bias.abs() < 1


def test_members_that_are_given_one_environment_each_play_their_own(batch):
    original = E.GymEnv("CartPole-v1").append_transform(E.CatFrames(2, -1, ["observation"]))
    original.set_seed(0)
    untouched = copy.deepcopy(original)
    steps = batch(make=lambda: original).rollout(4, break_when_any_done=False)
    place, speed, later = (steps["next", "observation"][..., i] for i in (0, 1, 4))
    close(later, place + 0.02 * speed)  # the cart's law of motion
    assert len(place[:, 0].unique()) == 3
    close(original.reset()["observation"], untouched.reset()["observation"])


def test_members_that_are_given_one_transform_share_no_episode(batch):
    frames = E.Compose(E.CatFrames(2, -1, ["observation"]), E.StepCounter())

    def make(length):
        return E.TransformedEnv(Ticker(length).append_transform(E.InitTracker()), frames)

    steps = play(batch(make=make, create_env_kwargs=LENGTHS))
    close(steps["next", "observation"][..., :2], steps["observation"][..., 2:])
    assert steps["observation"].shape == (3, 6, 4)


def test_one_environment_that_cannot_serve_all_is_refused():
    locked, growing = Ticker(), Ticker().append_transform(E.InitTracker())
    locked.lock = threading.Lock()
    with pytest.raises(ValueError, match="Make the simulator inside the function"):
        E.SerialEnv(2, lambda: locked)
    with pytest.raises(ValueError, match="adds transforms to one and the same"):
        E.SerialEnv(2, lambda: growing.append_transform(E.RewardScaling(0, 2)))
