"""What every distribution promises."""

import copy
import pickle
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    InteractionType,
    ProbabilisticTensorDictModule,
    set_composite_lp_aggregate,
)
from torch.distributions import Distribution, kl_divergence
from torch.testing import assert_close

from tests.contract.rules import public_subclasses
from tests.modules.distributions.cases import CASES, parameters
from torchrl_modules_ref import modules


def cases(*parts):
    chosen = {k: partial(f, modules) for k, f in CASES.items() if any(p in k for p in parts)}
    return pytest.mark.parametrize("make", chosen.values(), ids=list(chosen))


every, discrete = cases(""), cases("Categorical", "Ordinal")
STATISTICS = ("mean", "median", "mode", "deterministic_sample")


def step(dist):
    action = dist.rsample() if dist.has_rsample else dist.sample()
    return action, dist.log_prob(action)


def test_every_distribution_has_a_case():
    assert {c.__name__ for c in public_subclasses(Distribution)} == {k.split()[0] for k in CASES}


@every
@pytest.mark.parametrize("batch", [(), (1,), (0,), (2, 3)])
def test_shapes_and_support(make, batch):
    dist = make(*parameters(*batch))
    larger = dist.expand((4, *batch))
    assert (dist.batch_shape, larger.batch_shape) == (batch, (4, *batch))
    for each in (dist, larger):
        for shape in [(), (1,), (3, 2)]:
            action = each.sample(shape)
            assert action.shape == shape + each.batch_shape + each.event_shape
            assert each.log_prob(action).shape == shape + each.batch_shape
            assert not action.numel() or each.support.check(action).all()
        for name in STATISTICS:
            assert getattr(each, name).shape == each.batch_shape + each.event_shape
    action = dist.sample()
    assert_close(larger.log_prob(action), dist.log_prob(action).expand(4, *batch))


@cases("Normal", "Categorical", "Ordinal")
def test_expanded_rows_draw_independently(make):
    assert len(make(*parameters()).expand([100]).sample().unique(dim=0)) > 1


@every
def test_copies(make):
    dist = make(*parameters(2))
    action, log_prob = step(dist)
    for twin in (copy.deepcopy(dist), pickle.loads(pickle.dumps(dist))):
        assert_close(twin.log_prob(action), log_prob)
    assert repr(dist).startswith(f"{type(dist).__name__}(batch_shape=[2]")


@every
@pytest.mark.parametrize(
    "options", [{"dtype": torch.float64}, {"dtype": torch.bfloat16}, {"device": "meta"}], ids=str
)
def test_dtypes_and_devices(make, options):
    x, s = parameters(20, **options)
    dist = make(x, s)
    action, log_prob = step(dist)
    assert (log_prob.device, log_prob.dtype) == (
        x.device,
        torch.promote_types(x.dtype, torch.float32),
    )
    for result in (action, *(getattr(dist, name) for name in STATISTICS)):
        assert result.device == x.device
        assert result.dtype in (x.dtype, torch.int64)
    assert x.is_meta or (log_prob > -torch.inf).all()


@pytest.mark.slow
@every
def test_compiles_whole(make):
    def run(x, s):
        action, log_prob = step(make(x, s))
        return action, log_prob, make(x, s).deterministic_sample

    given = [x.requires_grad_() for x in parameters(4)]
    results = []
    torch.compiler.reset()
    # TanhNormal alone builds its own gradient. For the others, a whole graph is what is in doubt.
    backend = "aot_eager" if isinstance(make(*given), modules.TanhNormal) else "eager"
    for function in (run, torch.compile(run, fullgraph=True, backend=backend)):
        torch.manual_seed(1)
        out = function(*given)
        total = sum(x.sum() for x in out if x.requires_grad)
        results.append((out, torch.autograd.grad(total, given, materialize_grads=True)))
    assert_close(*results)


@every
@pytest.mark.parametrize("kind", InteractionType)
def test_in_a_probabilistic_module(make, kind):
    module = ProbabilisticTensorDictModule(
        ["x", "s"],
        ["action"],
        distribution_class=make,
        default_interaction_type=kind,
        return_log_prob=True,
    )
    x, s = parameters(4)
    out, dist = module(TensorDict(x=x, s=s, batch_size=[4])), make(x, s)
    assert_close(out[module.log_prob_key], dist.log_prob(out["action"]), rtol=0, atol=0)
    if kind != InteractionType.RANDOM:
        name = kind.name.lower().replace("deterministic", "deterministic_sample")
        assert_close(out["action"], getattr(dist, name))


@every
def test_in_a_composite(make):
    x, s = parameters(4)
    given = TensorDict({name: {"x": x, "s": s} for name in "ab"}, [4])
    with set_composite_lp_aggregate(False):
        dist = CompositeDistribution(given, {"a": make, "b": make})
        for action in (dist.sample((2,)), dist.mode, dist.deterministic_sample):
            assert_close(dist.log_prob(action)["b_log_prob"], make(x, s).log_prob(action["b"]))


@every
def test_only_rsample_has_gradients(make):
    x, s = (t.requires_grad_() for t in parameters(50))
    dist = make(x, s)
    assert not dist.sample().requires_grad
    if dist.has_rsample or dist.event_shape:
        total = (dist.rsample() * torch.arange(3)).sum()
        gradient = torch.cat(torch.autograd.grad(total, [x, s], materialize_grads=True))
        assert gradient.isfinite().all()
        assert gradient.any()


@discrete
def test_discrete_mass_frequencies_and_statistics(make):
    dist = make(*parameters())
    actions = dist.enumerate_support()
    mass = dist.log_prob(actions).exp()
    draws = dist.sample((20_000,))
    shares = torch.stack([(draws == a).view(20_000, -1).all(-1).float().mean() for a in actions])
    assert mass.sum() == pytest.approx(1)
    assert_close(shares, mass, atol=0.012, rtol=0)
    assert not shares[mass == 0].any()
    assert_close(dist.entropy(), torch.special.entr(mass).sum())
    assert_close(dist.mean, mass @ actions.float())
    assert_close(dist.variance, mass @ (actions - dist.mean) ** 2)
    assert_close(dist.mode, actions[mass.argmax()])
    assert_close(dist.median, actions[mass.cumsum(0) >= 0.5][0])


@discrete
@pytest.mark.parametrize("size", [1, 1e4])
def test_discrete_gradients_are_finite(make, size):
    given = [t.requires_grad_() for t in parameters(20)]
    p, q = make(given[0] * size, given[1] * size), make(given[0].flip(0), given[1].flip(0))
    total = (p.entropy() + p.log_prob(p.sample()) + kl_divergence(p, q)).sum()
    assert total.isfinite()
    assert torch.cat(torch.autograd.grad(total, given, materialize_grads=True)).isfinite().all()


@cases("IndependentNormal", "TanhNormal", "Categorical", "Ordinal")
def test_divergence_is_the_mean_log_ratio(make):
    p, q = make(*parameters()), make(*parameters())
    draws = p.sample((20_000,))
    ratios = p.log_prob(draws) - q.log_prob(draws)
    assert abs(kl_divergence(p, q) - ratios.mean()) < 4 * ratios.std() / 20_000**0.5
