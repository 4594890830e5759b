import pytest
import torch

from torchrl_modules_ref.envs import EndOfLifeTransform, atari_env, check_env_specs


def test_a_game_has_clipped_rewards_its_own_score_and_lives():
    def play(**options):
        env = atari_env("ALE/MsPacman-v5", **options).append_transform(EndOfLifeTransform())
        env.set_seed(0)
        return env.rollout(120, actions=[3] * 120)["next"]

    clipped, raw = play(), play(clip_rewards=False)
    assert raw["reward"].max() == 10
    assert torch.equal(clipped["reward"], raw["reward"].sign())
    assert torch.equal(clipped["episode_reward"], raw["reward"].cumsum(0))
    assert clipped["lives"][0] == 3


def test_the_skip_replaces_that_of_the_name_and_a_stack_starts_with_copies():
    env = atari_env("ALE/Pong-v5", frames=3, frame_skip=2, noop_max=0, screen_size=42)
    check_env_specs(env)
    first = env.rollout(5)["pixels"][0]
    assert env.unwrapped.ale.getEpisodeFrameNumber() == 10
    assert first.shape == (3, 42, 42)
    assert (first == first[0]).all()


def test_bad_arguments_are_named():
    for name in ("CartPole-v1", "ALE/Ping-v5"):
        with pytest.raises(ValueError, match=f"no Atari game '{name}'"):
            atari_env(name)
    with pytest.raises(TypeError, match="Pass frame_skip"):
        atari_env("ALE/Pong-v5", frameskip=4)
