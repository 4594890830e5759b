import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.testing import assert_close

from torchrl_modules_ref import envs
from torchrl_modules_ref.data import Bounded, Categorical, Composite, Unbounded
from torchrl_modules_ref.modules import CEMPlanner, MPCPlannerBase, MPPIPlanner, ValueOperator
from torchrl_modules_ref.objectives.value import TD1Estimator


def mppi(env, *sizes, temperature=1.0, critic=lambda x: x.new_zeros(*x.shape[:-1], 1), **keys):
    value = ValueOperator(critic, in_keys=env.observation_keys[:1])
    return MPPIPlanner(
        env, TD1Estimator(gamma=1.0, value_network=value), temperature, *sizes, **keys
    )


def pendulum_mppi(env, *sizes):
    return mppi(env, *sizes, critic=lambda angle: 0 * angle[..., None])


both = pytest.mark.parametrize("make", [CEMPlanner, mppi])


def model(step, action=None, outputs=("x", "reward"), key="action", batch=()):
    """An environment whose step is a function of ``x`` and the action."""
    env = envs.ModelBasedEnvBase(
        TensorDictModule(step, ["x", key], list(outputs)), batch_size=batch
    )
    env.observation_spec = Composite(x=Unbounded((*batch, 1)), shape=batch)
    env.full_action_spec = Composite({key: action or Bounded(-1, 1, (*batch, 1))}, shape=batch)
    return env


def aim(x, action):
    return x, -((action - x) ** 2)


def at(x):
    x = torch.as_tensor(x)
    return TensorDict(x=x[..., None], batch_size=x.shape)


@pytest.mark.parametrize("make", [CEMPlanner, pendulum_mppi, None])
def test_swings_the_pendulum_up_and_holds_it_where_random_actions_do_not(make):
    env = envs.PendulumEnv()
    hanging = env.gen_params(batch_size=[4]).update({"th": [math.pi] * 4, "thdot": [0.0] * 4})
    steps = env.rollout(100, make and make(env, 15, 3, 64, 8), tensordict=hanging, set_state=True)
    held = (steps["next", "th"][:, -25:].abs() < 0.15).all(-1)
    assert held.tolist() == [make is not None] * 4


@both
@pytest.mark.parametrize("batch", [(), (1,), (2, 3)])
@pytest.mark.parametrize("own_batch", [False, True])
def test_each_row_gets_its_own_best_action_and_nothing_else(make, batch, own_batch):
    data = at(torch.rand(batch) - 0.5).set("label", "kept")
    before = data.clone()
    planner = make(model(aim, batch=batch[-1:] if own_batch else ()), 2, 8, 100, 20)
    assert planner(data) is data
    assert_close(data["action"], data["x"], atol=0.02, rtol=0)
    assert set(data.keys()) == {"x", "label", "action"}
    assert_close(data["x"], before["x"])


@both
@pytest.mark.parametrize(
    ("spec", "best"),
    [
        (Bounded([[-1, 10], [0, -3]], [[1, 20], [0, 5]], (2, 2)), [[1, 10], [0, 2]]),
        (Bounded([3, -math.inf], [math.inf, 0], (2,)), [3, 0]),
        (Unbounded(1), [2]),
    ],
)
def test_the_model_sees_only_actions_within_the_bounds(make, spec, best):
    def step(x, action):
        assert spec.is_in(action)
        return x, -(action - 2).abs().flatten(1).sum(1, keepdim=True)

    action = make(model(step, spec), 1, 20, 300, 60)(at(0.0))["action"]
    assert_close(action, torch.tensor(best).float(), atol=0.05, rtol=0)


@both
@pytest.mark.parametrize("later", [100.0, math.nan])
@pytest.mark.parametrize("flag", ["terminated", "done"])
def test_rewards_after_the_end_do_not_count(make, later, flag):
    def step(x, action):  # a positive first action ends the episode, and the flag does not stay up
        first = x == 0
        reward = torch.where(first, -action, torch.where(x > 0, later, 0.0))
        return torch.where(first, action, x), reward, first & (action > 0)

    planner = make(model(step, outputs=("x", "reward", flag)), 4, 5, 100, 10)
    assert planner(at(0.0))["action"] < -0.95


@both
def test_plans_through_transforms(make):
    def invest(x, action):  # pays the action now, and earns thrice that a step later
        return action, 3 * x - action

    env = envs.TransformedEnv(model(invest), envs.StepCounter(max_steps=5))
    data = at([0.0, 0.0]).set("step_count", torch.tensor([[0], [4]]))
    action = make(env, 2, 5, 100, 10)(data)["action"]
    assert_close(action, torch.tensor([[1.0], [-1.0]]), atol=0.05, rtol=0)
    assert data["step_count"].tolist() == [[0], [4]]


