"""The offline losses learn from fixed data, and their controls do not."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from tests.objectives.cases import total
from tests.parity.packages import OURS as P
from torchrl_modules_ref.envs import set_exploration_type

SEED = 0


def fit(loss, data, steps, rate):
    optimizer, updater = (
        torch.optim.Adam(loss.parameters(), rate, (0.5, 0.9)),
        P.SoftUpdate(loss, tau=0.2),
    )
    for _ in range(steps):
        optimizer.zero_grad()
        total(loss(data).exclude("loss_actor_bc")).backward()
        optimizer.step()
        updater.step()


def transitions(state, action, reward, following, done):
    later = {"observation": following, "reward": reward[:, None], "done": done[:, None]}
    return TensorDict(observation=state, action=action, next=later, batch_size=len(state))


def table(outputs, value=0.0):
    layer = nn.Linear(2, outputs, bias=False)
    layer.weight.data.fill_(value)
    return layer


def gaussian(inputs, distribution, **options):
    network = nn.Sequential(nn.Linear(inputs, 2), P.NormalParamExtractor())
    module = P.SafeModule(network, ["observation"], ["loc", "scale"])
    return P.ProbabilisticActor(
        module, ["loc", "scale"], distribution_class=distribution, **options
    )


def greedy(actor, observation):
    with set_exploration_type("deterministic"), torch.no_grad():
        return actor(TensorDict(observation=observation, batch_size=len(observation)))["action"]


def fork():
    """In state 0, action 0 pays 0.6 and ends, and action 1 leads to state 1. There they pay -1
    and 1. No episode in the data goes both steps, and action 2 never appears."""
    state, action = torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 0, 1])
    reward, done = torch.tensor([0.6, 0, -1, 1]), torch.tensor([True, False, True, True])
    return transitions(torch.eye(2)[state], action, reward, torch.eye(2)[[1] * 4], done)


@pytest.mark.parametrize(("expectile", "choice"), [(0.95, 1), (0.5, 0)])
@pytest.mark.parametrize("discrete", [True, False])
def test_iql_joins_steps_into_a_better_policy_only_with_a_high_expectile(
    discrete, expectile, choice
):
    torch.manual_seed(SEED)
    data, value = fork(), P.ValueOperator(table(1))
    options = {"expectile": expectile, "temperature": 10.0, "num_qvalue_nets": 1}
    if discrete:
        logits = P.SafeModule(table(3), ["observation"], ["logits"])
        actor = P.ProbabilisticActor(
            logits, ["logits"], distribution_class=torch.distributions.Categorical
        )
        critic = P.SafeModule(table(3, 2.0), ["observation"], ["state_action_value"])
        loss = P.DiscreteIQLLoss(actor, critic, value, **options)
    else:
        data["action"] = data["action"][:, None].float()
        actor = gaussian(2, P.IndependentNormal)
        critic = P.ValueOperator(P.MLP(3, 1, num_cells=[16]), ["observation", "action"])
        loss = P.IQLLoss(actor, critic, value, **options)
    fit(loss, data, 200, 0.03)
    assert greedy(actor, torch.eye(2)).flatten().tolist() == pytest.approx([choice, 1], abs=0.25)
    # The expectile of -1 and 1.
    assert value.module.weight[0, 1].item() == pytest.approx(2 * expectile - 1, abs=0.1)


@pytest.mark.parametrize(("weight", "choices"), [(0.05, [1, 1]), (0.0, [2, 2])])
def test_discrete_cql_shuns_an_unseen_action_only_with_its_penalty(weight, choices):
    class Weighted(P.DiscreteCQLLoss):
        def cql_loss(self, tensordict):
            return weight * super().cql_loss(tensordict)[0], {}

    loss = Weighted(table(3, 2.0), action_space="categorical")
    fit(loss, fork(), 200, 0.05)
    assert greedy(loss.value_network, torch.eye(2)).tolist() == choices


def conservative(**options):
    """The reward rises with the action, and the data has actions from -0.6 to -0.2."""
    torch.manual_seed(SEED)
    action, state = torch.linspace(-0.6, -0.2, 64), torch.ones(64, 1)
    data = transitions(state, action[:, None], action, state, torch.ones(64, dtype=torch.bool))
    actor = gaussian(1, P.TanhNormal)
    critic = P.ValueOperator(P.MLP(2, 1, num_cells=[16]), ["observation", "action"])
    loss = P.CQLLoss(actor, critic, alpha_init=0.1, fixed_alpha=True, num_random=4, **options)
    fit(loss, data, 120, 0.04)
    return greedy(actor, state[:1]).item(), loss


def test_cql_keeps_near_its_data_only_with_its_penalty():
    assert conservative()[0] == pytest.approx(-0.4, abs=0.25)
    assert conservative(min_q_weight=0.0)[0] > 0.5


def test_the_multiplier_drops_a_penalty_whose_threshold_is_met_and_raises_one_that_is_not():
    for threshold, rises in (1.0, True), (9.0, False):
        _, loss = conservative(with_lagrange=True, lagrange_thresh=threshold)
        assert loss.log_alpha_prime > 1 if rises else loss.log_alpha_prime < -1
