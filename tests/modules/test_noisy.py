import copy

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from torchrl_modules_ref.data import Categorical
from torchrl_modules_ref.envs import set_exploration_type
from torchrl_modules_ref.modules import MLP, NoisyLazyLinear, NoisyLinear, QValueActor, reset_noise
from torchrl_modules_ref.objectives import DQNLoss


@pytest.mark.parametrize("mode", [None, "random", "deterministic"])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("by_mode", [False, True])
def test_when_the_noise_is_on(by_mode, training, mode):
    layer, x = NoisyLinear(3, 2, use_exploration_type=by_mode).train(training), torch.ones(3)
    with set_exploration_type(mode):
        noisy = not layer(x).equal(nn.functional.linear(x, layer.weight_mu, layer.bias_mu))
    assert noisy == (mode == "random" if by_mode else training)


def test_initial_values_and_factorised_noise():
    layer = NoisyLinear(4, 10_000)
    assert 0.49 < layer.weight_mu.abs().max() <= 0.5
    assert_close(layer.bias_sigma, torch.full((10_000,), 0.005))
    assert_close(layer.bias_epsilon.pow(4).mean(), torch.tensor(1.0), atol=0.06, rtol=0)
    assert layer.bias_epsilon.mean().abs() < 0.04
    columns = layer.weight_epsilon / layer.bias_epsilon[:, None]
    assert_close(columns, columns[0].expand_as(columns))


@pytest.mark.parametrize("layer_class", [NoisyLinear, NoisyLazyLinear])
def test_a_loss_trains_the_noise_of_a_lazy_mlp(layer_class):
    mlp = copy.deepcopy(MLP(None, 2, 1, layer_class=layer_class)).apply(reset_noise)
    loss = DQNLoss(QValueActor(mlp, spec=Categorical(2)), action_space="categorical")
    seen = {"observation": torch.randn(4, 3)}
    after = seen | {"reward": torch.ones(4, 1), "done": torch.zeros(4, 1, dtype=torch.bool)}
    batch = TensorDict(seen | {"action": torch.arange(4) % 2, "next": after}, [4])
    loss(batch)["loss"].backward()
    assert [bool(p.grad.any()) for p in mlp.parameters()] == [True] * 8


def test_a_wrong_width():
    with pytest.raises(ValueError, match=r"in_features=3.*\[4\]"):
        NoisyLinear(3, 2)(torch.ones(4))
