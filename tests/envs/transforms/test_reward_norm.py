import gymnasium
import pytest
import torch
from torch.testing import assert_close

from torchrl_modules_ref.data import ReplayBuffer
from torchrl_modules_ref.envs import (
    GymEnv,
    GymWrapper,
    RewardNorm,
    RewardScaling,
    SerialEnv,
    StepCounter,
)


def pendulum(*transforms):
    env = GymEnv("Pendulum-v1", max_episode_steps=30)
    for transform in transforms:
        env = env.append_transform(transform)
    env.set_seed(0)
    return env


def play(env, steps=100):
    torque = torch.ones(*env.batch_size, 1)
    return env.rollout(steps, lambda step: step.set("action", torque), break_when_any_done=False)


def test_within_an_episode_it_agrees_with_gymnasiums():
    theirs = GymWrapper(gymnasium.wrappers.NormalizeReward(gymnasium.make("Pendulum-v1"), 0.9))
    theirs.set_seed(0)
    ours, theirs = (play(x, 30)["next", "reward"] for x in (pendulum(RewardNorm(0.9)), theirs))
    assert_close(ours[3:], theirs[3:], rtol=1e-3, atol=0)  # which starts from a prior


def test_the_rewards_unit_does_not_matter():
    tiny, huge = (play(pendulum(RewardScaling(0, x), RewardNorm(0.9))) for x in (1e-4, 1e5))
    assert_close(tiny["next", "reward"], huge["next", "reward"], rtol=1e-4, atol=0)


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_batch_pools_the_sums_of_episodes_that_end_apart(is_inside):
    def make(length):
        return pendulum(StepCounter(length), *[RewardNorm(0.5, out_keys=["r"])] * is_inside)

    env = SerialEnv(2, make, create_env_kwargs=[{"length": 3}, {"length": 5}])
    steps = play(env if is_inside else env.append_transform(RewardNorm(0.5, out_keys=["r"])), 20)
    before, after = steps["discounted_reward"], steps["next"]
    assert torch.equal(before == 0, steps["step_count"] == 0)
    assert_close(after["discounted_reward"], 0.5 * before + after["reward"])
    sigma = after["discounted_reward"].std(correction=0)
    assert_close(
        after["r"][:, -1], after["reward"][:, -1] / sigma, rtol=0.03 * is_inside + 1e-5, atol=0
    )


def test_stored_steps_and_a_frozen_copy_are_scaled_and_add_nothing():
    play(pendulum(norm := RewardNorm(0.9, clip=0.5)))
    sigma, raw = norm.scale["reward"], play(pendulum())
    expected = (raw["next", "reward"] / sigma).clamp(min=-0.5)
    assert 0 < (expected == -0.5).sum() < len(raw)
    assert_close(norm(raw.clone())["next", "reward"], expected)
    assert_close(play(pendulum(norm.frozen_copy()))["next", "reward"], expected)
    assert_close(play(pendulum(norm.to_observation_norm()))["next", "reward"], expected)
    (buffer := ReplayBuffer(transform=norm.clone())).extend(raw)
    assert_close(buffer[:]["next", "reward"], expected)
    assert torch.equal(norm.scale["reward"], sigma)


@pytest.mark.parametrize("options", [{"gamma": 1.5}, {"clip": 0}, {"eps": 0}])
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        RewardNorm(**{"gamma": 0.9} | options)
