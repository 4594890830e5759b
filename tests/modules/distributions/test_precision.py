"""Every distribution scores in at least float32, in a half-precision model and under autocast."""

import itertools
from contextlib import suppress
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution
from torch import distributions, nn
from torch.testing import assert_close

from tests.modules.distributions.cases import CASES, parameters
from torchrl_modules_ref import modules
from torchrl_modules_ref.envs import set_exploration_type
from torchrl_modules_ref.objectives import ClipPPOLoss

HALVES = [torch.bfloat16, torch.float16]
half = pytest.mark.parametrize("dtype", HALVES, ids=str)
every = pytest.mark.parametrize("make", [partial(f, modules) for f in CASES.values()], ids=CASES)
with_and_without = pytest.mark.parametrize("on", [False, True], ids=["plain", "autocast"])


def autocast(on, dtype=torch.bfloat16):
    return torch.autocast("cpu", dtype, enabled=on)


def exact(dtype, size=1):
    """Parameters that keep their values in every dtype, also after a case adds 2 to the scale."""
    x, s = parameters(50)
    return (x * size).bfloat16().to(dtype), ((s * 32).round() / 32).to(dtype)


def scores(p, q, action):
    found = [p.log_prob(action)]
    for score in (p.entropy, partial(distributions.kl_divergence, p, q)):
        with suppress(NotImplementedError):
            found.append(score())
    return found


@every
@half
@with_and_without
def test_scores_are_those_of_float32_parameters(make, dtype, on):
    x, s = exact(dtype)
    with autocast(on, dtype):
        p, q = make(x, s), make(x.flip(0), s.flip(0))
        action = p.sample()
        found = scores(p, q, action)
    assert {score.dtype for score in found} == {torch.float32}
    assert (found[0] > -torch.inf).all()
    x, s = x.float(), s.float()
    if not (isinstance(p, modules.TanhDelta) and not on):  # whose point is rounded
        expected = scores(make(x, s), make(x.flip(0), s.flip(0)), action)
        assert_close(found, expected, rtol=0, atol=0)


@every
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64], ids=str)
def test_a_value_of_any_dtype_scores_in_at_least_float32(make, dtype):
    dist = make(*exact(dtype))
    for kind in (*HALVES, torch.float32, torch.float64):
        assert dist.log_prob(dist.sample().to(kind)).dtype in (torch.float32, torch.float64)


@every
@half
@with_and_without
def test_actions_have_the_models_dtype_or_float32_under_autocast(make, dtype, on):
    with autocast(on, dtype):
        dist = make(*exact(dtype))
        actions = [dist.sample(), dist.mean, dist.median, dist.mode, dist.deterministic_sample]
        actions += [dist.rsample()] if dist.event_shape else []
    assert {x.dtype for x in actions} - {torch.int64} == {torch.float32 if on else dtype}


@every
@half
@pytest.mark.parametrize("size", [1, 20])
def test_the_stored_log_prob_is_that_of_the_stored_action(make, dtype, size):
    x, s = exact(dtype, size)
    for acting, learning in itertools.product([False, True], repeat=2):
        with autocast(acting, dtype):
            dist = make(x, s)
            stored = dist.log_prob(action := dist.sample())
        assert (stored > -torch.inf).all()
        if acting == learning or not isinstance(dist, modules.TanhDelta):
            with autocast(learning, dtype):
                assert_close(make(x, s).log_prob(action), stored, rtol=0, atol=0)


@pytest.mark.parametrize("cls", [modules.TanhNormal, modules.TruncatedNormal])
def test_autocast_rounds_neither_bounds_nor_a_fixed_scale(cls):
    loc, options = torch.tensor([0.5]), {"scale": 0.3, "low": torch.tensor([-0.7]), "high": 0.7}
    action = torch.tensor([0.699])
    with autocast(True):
        found = cls(loc.bfloat16(), **options).log_prob(action)
    assert found == cls(loc, **options).log_prob(action)


def test_scalar_parameters_do_not_take_a_values_half_precision():
    dist = modules.IndependentNormal(torch.tensor(0.1), 0.3, event_dim=0)
    action = torch.tensor([1.0, 2.0])
    assert_close(dist.log_prob(action.bfloat16()), dist.log_prob(action), rtol=0, atol=0)


def test_a_float32_scale_gives_float32_actions():
    assert (
        modules.TanhNormal(torch.zeros(2).bfloat16(), torch.ones(2)).sample().dtype == torch.float32
    )


def policy(kind):
    network = nn.Sequential(nn.Linear(3, 4), modules.NormalParamExtractor())
    nn.init.constant_(network[0].bias[:2], 1.0)
    head = modules.SafeModule(network, ["observation"], ["loc", "scale"])
    return modules.ProbabilisticActor(
        head, ["loc", "scale"], distribution_class=kind, return_log_prob=True
    )


