"""Action heads on a Decision Transformer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchrl_modules_ref.modules.transformers.decision_transformer import (
    DecisionTransformer,
    DTConfig,
    configured,
)

LOG_STD_MIN, LOG_STD_MAX = -5.0, 2.0


class DTActor(nn.Module):
    r"""Predicts the action of each step of a window, from the returns to go and what came before.

    With :math:`h_t` the output of a :class:`DecisionTransformer`:

    .. math:: \hat a_t = W h_t + b

    Args:
        state_dim: The width of an observation.
        action_dim: The width of an action.
        transformer_config: A ``DecisionTransformer.DTConfig``, or a dictionary of the fields of
            :meth:`default_config` to change.
        device: Where to make the parameters.

    Examples:
        The last layer norm is set to give :math:`h` = (1, 2), so the action is 3 + 2 × 4 + 5.

        >>> import torch
        >>> from torchrl_modules_ref.modules import DTActor
        >>> actor = DTActor(3, 1, {"n_embd": 2, "n_head": 1}).requires_grad_(False)
        >>> norm, head = actor.transformer.final_ln, actor.action_layer
        >>> norm.weight[:], norm.bias[:] = 0, torch.tensor([1, 2])
        >>> head.weight[:], head.bias[:] = torch.tensor([3, 4]), 5
        >>> actor(torch.ones(2, 3), torch.ones(2, 1), torch.ones(2, 1)).tolist()
        [[16.0], [16.0]]
    """

    def __init__(
        self,
        state_dim: int,
        action_dim: int,
        transformer_config: DTConfig | Mapping[str, Any] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        config = configured(self.default_config(), transformer_config)
        self.transformer = DecisionTransformer(state_dim, action_dim, config, device)
        self.action_layer = _head(self.transformer, device)

    @classmethod
    def default_config(cls) -> DTConfig:
        """Returns the configuration that is used when none is given."""
        return DTConfig(n_embd=512, n_inner=2048)

    def forward(
        self, observation: Tensor, action: Tensor, return_to_go: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """Returns the actions, from the arguments of :meth:`DecisionTransformer.forward`."""
        return self.action_layer(self.transformer(observation, action, return_to_go, mask))


class OnlineDTActor(nn.Module):
    r"""Predicts a Gaussian over the action of each step of a window (Zheng et al., 2022).

    With :math:`h_t` the output of a :class:`DecisionTransformer`, and :math:`\log\sigma` kept
    between −5 and 2:

    .. math::

        \mu_t = W_\mu h_t + b_\mu, \qquad
        \log\sigma_t = -5 + \tfrac{7}{2} \big(1 + \tanh(W_\sigma h_t + b_\sigma)\big)

    Args:
        state_dim: The width of an observation.
        action_dim: The width of an action.
        transformer_config: A ``DecisionTransformer.DTConfig``, or a dictionary of the fields of
            :meth:`default_config` to change.
        device: Where to make the parameters.

    Examples:
        With :math:`h` = 0 only the biases count, and tanh is −1, 0 and 1.

        >>> import torch
        >>> from torchrl_modules_ref.modules import OnlineDTActor
        >>> actor = OnlineDTActor(4, 3, {"n_embd": 2, "n_head": 1}).requires_grad_(False)
        >>> actor.transformer.final_ln.weight[:] = 0
        >>> actor.action_layer_mean.bias[:] = 7
        >>> actor.action_layer_logstd.bias[:] = torch.tensor([-99, 0, 99])
        >>> mean, std = actor(torch.ones(1, 4), torch.ones(1, 3), torch.ones(1, 1))
        >>> mean, std.log()
        (tensor([[7., 7., 7.]]), tensor([[-5.0000, -1.5000,  2.0000]]))
    """

    def __init__(
        self,
        state_dim: int,
        action_dim: int,
        transformer_config: DTConfig | Mapping[str, Any] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        config = configured(self.default_config(), transformer_config)
        self.transformer = DecisionTransformer(state_dim, action_dim, config, device)
        self.action_layer_mean = _head(self.transformer, device)
        self.action_layer_logstd = _head(self.transformer, device)

    @classmethod
    def default_config(cls) -> DTConfig:
        """Returns the configuration that is used when none is given."""
        return DTActor.default_config()

    def forward(
        self, observation: Tensor, action: Tensor, return_to_go: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns μ and σ, from the arguments of :meth:`DecisionTransformer.forward`."""
        hidden = self.transformer(observation, action, return_to_go, mask)
        share = (1 + self.action_layer_logstd(hidden).tanh()) / 2
        log_std = LOG_STD_MIN + (LOG_STD_MAX - LOG_STD_MIN) * share
        return self.action_layer_mean(hidden), log_std.exp()


def _head(transformer: DecisionTransformer, device: torch.device | str | None) -> nn.Linear:
    head = nn.Linear(transformer.config.n_embd, transformer.action_dim, device=device)
    nn.init.orthogonal_(head.weight)
    nn.init.zeros_(head.bias)
    return head
