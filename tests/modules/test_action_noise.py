import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential

from torchrl_modules_ref.data import Bounded, Unbounded
from torchrl_modules_ref.envs import (
    InitTracker,
    PendulumEnv,
    SerialEnv,
    StepCounter,
    set_exploration_type,
)
from torchrl_modules_ref.modules import (
    Actor,
    AdditiveGaussianModule,
    OrnsteinUhlenbeckProcessModule,
)

ROWS = 20_000


def zeros():
    return TensorDict(
        action=torch.zeros(ROWS, 1), is_init=torch.zeros(ROWS, 1).bool(), batch_size=[ROWS]
    )


def test_gaussian_moments():
    action = AdditiveGaussianModule(Unbounded(1), 0.5, mean=3, std=4)(zeros())["action"]
    assert (action.mean().item(), action.std().item()) == pytest.approx((1.5, 2), abs=0.05)


def test_the_process_has_its_stationary_moments_and_correlation():
    explore, data = (
        OrnsteinUhlenbeckProcessModule(Unbounded(1), theta=1, mu=2, sigma=3, dt=0.25),
        zeros(),
    )
    steps = [explore(data.set("action", torch.zeros(ROWS, 1)))["action"] for _ in range(30)]
    variance = 3**2 * 0.25 / (1 - 0.75**2)
    assert (steps[-1].mean().item(), steps[-1].var().item()) == pytest.approx(
        (2, variance), rel=0.03
    )
    assert torch.cat(steps[-2:], 1).T.corrcoef()[0, 1].item() == pytest.approx(0.75, abs=0.02)


def test_sigma_falls_within_an_episode():
    explore = OrnsteinUhlenbeckProcessModule(
        Unbounded(1), theta=1, sigma=1, dt=1, sigma_min=0.2, n_steps_annealing=2
    )
    data = zeros()
    spreads = [
        explore(data.set("action", torch.zeros(ROWS, 1)))["action"].std().item() for _ in range(4)
    ]
    assert spreads == pytest.approx([1, 0.6, 0.2, 0.2], rel=0.02)


def test_each_environment_of_a_batch_restarts_its_own_process():
    def make(limit):
        return PendulumEnv().append_transform(StepCounter(limit)).append_transform(InitTracker())

    env = SerialEnv(2, make, create_env_kwargs=[{"limit": 2}, {"limit": 3}])
    explore = OrnsteinUhlenbeckProcessModule(env.action_spec, theta=1, mu=1, sigma=0, dt=0.5)
    policy = TensorDictSequential(Actor(lambda th: 0 * th[..., None], ["th"]), explore)
    actions = env.rollout(4, policy, break_when_any_done=False)["action"].squeeze(-1)
    assert actions.tolist() == [[0.5, 0.75, 0.5, 0.75], [0.5, 0.75, 0.875, 0.5]]


def test_each_agent_has_its_own_process():
    data = TensorDict(
        team=TensorDict(action=torch.zeros(2, 3, 1), batch_size=[2, 3]),
        is_init=[[True], [False]],
        batch_size=[2],
    )
    explore = OrnsteinUhlenbeckProcessModule(Unbounded((3, 1)), action_key=("team", "action"))
    assert explore(explore(data))["team", "_ou_steps"].tolist() == [[1] * 3, [2] * 3]
    assert len(data["team", "action"].unique()) == 6


@pytest.mark.parametrize("cls", [AdditiveGaussianModule, OrnsteinUhlenbeckProcessModule])
@pytest.mark.parametrize(("safe", "expected"), [(False, 5), (True, 1)])
def test_without_exploration_there_is_only_the_projection(cls, safe, expected):
    with set_exploration_type("deterministic"):
        assert cls(Bounded(-1, 1, (1,)), safe=safe)(TensorDict(action=[5.0]))["action"] == expected


def test_bad_input():
    spec = Unbounded(1)
    with pytest.raises(KeyError, match=r"'is_init'.*Append InitTracker"):
        OrnsteinUhlenbeckProcessModule(spec)(TensorDict(action=[0.0]))
    with pytest.raises(TypeError, match="Use EGreedyModule"):
        AdditiveGaussianModule(spec)(TensorDict(action=[0]))
    with pytest.raises(ValueError, match="needs the action's spec"):
        AdditiveGaussianModule()(TensorDict(action=[0.0]))
    with pytest.raises(ValueError, match="can only fall"):
        AdditiveGaussianModule(spec, 0.1, 0.2)
