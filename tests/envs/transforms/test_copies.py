"""Clones, pickles and modes."""

import copy
import functools
import pickle
import threading

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from tests.envs.toys import Ticker, steady
from torchrl_modules_ref import envs as E

close = torch.testing.assert_close


def play(env, steps=4):
    return env.rollout(steps, steady(env), break_when_any_done=False)


def count(norm):
    return norm.get_extra_state()["wide_count"].item()


def test_a_clone_follows_the_statistics_and_has_its_own_episode():
    fixed = E.ObservationNorm(in_keys=["column"], out_keys=["scaled"])
    links = E.Compose(E.VecNorm(["wide"], ["z"]), E.CatFrames(2, -1, ["observation"]), fixed)
    training = Ticker(9).append_transform(links)
    evaluation = Ticker(7).append_transform(links.clone()).eval()
    fixed.init_stats(4)
    start = training.reset()
    snapshot = copy.deepcopy(links)
    assert links.clone()[1].get_extra_state() == {}

    steps, norm = play(evaluation), links[0]
    close(steps["z"].float(), (steps["wide"].float() - norm.loc["wide"]) / norm.scale["wide"])
    close(steps["scaled"], steps["column"] * fixed.scale + fixed.loc)
    later = training.step(steady(training)(start))["next"]
    close(later["observation"][:2], start["observation"][2:])
    assert count(evaluation.transform[0]) == count(norm) > count(snapshot[0])


@pytest.mark.parametrize(
    "held",
    [lambda net: net, lambda net: net.forward, functools.partial, lambda net: lambda x: net(x)],
)
def test_a_clone_follows_the_weights(held):
    network = nn.Linear(1, 1, bias=False)
    clone = E.UnaryTransform("x", "y", fn=held(network)).clone()
    network.weight.data.fill_(3)
    assert clone(TensorDict(x=[2.0]))["y"] == 6


def test_a_clone_has_its_own_buffers_where_they_may_hold_an_episode():
    class Clock(E.Transform):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(()))
            self.register_buffer("age", torch.zeros(()))

        def _reset(self, tensordict, tensordict_reset):
            self.age.zero_()
            return tensordict_reset

    clone = (clock := Clock()).clone()
    clock.age.add_(1), clock.gain.data.add_(1)
    assert (clone.age, clone.gain) == (0, 2)


def test_a_frozen_copy_stays_as_it_was():
    env = Ticker().append_transform(norm := E.VecNorm(["wide"], decay=1))
    env.reset()
    frozen = norm.frozen_copy()
    env.reset()
    assert (count(frozen), count(norm)) == (1, 2)


def test_a_normaliser_stays_in_charge_when_its_environment_is_wrapped():
    inner = Ticker().append_transform(norm := E.VecNorm(["wide"], decay=1))
    env = E.TransformedEnv(inner, E.InitTracker())
    env.reset(), norm.freeze(), env.reset()
    assert count(env.transform[0]) == count(norm) == 1


def test_statistics_rest_while_the_environment_is_in_evaluation_mode():
    env = Ticker().append_transform(norm := E.VecNorm(["wide"], decay=1))
    assert (env.training, norm.training) == (True, False)
    first = env.reset()
    norm.clone()(first)  # outside an environment its own mode counts
    assert count(norm) == 1
    play(env.eval())
    play(E.TransformedEnv(env, E.InitTracker()))
    assert count(norm) == 1
    env.train().reset()
    assert count(norm) == 2
    with pytest.raises(RuntimeError, match=r"no statistics .* clone\(\)"):
        Ticker().append_transform(E.VecNorm()).eval().reset()


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_transform_is_copied_without_its_environment(copied):
    norm = E.VecNorm(["observation"])
    env = E.GymEnv("CartPole-v1").append_transform(E.Compose(E.InitTracker(), norm))
    first = env.rollout(3)[0]
    assert norm.parent is not None
    whole = copied(env)
    assert whole.transform[1].parent.base_env is whole.base_env
    env.base_env.lock = threading.Lock()  # which neither way can copy
    links = copied(env.transform)
    assert (links.container, links[1].container, links[1].parent) == (None, links, None)
    expected = (first["observation"] - norm.loc["observation"]) / norm.scale["observation"]
    close(copied(norm)(first)["observation"], expected, atol=1e-4, rtol=1e-4)
    copy.copy(env.transform)
    assert norm.container is env.transform


@pytest.mark.parametrize("make", [E.VecNorm, functools.partial(E.ObservationNorm, 0.0, 2.0)])
def test_a_normaliser_may_not_overwrite_what_a_step_goes_on_from(make):
    for key, env in (
        ("th", E.PendulumEnv()),
        ("episode_reward", Ticker().append_transform(E.RewardSum())),
    ):
        with pytest.raises(ValueError, match=f"overwrite '{key}'.* out_keys"):
            E.TransformedEnv(env, make([key])).reset()
        assert len(E.TransformedEnv(env, make([key], ["z"])).rollout(2)["z"]) == 2


def test_an_inverse_may_lead_back_to_an_observation():
    def make():
        return Ticker().append_transform(E.Hash("wide", "code", "wide", "code"))

    for env in (make(), E.SerialEnv(2, make)):
        steps = play(env)
        hashed = env.transform[0] if env.batch_size else env.transform
        close(hashed.inv(steps.select("code"))["wide"], steps["wide"])
    with pytest.raises(KeyError, match=r"'wdie'.*Check its in_keys_inv"):
        Ticker().append_transform(E.Hash("wide", "code", "wdie", "code")).reset()
