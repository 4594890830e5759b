"""The networks of the DDPG and duelling DQN papers."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchrl_modules_ref.modules.networks.conv import ConvNet
from torchrl_modules_ref.modules.networks.mlp import MLP

Overrides = Mapping[str, Any] | None
Device = torch.device | str | None


def _mlp(given: Overrides, device: Device, **defaults: Any) -> MLP:
    given = given or {}
    if isinstance(given.get("num_cells"), Sequence):
        del defaults["depth"]
    return MLP(**{"activation_class": nn.ELU, "device": device, **defaults, **given})


def _convnet(given: Overrides, device: Device, pool: bool = False, **defaults: Any) -> ConvNet:
    defaults |= {"kernel_sizes": [8, 4, 3], "strides": [4, 2, 1], "device": device}
    if pool:
        defaults |= {
            "aggregator_class": nn.AdaptiveAvgPool2d,
            "aggregator_kwargs": {"output_size": 1},
            "squeeze_output": True,
        }
    return ConvNet(**{**defaults, **(given or {})})


def _start_near_zero(mlp: MLP, bound: float) -> None:
    """Makes the last layer start within ±bound: now, when it stops being lazy, and at each reset."""
    for layer in [layer for layer in mlp if isinstance(layer, nn.Linear)][-1:]:
        vars(layer)["reset_parameters"] = functools.partial(_reset_near_zero, layer, bound)
        layer.reset_parameters()


def _reset_near_zero(layer: nn.Linear, bound: float) -> None:
    type(layer).reset_parameters(layer)
    for name, parameter in layer.named_parameters():
        if not (is_lazy(parameter) or name.endswith("_sigma")):
            nn.init.uniform_(parameter, -bound, bound)


class DdpgCnnActor(nn.Module):
    """DDPG's actor for images: three convolutions, then two hidden layers of 200 units.

    The last layer starts within ±0.0003 (`Lillicrap et al., 2016
    <https://arxiv.org/abs/1509.02971>`__). The input sizes are lazy.

    Args:
        action_dim: The width of an action.
        conv_net_kwargs: Arguments of :class:`ConvNet` that replace the defaults.
        mlp_net_kwargs: Arguments of :class:`MLP` that replace the defaults.
        use_avg_pooling: Whether to average the last feature maps, rather than flatten them.
        device: Where to make the parameters.

    Examples:
        It returns the action and the features, here 64 maps of 3 × 3.

        >>> import torch
        >>> from torchrl_modules_ref.modules import DdpgCnnActor
        >>> action, hidden = DdpgCnnActor(2)(torch.ones(5, 3, 36, 36))
        >>> action.shape, hidden.shape
        (torch.Size([5, 2]), torch.Size([5, 576]))
    """

    def __init__(
        self,
        action_dim: int,
        conv_net_kwargs: Overrides = None,
        mlp_net_kwargs: Overrides = None,
        use_avg_pooling: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.convnet = _convnet(
            conv_net_kwargs, device, use_avg_pooling, num_cells=[32, 64, 64], paddings=[0, 0, 1]
        )
        self.mlp = _mlp(mlp_net_kwargs, device, out_features=action_dim, depth=2, num_cells=200)
        _start_near_zero(self.mlp, 3e-4)

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the action and the features of ``[*batch, channels, height, width]`` images."""
        hidden = self.convnet(observation)
        return self.mlp(hidden), hidden