@pytest.mark.parametrize(
    "kind", [modules.TanhNormal, modules.TruncatedNormal, modules.IndependentNormal]
)
@pytest.mark.parametrize(("acting", "learning"), [(False, True), (True, False), (True, True)])
def test_ppo_clips_nothing_with_unchanged_weights(kind, acting, learning):
    actor, column = policy(kind), torch.randn(512, 1)
    data = TensorDict(
        observation=torch.randn(512, 3), advantage=column, value_target=column, batch_size=[512]
    )
    with torch.no_grad(), set_exploration_type("random"), autocast(acting):
        actor(data)
    with autocast(learning):
        assert (
            ClipPPOLoss(actor, modules.ValueOperator(nn.Linear(3, 1)))(data)["clip_fraction"] == 0
        )


@pytest.mark.parametrize(
    "kind", [modules.TanhNormal, modules.TruncatedNormal, distributions.Normal]
)
def test_a_bfloat16_critic_takes_a_bfloat16_actors_draw(kind):
    actor, critic = policy(kind).bfloat16(), nn.Linear(2, 1).bfloat16()
    dist = actor.get_dist(TensorDict(observation=torch.randn(8, 3).bfloat16(), batch_size=[8]))
    action = dist.rsample()
    (dist.log_prob(action).sum() - critic(action).sum()).backward()
    assert all(x.grad.isfinite().all() and x.grad.any() for x in actor.parameters())


TORCHS = {
    distributions.Normal: ["loc", "scale"],
    distributions.Laplace: ["loc", "scale"],
    distributions.Categorical: ["logits"],
    distributions.OneHotCategorical: ["logits"],
    distributions.Bernoulli: ["logits"],
}


def entries(dtype):
    x, s = exact(dtype)
    # No logit is near 0, where torch's Bernoulli has no mode.
    return TensorDict(loc=x, logits=x + s.copysign(x), scale=s, batch_size=[50])


@pytest.mark.parametrize("kind", TORCHS)
@half
@with_and_without
@pytest.mark.parametrize("mode", ["random", "deterministic"])
def test_torchs_classes_in_our_module(kind, dtype, on, mode):
    module = modules.SafeProbabilisticModule(
        TORCHS[kind], ["a"], distribution_class=kind, return_log_prob=True
    )
    with autocast(on, dtype), set_exploration_type(mode):
        data = module(entries(dtype))
        entropy = module.get_dist(data).entropy()
    assert data["a"].dtype in (torch.int64, torch.float32 if on else dtype)
    wide = kind(**data.select(*TORCHS[kind]).float())
    assert_close(data["a_log_prob"], wide.log_prob(data["a"].float()), rtol=0, atol=0)
    assert_close(entropy, wide.entropy(), rtol=0, atol=0)


@half
@with_and_without
def test_a_composite_in_our_module(dtype, on):
    names = TORCHS | {modules.TanhNormal: ["loc", "scale"]}
    kinds = {kind.__name__: kind for kind in names}
    given = TensorDict({k.__name__: entries(dtype).select(*names[k]) for k in names}, [50])
    module = modules.SafeProbabilisticModule(
        ["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": kinds},
        return_log_prob=True,
        default_interaction_type="random",
    )
    with autocast(on, dtype):
        data = module(TensorDict(params=given, batch_size=[50]))
    for name, kind in kinds.items():
        action = data[name]
        assert action.dtype in (torch.int64, torch.float32 if on else dtype)
        expected = kind(**given[name].float()).log_prob(
            action if kind is modules.TanhNormal else action.float()
        )
        assert_close(data[f"{name}_log_prob"], expected, rtol=0, atol=0)


def test_a_function_gets_float32_under_autocast():
    def diagonal(loc, scale):
        return distributions.Independent(distributions.Normal(loc, scale), 1)

    with autocast(True), set_exploration_type("random"):
        data = policy(diagonal)(TensorDict(observation=torch.randn(8, 3), batch_size=[8]))
    expected = diagonal(data["loc"].float(), data["scale"].float()).log_prob(data["action"])
    assert_close(data["action_log_prob"], expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [modules.TanhNormal, distributions.Normal])
@with_and_without
def test_half_precision_compiles_whole(kind, on):
    torch.compiler.reset()
    actor = policy(kind).bfloat16()
    data = TensorDict(observation=torch.randn(8, 3).bfloat16(), batch_size=[8])
    with autocast(on):
        compiled = torch.compile(actor, fullgraph=True, backend="eager")
        assert_close(compiled(data.clone()).to_dict(), actor(data).to_dict())
