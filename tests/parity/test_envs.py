import itertools

import pytest
import torch
from tensordict import TensorDict

from tests.envs.toys import steady, toys
from tests.envs.transforms.cases import CASES
from tests.parity.packages import BOTH, OURS, THEIRS, TOLERANCE
from tests.steps import assert_same

SHORT = {"max_episode_steps": 15}
ENVS = {
    "CartPole": lambda p: p.GymEnv("CartPole-v1", **SHORT),
    "Pendulum, skipping": lambda p: p.GymEnv("Pendulum-v1", frame_skip=2, **SHORT),
    "FrozenLake": lambda p: p.GymEnv("FrozenLake-v1", categorical_action_encoding=True, **SHORT),
    "Pong": lambda p: p.GymEnv("ALE/Pong-v5", frame_skip=2, **SHORT),
    "cheetah": lambda p: p.DMControlEnv("cheetah", "run").append_transform(p.StepCounter(15)),
    "torch pendulum": lambda p: p.PendulumEnv().append_transform(p.StepCounter(15)),
    "chess": lambda p: p.ChessEnv(
        include_fen=True, include_legal_moves=True, include_hash=True
    ).append_transform(p.StepCounter(15)),
    "serial": lambda p: p.SerialEnv(3, lambda: p.GymEnv("CartPole-v1", **SHORT)),
}


def assert_same_specs(ours, theirs):
    for part in ("action", "observation", "reward", "done"):
        assert_same(*(getattr(env, f"full_{part}_spec").zero() for env in (ours, theirs)))


@pytest.mark.parametrize("name", ENVS)
def test_same_seed_and_actions_same_trajectory(name):
    ours, theirs = map(ENVS[name], BOTH)
    seed = ours.set_seed(2)
    steps = ours.rollout(40, break_when_any_done=False)
    assert theirs.set_seed(2) == seed
    actions = iter(steps["action"].unbind(steps.ndim - 1))
    expected = theirs.rollout(
        40, lambda td: td.set("action", next(actions)), break_when_any_done=False
    )
    assert steps["next", "done"].any()
    assert_same(steps, expected, **TOLERANCE)
    assert steps.names == expected.names
    if name == "chess":
        assert (steps["fen"], ours.san_moves) == (expected["fen"], theirs.san_moves)
    else:
        assert_same_specs(ours, theirs)


def test_dm_control_time_limit():
    ours, theirs = (package.DMControlEnv("cartpole", "balance") for package in BOTH)
    ours.set_seed(0), theirs.set_seed(0)
    assert_same(
        *(env.rollout(1002, steady(env), break_when_any_done=False) for env in (ours, theirs))
    )


@pytest.mark.parametrize("root_done", [False, True])
def test_groups_of_agents(root_done):
    ours, theirs = (toys(package, package)[1](root_done) for package in BOTH)
    steps, expected = (x.rollout(9, steady(x), break_when_any_done=False) for x in (ours, theirs))
    for name in ("done", "terminated") if root_done else ():  # TorchRL leaves the agents running
        expected["next", "blue", name] |= expected["next", name].unsqueeze(-1)
    assert_same(steps, expected)


# TorchRL resizes with torchvision, and its no-ops draw from the generator in another order.
# TorchRL lacks the first, prints tensors to hash them, needs torchvision, and draws other actions.
INCOMPARABLE = ("ReduceTransform", "Hash", "Resize", "NoopResetEnv")
INCOMPARABLE += ("CenterCrop", "VecNormV2 stateless")  # needs torchvision; has another variance
INCOMPARABLE += ("CountBonus", "RewardNorm", "RNDTransform")  # only ours; has test_exploration.py


@pytest.mark.parametrize("name", [name for name in CASES if name not in INCOMPARABLE])
def test_transforms(name):
    def run(package):
        env = package.TransformedEnv(toys(package, package)[0](4), CASES[name](package))
        return env.rollout(
            9,
            steady(OURS.TransformedEnv(toys()[0](), CASES[name](OURS))),
            break_when_any_done=False,
        )

    if name == "VecNorm":  # TorchRL's centres rewards
        assert_same(*(run(p).exclude(("next", "reward")) for p in BOTH), atol=1e-4, rtol=1e-4)
    else:
        assert_same(*map(run, BOTH), **TOLERANCE)


@pytest.mark.parametrize("name", ["VecNorm", "ObservationNorm", "RewardScaling"])
def test_normalisers_load_torchrls_state(name):
    theirs, ours = CASES[name](THEIRS), CASES[name](OURS)
    THEIRS.TransformedEnv(toys(THEIRS, THEIRS)[0](), theirs).rollout(3)
    ours.load_state_dict(theirs.state_dict())
    data = TensorDict(observation=torch.randn(2), reward=torch.randn(1))
    result, expected = ours(data.clone()), theirs(data.clone())
    if name == "VecNorm":  # TorchRL's centres rewards
        loc, scale = theirs.loc["reward"], theirs.scale["reward"]
        expected["reward"] = data["reward"] / loc.hypot(scale)
    assert_same(result, expected, **TOLERANCE)


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)))
def test_step_mdp(flags):
    names = ["x", "only_before", "action", "done", ("group", "y"), ("group", "action")]
    later = ["x", "only_after", "reward", "done", ("group", "y"), ("group", "reward")]
    step = TensorDict(
        {key: torch.randn(2) for key in [*names, *(("next", key) for key in later)]}, [2]
    )
    keys = {
        "reward_keys": ["reward", ("group", "reward")],
        "action_keys": ["action", ("group", "action")],
    }
    before = step.clone()
    assert_same(
        OURS.step_mdp(step, None, *flags, **keys),
        THEIRS.step_mdp(step.clone(), None, *flags, **keys),
    )
    assert_same(step, before)