class DdpgCnnQNet(nn.Module):
    """DDPG's critic for images: three convolutions, then the action and two layers of 200 units.

    The last layer starts within ±0.0003 (`Lillicrap et al., 2016
    <https://arxiv.org/abs/1509.02971>`__). The input sizes are lazy.

    Args:
        conv_net_kwargs: Arguments of :class:`ConvNet` that replace the defaults.
        mlp_net_kwargs: Arguments of :class:`MLP` that replace the defaults.
        use_avg_pooling: Whether to average the last feature maps, rather than flatten them.
        device: Where to make the parameters.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import DdpgCnnQNet, ValueOperator
        >>> critic = ValueOperator(DdpgCnnQNet(), ["pixels", "action"])
        >>> data = TensorDict(pixels=torch.rand(5, 3, 36, 36), action=torch.ones(5, 2))
        >>> critic(data)["state_action_value"].shape
        torch.Size([5, 1])
    """

    def __init__(
        self,
        conv_net_kwargs: Overrides = None,
        mlp_net_kwargs: Overrides = None,
        use_avg_pooling: bool = True,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.convnet = _convnet(
            conv_net_kwargs, device, use_avg_pooling, num_cells=[32, 64, 128], paddings=[0, 0, 1]
        )
        self.mlp = _mlp(mlp_net_kwargs, device, out_features=1, depth=2, num_cells=200)
        _start_near_zero(self.mlp, 3e-4)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        """Returns the action's value, ``[*batch, 1]``."""
        return self.mlp(self.convnet(observation), action)


class DdpgMlpActor(nn.Module):
    """DDPG's actor for vectors: hidden layers of 400 and 300 units.

    The last layer starts within ±0.003 (`Lillicrap et al., 2016
    <https://arxiv.org/abs/1509.02971>`__). The input width is lazy.

    Args:
        action_dim: The width of an action.
        mlp_net_kwargs: Arguments of :class:`MLP` that replace the defaults.
        device: Where to make the parameters.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import Actor, DdpgMlpActor
        >>> actor = Actor(DdpgMlpActor(2))
        >>> actor(TensorDict(observation=torch.ones(5, 3)))["action"].shape
        torch.Size([5, 2])
    """

    def __init__(
        self, action_dim: int, mlp_net_kwargs: Overrides = None, device: Device = None
    ) -> None:
        super().__init__()
        self.mlp = _mlp(
            mlp_net_kwargs, device, out_features=action_dim, depth=2, num_cells=[400, 300]
        )
        _start_near_zero(self.mlp, 3e-3)

    def forward(self, observation: Tensor) -> Tensor:
        """Returns the action, ``[*batch, action_dim]``."""
        return self.mlp(observation)


class DdpgMlpQNet(nn.Module):
    """DDPG's critic for vectors: a layer of 400 units, then the action and a layer of 300.

    The last layer starts within ±0.003 (`Lillicrap et al., 2016
    <https://arxiv.org/abs/1509.02971>`__). The input widths are lazy.

    Args:
        mlp_net_kwargs_net1: Arguments that replace the defaults of the observation's :class:`MLP`.
        mlp_net_kwargs_net2: The same for the :class:`MLP` that the action enters.
        device: Where to make the parameters.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import DdpgMlpQNet, ValueOperator
        >>> critic = ValueOperator(DdpgMlpQNet(), ["observation", "action"])
        >>> data = TensorDict(observation=torch.ones(5, 3), action=torch.ones(5, 2))
        >>> critic(data)["state_action_value"].shape
        torch.Size([5, 1])
    """

    def __init__(
        self,
        mlp_net_kwargs_net1: Overrides = None,
        mlp_net_kwargs_net2: Overrides = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.mlp1 = _mlp(
            mlp_net_kwargs_net1, device, out_features=400, depth=0, activate_last_layer=True
        )
        self.mlp2 = _mlp(mlp_net_kwargs_net2, device, out_features=1, depth=1, num_cells=300)
        _start_near_zero(self.mlp2, 3e-3)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        """Returns the action's value, ``[*batch, 1]``."""
        return self.mlp2(self.mlp1(observation), action)


class DuelingCnnDQNet(nn.Module):
    """A Q-network for images, with a value head and an advantage head.

    From `Wang et al., 2016 <https://arxiv.org/abs/1511.06581>`__:

    .. equation:: Q[a] = V + A[a] - Mean(A[b], b)
        :call: net(pixels)
        :axes: ..., a
        :symbols: Q[a] = Q(s, a); V = V(s); A[a] = A(s, a); A[b] = A(s, b)

        net = DuelingCnnDQNet(4, 1, {"num_cells": [2, 2, 2]}, {"num_cells": 5})
        pixels = torch.rand(2, 1, 36, 36)
        features = net.features(pixels)
        V, A = net.value(features)[:, 0], net.advantage(features)

    Three convolutions feed both heads. Each has a hidden layer of 512 units. Input sizes are lazy.

    Args:
        out_features: The number of actions, or a shape that ends with it, like ``(atoms, n)``.
        out_features_value: The value's width or shape, like ``(atoms, 1)``.
        cnn_kwargs: Arguments of :class:`ConvNet` that replace the defaults.
        mlp_kwargs: Arguments of :class:`MLP` that replace the defaults of both heads.
        device: Where to make the parameters.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.data import Categorical
        >>> from torchrl_modules_ref.modules import DuelingCnnDQNet, QValueActor
        >>> actor = QValueActor(
        ...     DuelingCnnDQNet(6), in_keys=["pixels"], spec=Categorical(6)
        ... )
        >>> data = actor(TensorDict(pixels=torch.rand(2, 4, 84, 84), batch_size=2))
        >>> data["action_value"].shape, data["action"].shape
        (torch.Size([2, 6]), torch.Size([2]))
    """

    def __init__(
        self,
        out_features: int | Sequence[int],
        out_features_value: int | Sequence[int] = 1,
        cnn_kwargs: Overrides = None,
        mlp_kwargs: Overrides = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.out_features, self.out_features_value = out_features, out_features_value
        self.features = _convnet(cnn_kwargs, device, num_cells=[32, 64, 64])
        self.advantage, self.value = _heads(self, mlp_kwargs, device)
        _zero_biases(self)

    def forward(self, x: Tensor) -> Tensor:
        """Returns the action values of ``[*batch, channels, height, width]`` images."""
        features = self.features(x)
        return _joined(self.value(features), self.advantage(features))


class DuelingMlpDQNet(nn.Module):
    """A Q-network for vectors, with a value head and an advantage head.

    From `Wang et al., 2016 <https://arxiv.org/abs/1511.06581>`__:

    .. equation:: Q[a] = V + A[a] - Mean(A[b], b)
        :call: net(s)
        :axes: ..., a
        :symbols: Q[a] = Q(s, a); V = V(s); A[a] = A(s, a); A[b] = A(s, b)

        net = DuelingMlpDQNet(4, 1, {"num_cells": 5, "out_features": 5}, {"num_cells": 5})
        s = torch.randn(2, 3)
        features = net.features(s)
        V, A = net.value(features)[:, 0], net.advantage(features)

    Three layers of 256 units feed both heads. Each has a hidden layer of 512. Input widths are lazy.

    Args:
        out_features: The number of actions, or a shape that ends with it, like ``(atoms, n)``.
        out_features_value: The value's width or shape, like ``(atoms, 1)``.
        mlp_kwargs_feature: Arguments of :class:`MLP` that replace the defaults of the shared layers.
        mlp_kwargs_output: The same for both heads.
        device: Where to make the parameters.

    Examples:
        Rainbow's network has noisy heads, which score 51 atoms for each action.

        >>> import torch
        >>> from torchrl_modules_ref.modules import DuelingMlpDQNet, NoisyLinear
        >>> heads = {"layer_class": NoisyLinear, "num_cells": 64}
        >>> net = DuelingMlpDQNet((51, 3), (51, 1), mlp_kwargs_output=heads)
        >>> net(torch.randn(8, 6)).shape
        torch.Size([8, 51, 3])
    """

    def __init__(
        self,
        out_features: int | Sequence[int],
        out_features_value: int | Sequence[int] = 1,
        mlp_kwargs_feature: Overrides = None,
        mlp_kwargs_output: Overrides = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.out_features, self.out_features_value = out_features, out_features_value
        shared = {"out_features": 256, "depth": 2, "num_cells": 256, "activate_last_layer": True}
        self.features = _mlp(mlp_kwargs_feature, device, **shared)
        self.advantage, self.value = _heads(self, mlp_kwargs_output, device)
        _zero_biases(self)

    def forward(self, x: Tensor) -> Tensor:
        """Returns the action values of ``[*batch, width]`` observations."""
        features = self.features(x)
        return _joined(self.value(features), self.advantage(features))


def _heads(net: DuelingCnnDQNet | DuelingMlpDQNet, given: Overrides, device: Device) -> list[MLP]:
    widths = net.out_features, net.out_features_value
    return [_mlp(given, device, out_features=width, depth=1, num_cells=512) for width in widths]


def _zero_biases(net: nn.Module) -> None:
    for name, parameter in net.named_parameters():
        if name.endswith(".bias") and not is_lazy(parameter):
            nn.init.zeros_(parameter)


def _joined(value: Tensor, advantage: Tensor) -> Tensor:
    # A value with fewer dimensions must line up with the batch, not with the atoms.
    value = value.reshape(value.shape + (1,) * (advantage.ndim - value.ndim))
    return value + advantage - advantage.mean(-1, keepdim=True)
