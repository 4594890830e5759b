"""The comparison with the oracles can fail, and names what is wrong."""

import re
from dataclasses import replace

import pytest

from tests.functional.patching import replace_for_losses
from tests.objectives.naive.comparison import compare
from tests.objectives.naive.oracles import gathered
from tests.objectives.naive.recipes import Recipe

ORACLES = gathered()


def fails_at(*item):
    return pytest.raises(AssertionError, match=re.escape("".join(f"[{x!r}]" for x in item)))


def mean_of_critics(q, log_pi, alpha):
    return q.mean(0) - alpha * log_pi


def no_detach(gaps, multiplier, threshold):
    excess = (gaps - threshold).sum(0)
    return multiplier * excess, -multiplier * excess.detach() / len(gaps)


def ratio_without_gradient(log_ratio, advantage):
    return -log_ratio.detach().exp() * advantage + 0 * log_ratio


@pytest.mark.parametrize(
    ("name", "function", "mistake", "item"),
    [
        ("SACLoss", "soft_value", mean_of_critics, ("loss_actor",)),
        ("CQLLoss Lagrangian", "lagrangian_penalty", no_detach, ("loss_cql", "log_alpha_prime")),
        ("PPOLoss", "surrogate_loss", ratio_without_gradient, ("loss_objective",)),
    ],
)
def test_in_the_mathematics(monkeypatch, name, function, mistake, item):
    compare(ORACLES[name], Recipe())
    replace_for_losses(monkeypatch, function, mistake)
    with fails_at(*item):
        compare(ORACLES[name], Recipe())


def target_follows_online_weights(loss):
    pairs = zip(loss.target_value_network.buffers(), loss.value_network.parameters(), strict=True)
    for target, online in pairs:
        target.data = online.data


def padding_counts(loss):
    loss.loss_mask_key = None


def priorities_are_not_squared(loss):
    def hook(_, inputs, out):
        inputs[0]["td_error"].sqrt_()

    loss.register_forward_hook(hook)


def runs_twice(loss):
    def hook(_, inputs):
        loss.value_network(inputs[0].clone())

    loss.register_forward_pre_hook(hook)


@pytest.mark.parametrize(
    ("mistake", "recipe", "item"),
    [
        (target_follows_online_weights, Recipe(), "loss"),
        (padding_counts, Recipe(mask=True), "loss"),
        (priorities_are_not_squared, Recipe(), "td_error"),
        (runs_twice, Recipe(batch_norm=True), "q.trunk.between.0.num_batches_tracked"),
    ],
)
def test_around_the_mathematics(mistake, recipe, item):
    oracle = ORACLES["DQNLoss"]

    def make(wrapper):
        mistake(loss := oracle.make(wrapper))
        return loss

    compare(oracle, recipe)
    with fails_at(item):
        compare(replace(oracle, make=make), recipe)


def test_a_trunk_that_the_critic_should_leave_alone():
    oracle = ORACLES["ClipPPOLoss"]

    def make(wrapper):
        wrapper.shared = {"separate_losses": False}
        return oracle.make(wrapper)

    with fails_at("loss_critic", "actor.trunk.first.bias"):
        compare(replace(oracle, make=make), Recipe(sharing="trunk", separate_losses=True))
