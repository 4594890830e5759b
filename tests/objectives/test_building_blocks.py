import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.steps import assert_same, random_steps
from torchrl_modules_ref.modules import ValueOperator
from torchrl_modules_ref.objectives import (
    DQNLoss,
    group_optimizers,
    hold_out_net,
    hold_out_params,
    next_state_value,
)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad])
def test_grouped_optimizers_go_on_as_the_separate_ones_would(kind):
    def train(network, *optimizers):
        network.zero_grad()
        network(torch.ones(2)).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()

    network = nn.Linear(2, 2)
    parts = [kind([network.weight], 0.1, weight_decay=0.3), kind([network.bias], 0.5)]
    train(network, *parts)
    twin, twins = copy.deepcopy((network, parts))
    train(network, group_optimizers(parts[0], None, parts[1]))
    train(twin, *twins)
    assert_close(network.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_optimizers_that_cannot_be_grouped():
    weights = list(nn.Linear(1, 1).parameters())
    adam, sgd = torch.optim.Adam(weights[:1]), torch.optim.SGD(weights[1:])
    for given, message in [
        ((adam, sgd), "'Adam', 'SGD'"),
        ((), r"\[\]"),
        ((adam, adam), "more than one"),
    ]:
        with pytest.raises(ValueError, match=message):
            group_optimizers(*given)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_held_out_network_passes_the_gradient_to_its_input_only(compiled):
    def held(x):
        with hold_out_net(network):
            value = network(x)
        return value.sum() + network.bias.sum()

    network, x = nn.Linear(2, 1), torch.ones(2, requires_grad=True)
    (torch.compile(held, fullgraph=True, backend="aot_eager") if compiled else held)(x).backward()
    assert_close((x.grad, network.bias.grad), (network.weight[0], torch.ones(1)))
    assert network.weight.grad is None


def test_weights_come_back_after_nesting_and_an_error():
    network, x = nn.GRU(2, 2), torch.ones(3, 2)
    network.bias_hh_l0.requires_grad_(False)
    before = list(network.parameters())
    with pytest.raises(ZeroDivisionError), hold_out_net(network):  # noqa: PT012
        with hold_out_net(network):
            pass
        assert not network(x)[0].requires_grad
        raise ZeroDivisionError
    assert all(a is b for a, b in zip(before, network.parameters(), strict=True))
    network(x)[0].sum().backward()
    assert [weight.grad is not None for weight in before] == [True, True, True, False]


def test_held_out_params_of_a_loss():
    loss = DQNLoss(nn.Linear(3, 4), action_space="categorical")
    with hold_out_params(loss.value_network_params) as held:
        assert_same(held, loss.value_network_params)
        assert not held.requires_grad
        assert loss.value_network_params.requires_grad


def test_next_state_value_bootstraps_unless_terminated():
    steps, network = random_steps(32), nn.Linear(3, 1)
    steps["steps_to_next_obs"] = torch.randint(1, 4, (32,))
    later, value = steps["next"], network(steps["next", "observation"])
    assert (later["done"] & ~later["terminated"]).any()
    discount = 0.5 ** steps["steps_to_next_obs"] * ~later["terminated"][:, 0]
    expected, before = later["reward"][:, 0] + discount * value[:, 0], steps.clone()
    for how in [(ValueOperator(network), "state_value", 0.5), (None, "q", 0.5, value[:, 0])]:
        assert_close(target := next_state_value(steps, *how), expected)
        assert not target.requires_grad
    assert_same(steps, before)
    with pytest.raises(ValueError, match="operator or pred_next_val"):
        next_state_value(steps)
    with pytest.raises(ValueError, match=r"has shape \[32, 2\]"):
        next_state_value(steps, pred_next_val=torch.ones(32, 2))
