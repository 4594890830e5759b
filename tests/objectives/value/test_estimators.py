import copy
import inspect
import pickle

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from tests import steps
from tests.contract.rules import public_subclasses
from tests.steps import assert_same
from torchrl_modules_ref.modules import ProbabilisticActor, SafeModule, ValueOperator
from torchrl_modules_ref.objectives.value import GAE, TD0Estimator, ValueEstimatorBase

close = torch.testing.assert_close


def random_steps(*batch, **options):
    """Steps of the uniform policy."""
    log_prob = torch.full(batch, 0.25).log()
    return steps.random_steps(*batch, **options).set("action_log_prob", log_prob)


def uniform(observation):
    return observation.new_zeros(*observation.shape[:-1], 4)


@pytest.fixture
def critic():
    return ValueOperator(nn.Linear(3, 1))


@pytest.fixture(params=public_subclasses(ValueEstimatorBase))
def make(request, critic):
    defaults = {"gamma": 0.9, "value_network": critic}
    if "lmbda" in inspect.signature(request.param.__init__).parameters:
        defaults["lmbda"] = 0.8
    if "actor_network" in inspect.signature(request.param.__init__).parameters:
        defaults["actor_network"] = ProbabilisticActor(
            SafeModule(uniform, ["observation"], ["logits"]),
            ["logits"],
            distribution_class=torch.distributions.Categorical,
        )
    return lambda **options: request.param(**defaults | options)


def test_writes_only_the_documented_keys(make):
    data = random_steps(2, 5)
    data["next", "observation"][:, :-1] = data["observation"][:, 1:]
    out = make()(data.clone())
    written = ["advantage", "value_target", "state_value", ("next", "state_value")]
    assert_same(out.exclude(*written), data)
    close(out["advantage"], out["value_target"] - out["state_value"])
    close(make().value_estimate(data), out["value_target"])
    close(make(value_network=None)(out.clone())["advantage"], out["advantage"])
    assert not out["advantage"].requires_grad


def test_set_keys(make):
    data, estimator = random_steps(2, 5), make()
    expected = estimator(data.clone())["advantage"]
    estimator.set_keys(advantage=("agents", "adv"), reward="pay", done="over")
    data.rename_key_(("next", "reward"), ("next", "pay")).rename_key_(
        ("next", "done"), ("next", "over")
    )
    close(estimator(data)["agents", "adv"], expected)
    with pytest.raises(ValueError, match="no key 'rewards'"):
        estimator.set_keys(advantage="a", rewards="r")
    assert estimator.tensor_keys.advantage == ("agents", "adv")


def test_keyword_call_keeps_time_where_every_width_is_one(make):
    data, estimator = random_steps(2, 5, observations=1), make(value_network=ValueOperator(abs))
    advantage, _ = estimator(**data.select(*estimator.in_keys).flatten_keys("_").to_dict())
    close(advantage, estimator(data)["advantage"])


def test_time_is_the_named_dimension(make):
    data = random_steps(2, 5)
    expected = make()(data.clone())["advantage"].transpose(0, 1)
    close(make()(data.transpose(0, 1).refine_names("time", None))["advantage"], expected)


@pytest.mark.parametrize(
    "options", [{"num_chunks": 2}, {"value_chunk_size": 2, "value_chunk_dim": -1}]
)
def test_chunks_limit_what_the_critic_sees(make, critic, options):
    data, sizes = random_steps(4, 4), []
    expected = make()(data.clone())
    critic.module.register_forward_pre_hook(lambda _, args: sizes.append(args[0].shape[:2].numel()))
    assert_same(make(**options)(data), expected)
    assert sizes == [8] * 4


def test_skip_existing(make):
    data = make()(random_steps(2, 5))
    data["state_value"] += 1
    close(make(skip_existing=True)(data.clone())["state_value"], data["state_value"])
    close(make()(data.clone())["state_value"], data["state_value"] - 1)


def test_gradient_reaches_the_inputs_and_not_the_critic(make, critic):
    data = random_steps(2, 5)
    data["observation"].requires_grad_(), data["next", "reward"].requires_grad_()
    make(differentiable=True)(data)["advantage"].sum().backward()
    assert data["observation"].grad.all()
    assert data["next", "reward"].grad.all()
    assert critic.module.weight.grad is None