@both
def test_other_keys(make):
    env = model(lambda x, u: (x, u, aim(x, u)[1]), outputs=("x", "reward", "aim"), key=("arm", "u"))
    env.observation_spec = Composite(x=Unbounded(1), aim=Unbounded(1))
    planner = make(env, 1, 8, 100, 10, reward_key=("next", "aim"), action_key=("arm", "u"))
    action = planner(at(0.3).set("aim", torch.zeros(1)))["arm", "u"]
    assert_close(action, torch.tensor([0.3]), atol=0.01, rtol=0)


@both
def test_a_model_that_works_in_place_starts_each_search_from_the_given_state(make):
    data = at(0.5)
    planner = make(model(lambda x, u: (x.add_(1), aim(x - 1, u)[1])), 1, 8, 100, 10)
    assert_close(planner(data)["action"], torch.tensor([0.5]), atol=0.01, rtol=0)
    assert data["x"] == 0.5


@both
def test_plans_on_which_the_model_breaks_down_rank_last(make):
    planner = make(model(lambda x, u: (x, (u - x).sqrt())), 1, 1, 100, 100)
    assert planner(at(0.8))["action"] > 0.8
    with pytest.raises(ValueError, match="finite score"):
        planner(at([0.0, 5.0]))


@both
def test_the_search_covers_wide_bounds_and_survives_large_rewards(make):
    planner = make(model(aim, Bounded(-500, 500, (1,))), 1, 10, 100, 10)
    error = planner(at([400.0] * 20))["action"] - 400
    assert error.abs().max() < 2


def test_cem_refits_to_the_best():
    """The upper half of a standard normal has the mean √(2/π)."""
    planner = CEMPlanner(model(lambda x, u: (x, u), Unbounded(1)), 1, 1, 20000, 10000)
    assert planner(at(0.0))["action"].item() == pytest.approx(math.sqrt(2 / math.pi), abs=0.02)


@pytest.mark.parametrize(("rounds", "temperature"), [(1, 0.25), (1, 0.5), (2, 0.5)])
def test_mppi_weighs_by_the_critic_and_the_temperature(rounds, temperature):
    """Weighing a unit normal by exp(τ a) moves it by τ, and leaves its width."""
    env = model(lambda x, u: (u, 0 * u), Unbounded(1))
    planner = mppi(env, 1, rounds, 20000, 20000, temperature=temperature, critic=lambda x: x)
    assert planner(at(0.0))["action"].item() == pytest.approx(rounds * temperature, abs=0.04)


def test_transforms_that_remember_are_refused():
    env = envs.TransformedEnv(model(aim), norm := envs.VecNorm(["x"]))
    norm(at([-1.0, 1.0]))
    planner = CEMPlanner(env, 1, 1, 4, 2)
    with pytest.raises(ValueError, match=r"VecNorm.*freeze"):
        planner(at(0.0))
    norm.freeze()
    assert "action" in planner(at(0.0))
    env.append_transform(envs.CatFrames(2, -1, ["x"], ["frames"]))
    with pytest.raises(ValueError, match="through CatFrames"):
        planner(at(0.0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: MPCPlannerBase(envs.GymEnv("Pendulum-v1")), ValueError, "keeps its own state"),
        (lambda: MPCPlannerBase(torch.nn.Identity()), TypeError, "ModelBasedEnvBase"),
        (lambda: MPCPlannerBase(model(aim))(at(0.0)), NotImplementedError, "planning"),
        (lambda: MPCPlannerBase(model(aim), "torque"), KeyError, "no action at 'torque'"),
        (lambda: CEMPlanner(model(aim, Categorical(2)), 1, 1, 4, 2), TypeError, "continuous"),
        (lambda: CEMPlanner(model(aim), 1, 1, 4, 5), ValueError, "top_k=5"),
        (lambda: CEMPlanner(model(aim), 0, 1, 4, 2), ValueError, "planning_horizon"),
        (lambda: CEMPlanner(model(aim), 1, 1, 4, 2)(TensorDict()), KeyError, "needs the key 'x'"),
        (lambda: CEMPlanner(model(aim), 1, 1, 4, 2, "r")(at(0.0)), KeyError, "reward_key"),
        (lambda: mppi(model(aim), 1, 1, 4, 2, temperature=0), ValueError, "temperature"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
