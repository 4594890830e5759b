import gymnasium
import numpy as np
import pytest
import torch

from tests.envs.toys import Ticker, steady
from torchrl_modules_ref import envs as E


class Arcade(gymnasium.Env):
    """Observes how often each action has been played."""

    observation_space = gymnasium.spaces.Box(0, 99, (3,), np.float32)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, names=("FIRE", "NOOP", "LEFT")):
        self.get_action_meanings = lambda: list(names)

    def reset(self, seed=None, options=None):
        self.played = np.zeros(3, np.float32)
        return self.played, {}

    def step(self, action):
        self.played[action] += 1
        return self.played, 0.0, False, False, {}


ARCADES = {
    "one-hot": lambda: E.GymWrapper(gymnasium.Wrapper(Arcade())),
    "categorical": lambda: E.GymWrapper(Arcade(), True),
    "vector": lambda: E.GymWrapper(gymnasium.vector.SyncVectorEnv([Arcade])),
    "serial": lambda: E.SerialEnv(1, lambda: E.GymWrapper(Arcade(), True)),
}


@pytest.mark.parametrize("make", ARCADES.values(), ids=ARCADES)
def test_the_no_op_is_found_by_its_name(make):
    env = make().append_transform(E.NoopResetEnv(9, random=False))
    assert env.reset()["observation"].flatten().tolist() == [0, 9, 0]


@pytest.mark.parametrize("continuous", [False, True])
def test_atari_waits(continuous):
    idle, env = (E.GymEnv("ALE/Breakout-v5", continuous=continuous) for _ in range(2))
    idle.reset()
    for _ in range(20):
        idle.unwrapped.ale.act(0)
    start = env.append_transform(E.NoopResetEnv(20, random=False)).reset()
    assert np.array_equal(start["pixels"], idle.unwrapped.ale.getScreenRGB())


def test_where_the_no_op_is_unknown_it_must_be_given():
    def reversing():
        turned = E.UnaryTransform([], [], "action", "action", fn=abs, inv_fn=lambda x: 2 - x)
        return E.GymWrapper(Arcade(), True).append_transform(turned)

    for make, expected in ((reversing, 2), (lambda: E.GymWrapper(Arcade("abc"), True), 0)):
        with pytest.raises(ValueError, match="cannot tell which action does nothing"):
            make().append_transform(E.NoopResetEnv()).reset()
        env = make().append_transform(E.NoopResetEnv(4, random=False, action=0))
        assert env.reset()["observation"][expected] == 4


def test_the_first_step_after_the_no_ops_is_marked():
    env = E.PendulumEnv().append_transform(E.Compose(E.InitTracker(), E.NoopResetEnv(3, False)))
    assert env.rollout(2)["is_init"].tolist() == [[True], [False]]


def test_skipped_frames_do_not_add_up_a_running_total():
    env = Ticker(9).append_transform(
        E.Compose(E.RewardSum(reward_spec=True), E.FrameSkipTransform(3))
    )
    later = env.rollout(2, steady(env))["next"]
    assert torch.equal(later["episode_reward"], later["reward"].cumsum(0))
