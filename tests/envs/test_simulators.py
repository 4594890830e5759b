import chess
import gymnasium
import numpy as np
import pytest
import torch
from dm_control import mujoco, suite
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from torchrl_modules_ref.envs import (
    ChessEnv,
    DMControlEnv,
    ModelBasedEnvBase,
    PendulumEnv,
    SerialEnv,
    check_env_specs,
)


@pytest.mark.parametrize("skip", [1, 2])
def test_dm_control_equals_the_raw_simulator(skip):
    env = DMControlEnv("walker", "walk", task_kwargs={"time_limit": 0.125}, frame_skip=skip)
    raw = suite.load("walker", "walk", task_kwargs={"time_limit": 0.125, "random": 5})
    check_env_specs(env)
    env.set_seed(5), raw.reset(), raw.reset()
    steps = env.rollout(100)
    for step in steps:
        frames = [raw.step(step["action"].numpy())]
        if skip == 2 and not frames[0].last():
            frames.append(raw.step(step["action"].numpy()))
        assert step["next", "reward"].item() == sum(frame.reward for frame in frames)
        for name, value in frames[-1].observation.items():
            assert step["next", name].tolist() == np.atleast_1d(value).tolist()
    assert (frames[-1].last(), steps["next", "truncated"][-1], steps["next", "terminated"][-1]) == (
        True,
        True,
        False,
    )
    with pytest.raises(RuntimeError, match=r"Call reset\(\)"):
        env.rand_step()


def test_dm_control_asks_its_renderer_for_pixels(monkeypatch):
    def render(self, camera_id, height):
        return np.full((height, 2, 3), camera_id, np.uint8)

    monkeypatch.setattr(mujoco.Physics, "render", render)
    env = DMControlEnv(
        "cartpole",
        "balance",
        from_pixels=True,
        pixels_only=True,
        camera_id=1,
        render_kwargs={"height": 4},
    )
    check_env_specs(env)
    assert env.observation_keys == ["pixels"]
    assert env.reset()["pixels"].sum() == 24


def test_dm_control_lists_what_it_has():
    with pytest.raises(ValueError, match=r"\['run'\], got 'walk'"):
        DMControlEnv("cheetah", "walk")
    with pytest.raises(ValueError, match="'cheetah'"):
        DMControlEnv("cheeta", "run")


@pytest.mark.parametrize(
    "options", [{}, {"stateful": False}, {"stateful": False, "include_pgn": True}]
)
def test_chess_equals_the_raw_board(options):
    env = ChessEnv(
        include_fen=True, include_san=True, include_legal_moves=True, include_hash=True, **options
    )
    check_env_specs(env)
    board, moves = chess.Board(), env.san_moves
    for step in env.rollout(80):
        legal = {moves[i] for i in step["action_mask"].nonzero()}
        assert legal == {board.san(move) for move in board.legal_moves}
        assert legal == {moves[i] for i in step["legal_moves"] if i < len(moves)}
        board.push_san(moves[step["action"]])
        assert (step["next", "fen"], step["next", "turn"]) == (board.fen(), board.turn)


def test_chess_from_a_position():
    env = ChessEnv(include_fen=True)
    start = TensorDict(fen="k7/8/8/8/8/8/1r6/K7 w - - 0 1")
    (step,) = env.rollout(5, tensordict=start, set_state=True)
    assert (step["next", "reward"].item(), step["next", "terminated"].item()) == (0.5, True)
    with pytest.raises(ValueError, match="no legal position"):
        env.reset(TensorDict(fen="8/8/8/8/8/8/8/8 w - - 0 1"), set_state=True)
    with pytest.raises(ValueError, match=r"\(e5\) is not legal"):
        env.step(env.reset().set("action", env.san_moves.index("e5")))
    assert len(env.get_legal_moves()) == 20


def test_random_chess_is_legal_in_a_batch():
    env = SerialEnv(2, lambda: ChessEnv(include_fen=True))
    steps = env.rollout(6)
    assert steps["action_mask"].gather(-1, steps["action"].unsqueeze(-1)).all()
    assert steps[0, 5]["fen"] != steps[1, 5]["fen"]


def test_pendulum_equals_gymnasiums():
    steps, raw = (
        PendulumEnv().rollout(50, actions=torch.randn(50, 1) * 2),
        gymnasium.make("Pendulum-v1"),
    )
    raw.reset()
    for step in steps:
        raw.unwrapped.state = np.array([step["th"], step["thdot"]])
        observation, reward, *_ = raw.step(step["action"].numpy())
        later = step["next"]
        got = [later["th"].cos(), later["th"].sin(), later["thdot"], later["reward"][0]]
        np.testing.assert_allclose(got, [*observation, reward], atol=1e-5)


def test_pendulum_is_batched_and_differentiable():
    env = PendulumEnv(PendulumEnv.gen_params().double())
    start = env.reset(env.gen_params(batch_size=[2, 3]).double())
    check_env_specs(env, tensordict=start)

    def returns(actions):
        return env.rollout(4, actions=actions, auto_reset=False, tensordict=start)["next", "reward"]

    assert torch.autograd.gradcheck(returns, torch.rand(4, 2, 3, 1).double().requires_grad_())


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_pendulum_on_another_device(device):
    for env in (PendulumEnv(device=device), PendulumEnv().to(device)):
        assert {x.device.type for x in env.rollout(3).values(True, True)} == {device}


def test_model_based_env_takes_any_batch_and_passes_gradients():
    class Dream(ModelBasedEnvBase):
        def _reset(self, tensordict):
            return PendulumEnv().reset(tensordict)

    weight = torch.tensor(2.0, requires_grad=True)
    env = Dream(TensorDictModule(lambda th: (th * weight, th[..., None]), ["th"], ["th", "reward"]))
    env.set_specs_from_env(PendulumEnv())
    steps = env.rollout(3, tensordict=TensorDict(batch_size=[5]))
    steps["next", "reward"].sum().backward()
    torch.testing.assert_close(weight.grad, 5 * steps["th"][:, 0].sum())
    assert steps["next", "done"].shape == (5, 3, 1)
