"""An action that is outside the bounds by a rounding error scores as the bound does."""

import math

import pytest
import torch
from scipy import stats
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from torchrl_modules_ref import modules as m
from torchrl_modules_ref.data import Bounded
from torchrl_modules_ref.objectives import BCLoss, CQLLoss, IQLLoss

T = torch.tensor
normals = pytest.mark.parametrize("cls", [m.TanhNormal, m.TruncatedNormal])
as_numbers_and_tensors = pytest.mark.parametrize(
    "given", [float, lambda x: T([x])], ids=["numbers", "tensors"]
)


def test_the_values_against_scipy():
    logged = T([[1.0001], [-1.0001]])
    edge = math.atanh(1 - 2e-6)
    tails = stats.norm.logsf(edge, [0.5, -0.5], 2) - math.log(2e-6)
    assert m.TanhNormal(T([0.5]), 2.0).log_prob(logged).numpy() == pytest.approx(tails, rel=1e-5)
    ends = stats.truncnorm.logpdf([1, -1], -0.75, 0.25, 0.5, 2)
    assert m.TruncatedNormal(T([0.5]), 2.0).log_prob(logged).numpy() == pytest.approx(ends)


@normals
@as_numbers_and_tensors
@pytest.mark.parametrize(
    ("low", "high", "tolerance"), [(-1.0, 1.0, 1 / 256), (0.0, 512.0, 2.0), (100.0, 101.0, 1 / 16)]
)
def test_values_and_gradients_are_the_bounds_up_to_the_tolerance(cls, given, low, high, tolerance):
    loc, scale = T([0.5], requires_grad=True), T([2.0], requires_grad=True)

    def scored(excess):
        action = T([[low - excess], [high + excess]], requires_grad=True)
        log_prob = cls(loc, scale, low=given(low), high=given(high)).log_prob(action)
        gradients = torch.autograd.grad(log_prob.sum(), [loc, scale, action])
        assert all(x.isfinite().all() for x in gradients)
        return log_prob, gradients[:2]

    assert scored(0)[0].isfinite().all()
    for share in (0.02, 0.98):
        assert_close(scored(share * tolerance), scored(0), rtol=0, atol=0)
    for share in (1.02, 1e4):
        assert (scored(share * tolerance)[0] == -math.inf).all()


@normals
@as_numbers_and_tensors
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_rounded_bound_is_possible(cls, given, dtype):
    for low, high in [(-0.3, 0.3), (-0.4, 0.4), (0.9, 1.1), (-math.pi, 2.01)]:
        dist, ends = cls(T([0.0]), 1.0, low=given(low), high=given(high)), T([[low], [high]])
        assert dist.log_prob(ends.to(dtype)).isfinite().all()
        assert dist.log_prob(ends.to(dtype).float()).isfinite().all()


@normals
@as_numbers_and_tensors
def test_bfloat16_draws_are_possible_where_it_rounds_by_more_than_the_tolerance(cls, given):
    dist = cls(T([101.0]).bfloat16(), 1.0, low=given(100.3), high=given(101.4))
    actions = dist.sample((100,))
    assert actions.max() == 101.5
    assert dist.log_prob(actions).isfinite().all()


@as_numbers_and_tensors
@pytest.mark.parametrize("safe", [False, True])
def test_a_saturated_delta(given, safe):
    dist = m.TanhDelta(T([20.0]), given(-1.0), given(1.0), safe=safe)
    scores = dist.log_prob(T([[1.0], [1.0001], [1.01], [-1.0001]]))
    assert scores.tolist() == [math.inf, math.inf, -math.inf, -math.inf]


class Critic(nn.Linear):
    """It ignores the action's value, so that only the log-probability can tell two actions apart."""

    def forward(self, observation, action):
        return super().forward(observation) + 0 * action.sum(-1, keepdim=True)


LOSSES = {
    "IQLLoss": lambda actor, q: IQLLoss(actor, q, m.ValueOperator(nn.Linear(3, 1))),
    "BCLoss": lambda actor, q: BCLoss(actor),
    "CQLLoss": lambda actor, q: CQLLoss(actor, q),
}


@normals
@pytest.mark.parametrize("make", LOSSES.values(), ids=list(LOSSES))
def test_offline_losses_take_a_logged_action_as_the_bound(cls, make):
    network = nn.Sequential(nn.Linear(3, 4), m.NormalParamExtractor())
    head = m.SafeModule(network, ["observation"], ["loc", "scale"])
    actor = m.ProbabilisticActor(
        head, ["loc", "scale"], spec=Bounded(-1, 1, (2,)), distribution_class=cls
    )
    loss = make(actor, m.ValueOperator(Critic(3, 1), ["observation", "action"]))
    later = {
        "observation": torch.randn(2, 3),
        "reward": torch.ones(2, 1),
        "done": torch.zeros(2, 1).bool(),
    }
    data = TensorDict(observation=torch.randn(2, 3), next=later, batch_size=[2])
    results = []
    for end in (1.0001, 1.0):
        torch.manual_seed(1)
        out = loss(data.clone().set("action", T([[end, 0.3], [0.1, -end]])))
        terms = {key: x for key, x in out.items() if key.startswith("loss")}
        gradients = torch.autograd.grad(sum(terms.values()), list(network.parameters()))
        assert all(x.isfinite().all() for x in (*terms.values(), *gradients))
        results.append((terms, gradients))
    assert_close(*results, rtol=0, atol=0)
