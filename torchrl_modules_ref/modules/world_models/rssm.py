"""The two halves of a step of the recurrent state-space model (Hafner et al., 2019)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchrl_modules_ref._core.checks import check_positive_int
from torchrl_modules_ref.data import TensorSpec
from torchrl_modules_ref.modules.networks.mlp import MLP
from torchrl_modules_ref.modules.policies.action_spaces import action_spec_of


class RSSMPrior(nn.Module):
    r"""Predicts the next belief and the next latent state, without seeing the next observation.

    The belief :math:`h` is deterministic, and the state :math:`s` is drawn with
    :math:`\epsilon \sim \mathcal N(0, I)`, so that gradients pass through it:

    .. math::

        h' &= \operatorname{GRU}\big(\operatorname{ELU}(W [s, a] + b), h\big), \qquad
        \mu, x = \operatorname{MLP}(h') \\
        \sigma &= \max(\operatorname{softplus} x, \sigma_\text{min}), \qquad
        s' = \mu + \sigma \epsilon

    Args:
        action_spec: The spec of the action. Give discrete actions as one-hot vectors.
        hidden_dim: The width of the hidden layers.
        rnn_hidden_dim: The width of the belief.
        state_dim: The width of the state.
        scale_lb: The least standard deviation.
        action_dim: The number of elements of an action. ``None`` takes it from the first call.
        device: Where to make the parameters.

    Examples:
        With every parameter at 0 the GRU halves the belief, and σ is softplus 0 = ln 2.

        >>> import torch
        >>> from torchrl_modules_ref.data import Bounded
        >>> from torchrl_modules_ref.modules import RSSMPrior
        >>> prior = RSSMPrior(Bounded(-1, 1, (1,)), 4, 1, 1, action_dim=1).requires_grad_(False)
        >>> for parameter in prior.parameters():
        ...     _ = parameter.zero_()
        >>> prior.rnn_to_prior_projector[-1].bias[0] = 3  # the mean
        >>> state, belief, action, noise = torch.tensor([[1.0], [8.0], [1.0], [10.0]])
        >>> prior(state, belief, action, noise)
        (tensor([3.]), tensor([0.6931]), tensor([9.9315]), tensor([4.]))
    """

    def __init__(
        self,
        action_spec: TensorSpec,
        hidden_dim: int = 200,
        rnn_hidden_dim: int = 200,
        state_dim: int = 30,
        scale_lb: float = 0.1,
        action_dim: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        spec = action_spec_of(action_spec, "action")
        if spec is None:
            raise TypeError("RSSMPrior needs the action's spec, got None.")
        self.action_shape, self.scale_lb = spec.shape, scale_lb
        self.state_dim = check_positive_int("state_dim", state_dim)
        self.rnn_hidden_dim = check_positive_int("rnn_hidden_dim", rnn_hidden_dim)
        hidden_dim = check_positive_int("hidden_dim", hidden_dim)
        width = None if action_dim is None else state_dim + action_dim
        self.rnn = nn.GRUCell(hidden_dim, self.rnn_hidden_dim, device=device)
        self.action_state_projector = MLP(
            width, hidden_dim, activation_class=nn.ELU, activate_last_layer=True, device=device
        )
        self.rnn_to_prior_projector = MLP(
            self.rnn_hidden_dim, 2 * self.state_dim, 1, hidden_dim, nn.ELU, device=device
        )

    def forward(
        self, state: Tensor, belief: Tensor, action: Tensor, noise: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns μ, σ, the next state and the next belief.

        Args:
            state: ``[*batch, state_dim]``.
            belief: ``[*batch, rnn_hidden_dim]``.
            action: ``[*batch, *action_shape]``.
            noise: ε, shaped like the state. ``None`` draws it.
        """
        self._check(state, belief, action)
        action = action.reshape(*state.shape[:-1], -1).to(state.dtype)
        inputs = self.action_state_projector(state, action)
        rows = self.rnn(inputs.reshape(-1, inputs.shape[-1]), belief.reshape(-1, belief.shape[-1]))
        belief = rows.reshape(belief.shape)
        return *_gaussian(self.rnn_to_prior_projector(belief), self.scale_lb, noise), belief

    def _check(self, state: Tensor, belief: Tensor, action: Tensor) -> None:
        batch = state.shape[:-1]
        # The spec of a batch of environments starts with that batch.
        one_action = self.action_shape[len(batch) - action.ndim :]
        expected = (*batch, self.state_dim), (*batch, self.rnn_hidden_dim), (*batch, *one_action)
        if (state.shape, belief.shape, action.shape) != expected:
            raise ValueError(
                f"RSSMPrior needs a state [*batch, {self.state_dim}], a belief [*batch, "
                f"{self.rnn_hidden_dim}] and actions of shape {list(self.action_shape)}, in that "
                f"order, but got {[list(x.shape) for x in (state, belief, action)]}."
            )


class RSSMPosterior(nn.Module):
    r"""Infers the latent state from the belief and the embedding of the observation.

    With the belief :math:`h`, the embedding :math:`e` and :math:`\epsilon \sim \mathcal N(0, I)`:

    .. math::

        \mu, x = \operatorname{MLP}([h, e]), \qquad
        \sigma = \max(\operatorname{softplus} x, \sigma_\text{min}), \qquad
        s = \mu + \sigma \epsilon

    Args:
        hidden_dim: The width of the hidden layer.
        state_dim: The width of the state.
        scale_lb: The least standard deviation.
        rnn_hidden_dim: The width of the belief.
        obs_embed_dim: The width of the embedding. Unless both widths are given, their sum is taken
            from the first call.
        device: Where to make the parameters.

    Examples:
        With every parameter at 1, the hidden unit is 1 + 2 + 1, and μ and :math:`x` are 5.
        softplus 5 is below the least σ.

        >>> import torch
        >>> from torchrl_modules_ref.modules import RSSMPosterior
        >>> posterior = RSSMPosterior(1, 1, scale_lb=6.0, rnn_hidden_dim=1, obs_embed_dim=1)
        >>> for parameter in posterior.requires_grad_(False).parameters():
        ...     _ = parameter.fill_(1)
        >>> belief, embedding, noise = torch.tensor([[1.0], [2.0], [10.0]])
        >>> posterior(belief, embedding, noise)
        (tensor([5.]), tensor([6.]), tensor([65.]))
    """

    def __init__(
        self,
        hidden_dim: int = 200,
        state_dim: int = 30,
        scale_lb: float = 0.1,
        rnn_hidden_dim: int | None = None,
        obs_embed_dim: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.hidden_dim, self.scale_lb = check_positive_int("hidden_dim", hidden_dim), scale_lb
        width = rnn_hidden_dim + obs_embed_dim if rnn_hidden_dim and obs_embed_dim else None
        outputs = 2 * check_positive_int("state_dim", state_dim)
        self.obs_rnn_to_post_projector = MLP(width, outputs, 1, hidden_dim, nn.ELU, device=device)

    def forward(
        self, belief: Tensor, obs_embedding: Tensor, noise: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns μ, σ and the state, each ``[*batch, state_dim]``.

        Args:
            belief: ``[*batch, rnn_hidden_dim]``.
            obs_embedding: ``[*batch, obs_embed_dim]``.
            noise: ε, shaped like the state. ``None`` draws it.
        """
        outputs = self.obs_rnn_to_post_projector(belief, obs_embedding)
        return _gaussian(outputs, self.scale_lb, noise)


def _gaussian(outputs: Tensor, least: float, noise: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    mean, spread = outputs.chunk(2, -1)
    std = F.softplus(spread).clamp_min(least)
    return mean, std, mean + std * (torch.randn_like(std) if noise is None else noise)
