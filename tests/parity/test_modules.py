import pytest
import torch
from tensordict import TensorDict
from torch import nn

from tests.parity.packages import BOTH, TOLERANCE
from tests.steps import assert_same


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"depth": 2},
        {"num_cells": [5, 6], "bias_last_layer": False, "activation_class": nn.ReLU},
        {"num_cells": [5], "single_bias_last_layer": True, "activate_last_layer": True},
        {
            "num_cells": [5],
            "dropout": 0.5,
            "norm_class": nn.LayerNorm,
            "norm_kwargs": {"normalized_shape": 5},
        },
        {"depth": 2, "activation_class": nn.ELU, "activation_kwargs": [{"alpha": 2}, {"alpha": 3}]},
        {"depth": 1, "layer_kwargs": {"bias": False}},
    ],
    ids=str,
)
def test_mlp(options):
    ours, theirs = (package.MLP(3, (2, 2), **options).eval() for package in BOTH)
    ours.load_state_dict({key: value.normal_() for key, value in theirs.state_dict().items()})
    inputs = torch.randn(7, 2), torch.randn(7, 1)
    torch.testing.assert_close(ours(*inputs), theirs(*inputs))


@pytest.mark.parametrize("space", ["categorical", "one_hot", "mult_one_hot"])
@pytest.mark.parametrize("mask_key", [None, "legal"])
def test_q_value_module(space, mask_key):
    legal = (torch.rand(6, 5) < 0.5) | torch.tensor([True, False, False, False, True])
    data = TensorDict(action_value=torch.randn(6, 5), legal=legal, batch_size=[6])
    options = {"action_mask_key": mask_key, "var_nums": [2, 3] if space == "mult_one_hot" else None}
    assert_same(*(package.QValueModule(space, **options)(data.clone()) for package in BOTH))


def test_q_value_actor():
    ours, theirs = (
        package.QValueActor(nn.Linear(3, 4), spec=package.OneHot(4)) for package in BOTH
    )
    ours.load_state_dict(theirs.state_dict())
    assert (ours.in_keys, ours.out_keys) == (theirs.in_keys, theirs.out_keys)
    data = TensorDict(observation=torch.randn(6, 3), batch_size=[6])
    assert_same(ours(data.clone()), theirs(data.clone()))


def test_epsilon_schedule_continues_from_a_state_dict():
    ours, theirs = (package.EGreedyModule(package.OneHot(3), 0.9, 0.2, 100) for package in BOTH)
    theirs.step(30)
    ours.load_state_dict(theirs.state_dict())
    for _ in range(2):
        ours.step(50), theirs.step(50)
        assert ours.eps.item() == pytest.approx(theirs.eps.item(), abs=TOLERANCE["atol"])
