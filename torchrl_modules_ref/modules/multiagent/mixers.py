"""Mixers, which make a team's value from its agents' values."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import check_positive_int


def _check_values(mixer: "VDNMixer | QMixer", values: Tensor) -> None:
    if values.shape[-2:] != (mixer.n_agents, 1):
        raise ValueError(
            f"{type(mixer).__name__} has n_agents={mixer.n_agents}, so it takes [*batch, "
            f"{mixer.n_agents}, 1], but the values have shape {list(values.shape)}. Pass the value "
            "of each agent's chosen action."
        )


class VDNMixer(nn.Module):
    r"""Adds up the agents' values (Sunehag et al., 2018).

    .. math::

        Q_\text{tot} = \sum_i Q_i

    Args:
        n_agents: The number of agents.
        device: Kept as an attribute. There are no parameters to place.

    Examples:
        >>> import torch
        >>> from torchrl_modules_ref.modules import VDNMixer
        >>> VDNMixer(3, "cpu")(torch.tensor([[1.0], [2.0], [4.0]]))
        tensor([7.])
    """

    needs_state = False

    def __init__(self, n_agents: int, device: torch.device | str | None) -> None:
        super().__init__()
        self.n_agents, self.device = check_positive_int("n_agents", n_agents), device

    def forward(self, chosen_action_value: Tensor) -> Tensor:
        """Mixes values of shape ``[*batch, n_agents, 1]`` into ``[*batch, 1]``."""
        _check_values(self, chosen_action_value)
        return self.mix(chosen_action_value, None)

    def mix(self, chosen_action_value: Tensor, state: Tensor | None) -> Tensor:
        """Computes the sum, without checks. It does not depend on the state."""
        return chosen_action_value.sum(-2)


class QMixer(nn.Module):
    r"""Mixes the agents' values with weights that come from the state (Rashid et al., 2018).

    .. math::

        Q_\text{tot} = \operatorname{ELU}\big(Q^\top |W_1(s)| + b_1(s)\big)\, |w_2(s)| + V(s)

    No weight is negative, so the team's value never falls when an agent's value rises. Each agent's
    best action is then part of the team's best action.

    Args:
        state_shape: The shape of one global state.
        mixing_embed_dim: The width of the hidden layer.
        n_agents: The number of agents.
        device: Where to make the parameters.

    Examples:
        With every parameter at −1 and a state of 2, :math:`W_1`, :math:`b_1` and :math:`w_2` are
        −3 and :math:`V` is −1. So the value is (1 × 3 + 4 × 3 − 3) × 3 − 1.

        >>> import torch
        >>> from torchrl_modules_ref.modules import QMixer
        >>> mixer = QMixer((1,), 1, 2, "cpu").requires_grad_(False)
        >>> for parameter in mixer.parameters():
        ...     _ = parameter.fill_(-1)
        >>> mixer(torch.tensor([[1.0], [4.0]]), torch.tensor([2.0]))
        tensor([35.])
    """

    needs_state = True

    def __init__(
        self,
        state_shape: Sequence[int],
        mixing_embed_dim: int,
        n_agents: int,
        device: torch.device | str | None,
    ) -> None:
        super().__init__()
        self.n_agents, self.device = check_positive_int("n_agents", n_agents), device
        self.state_shape = tuple(state_shape)
        self.state_dim = width = math.prod(self.state_shape)
        self.embed_dim = hidden = check_positive_int("mixing_embed_dim", mixing_embed_dim)
        self.hyper_w_1 = nn.Linear(width, self.n_agents * hidden, device=device)
        self.hyper_w_final = nn.Linear(width, hidden, device=device)
        self.hyper_b_1 = nn.Linear(width, hidden, device=device)
        self.V = nn.Sequential(
            nn.Linear(width, hidden, device=device), nn.ReLU(), nn.Linear(hidden, 1, device=device)
        )

    def forward(self, chosen_action_value: Tensor, state: Tensor) -> Tensor:
        """Mixes ``[*batch, n_agents, 1]`` and ``[*batch, *state_shape]`` into ``[*batch, 1]``."""
        _check_values(self, chosen_action_value)
        expected = chosen_action_value.shape[:-2] + self.state_shape
        if state.shape != expected:
            raise ValueError(
                f"QMixer has state_shape={self.state_shape}, so these values need a state of shape "
                f"{list(expected)}, got {list(state.shape)}. Pass one state for the whole team, "
                "and build the mixer with its shape."
            )
        return self.mix(chosen_action_value, state)

    def mix(self, chosen_action_value: Tensor, state: Tensor) -> Tensor:
        """Computes the equation, without checks."""
        if len(self.state_shape) != 1:
            state = state.reshape(*chosen_action_value.shape[:-2], self.state_dim)
        weights = self.hyper_w_1(state).abs().unflatten(-1, (self.n_agents, self.embed_dim))
        hidden = nn.functional.elu((chosen_action_value * weights).sum(-2) + self.hyper_b_1(state))
        return (hidden * self.hyper_w_final(state).abs()).sum(-1, keepdim=True) + self.V(state)