def test_other_weights(make, critic):
    data, doubled = random_steps(2, 5), TensorDict.from_module(critic).detach() * 2
    plain, out = make()(data.clone()), make()(data, target_params=doubled)
    close(out["state_value"], plain["state_value"])
    close(out["next", "state_value"], 2 * plain["next", "state_value"])


def test_lstm_critic(make):
    lstm, data = nn.LSTM(3, 1, batch_first=True), random_steps(2, 5)
    out = make(value_network=ValueOperator(lstm, out_keys=["state_value", "_"]))(data)
    close(out["state_value"], lstm(data["observation"])[0])


def test_nan_observation_after_termination(make):
    data = random_steps(4, 5)
    expected = make()(data.clone())["advantage"]
    data["next", "observation"][data["next", "terminated"].squeeze(-1)] = torch.nan
    close(make()(data)["advantage"], expected)


@pytest.mark.slow
def test_copies_and_compilation(make):
    data, estimator = random_steps(2, 5), make()
    expected = estimator(data.clone())
    torch.compiler.reset()
    compiled = torch.compile(estimator, fullgraph=True, backend="aot_eager")
    for other in (copy.deepcopy(estimator), pickle.loads(pickle.dumps(estimator)), compiled):
        assert_same(other(data.clone()), expected)


def test_gamma_survives_casts():
    ones = torch.ones(1000, 1, dtype=torch.float64)
    later = {"state_value": 0 * ones, "reward": ones, "done": ones == 0}
    data = TensorDict(state_value=0 * ones, next=later, batch_size=[1000])
    estimator = GAE(gamma=0.999, lmbda=1, value_network=None).bfloat16().float().share_memory()
    assert estimator(data)["advantage"][0].item() == pytest.approx(632.304575, abs=1e-6)
    assert estimator.gamma.is_shared()
    assert estimator.to("meta", torch.half).gamma.is_meta


def test_standardising_one_sample_is_finite(critic):
    assert (
        GAE(gamma=0.9, lmbda=0.9, value_network=critic, average_gae=True)(random_steps(1))[
            "advantage"
        ]
        == 0
    )


def test_standardised_rewards_are_not_stored(critic):
    data = random_steps(6)
    out = TD0Estimator(gamma=0, value_network=critic, average_rewards=True)(data.clone())
    reward = data["next", "reward"]
    close(out["value_target"], (reward - reward.mean()) / reward.std())
    close(out["next", "reward"], reward)


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda d: d.exclude(("next", "reward")), KeyError, r"\('next', 'reward'\).*set_keys"),
        (
            lambda d: d.exclude(("next", "observation")),
            KeyError,
            r"reads \[\('next', 'observation'\)\]",
        ),
        (lambda d: d.exclude("observation"), KeyError, r"reads \['observation'\]"),
        (lambda d: d.exclude("next"), KeyError, "'next'"),
        (
            lambda d: d.set(("next", "reward"), torch.ones(2, 5)),
            ValueError,
            r"\('next', 'reward'\) has shape \[2, 5\]",
        ),
        (
            lambda d: d.set(("next", "done"), torch.ones(2, 5, 1)),
            TypeError,
            r"\('next', 'done'\) must be a boolean",
        ),
    ],
)
def test_bad_data_is_refused_and_left_alone(make, damage, error, message):
    data = damage(random_steps(2, 5))
    before = data.clone()
    with pytest.raises(error, match=message):
        make()(data)
    assert_same(data, before)


def test_bad_arguments(make, critic):
    with pytest.raises(ValueError, match="gamma must lie"):
        make(gamma=99)
    with pytest.raises(TypeError, match="'gama'"):
        make(gama=0.9)
    with pytest.raises(TypeError, match="ValueOperator"):
        make(value_network=nn.Linear(3, 1))
    with pytest.raises(ValueError, match="Set batch_size"):
        GAE(gamma=0.9, lmbda=0.9, value_network=critic)(random_steps())


@pytest.mark.parametrize("name", ["advantage_key", "value_target_key", "value_key"])
def test_keys_are_set_only_through_set_keys(name):
    with pytest.raises(TypeError, match=name):
        GAE(gamma=0.9, lmbda=0.9, value_network=None, **{name: "other"})
