"""Dreamer's policy network."""

from collections.abc import Callable

import torch
from tensordict.nn import NormalParamExtractor
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import check_positive_int
from torchrl_modules_ref.modules.networks.mlp import MLP


class DreamerActor(nn.Module):
    r"""Maps a latent state and a belief to a Gaussian over actions (Hafner et al., 2020).

    A perceptron gives :math:`\mu` and :math:`x`. The constant :math:`c` is such that
    :math:`\sigma` is ``std_bias`` at :math:`x = 0`:

    .. math:: \sigma = \operatorname{softplus}(x + c) + \sigma_\text{min}

    Args:
        out_features: The width of an action. The input width is taken from the first call.
        depth: The number of hidden layers.
        num_cells: Their width.
        activation_class: Makes an activation.
        std_bias: About the standard deviation at the start of training.
        std_min_val: The least standard deviation.
        device: Where to make the parameters.

    Examples:
        Both means are 1 × 3 + 2 × 4, and :math:`x` is 0 and −300.

        >>> import torch
        >>> from torchrl_modules_ref.modules import DreamerActor
        >>> actor = DreamerActor(2, depth=0, std_bias=2.0, std_min_val=0.5)
        >>> weight = torch.tensor([[1.0, 2.0], [1.0, 2.0], [0.0, 0.0], [-100.0, 0.0]])
        >>> _ = actor.backbone[0].load_state_dict({"weight": weight, "bias": torch.zeros(4)})
        >>> with torch.no_grad():
        ...     actor(torch.tensor([3.0]), torch.tensor([4.0]))
        (tensor([11., 11.]), tensor([2.0000, 0.5000]))
    """

    def __init__(
        self,
        out_features: int,
        depth: int = 4,
        num_cells: int = 200,
        activation_class: Callable[..., nn.Module] = nn.ELU,
        std_bias: float = 5.0,
        std_min_val: float = 1e-4,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= std_min_val < std_bias:
            raise ValueError(
                f"std_min_val={std_min_val} must be at least 0, and below std_bias={std_bias}."
            )
        width = 2 * check_positive_int("out_features", out_features)
        self.backbone = MLP(None, width, depth, num_cells, activation_class, device=device)
        mapping = f"biased_softplus_{std_bias}_{std_min_val}"
        self.extractor = NormalParamExtractor(mapping, scale_lb=std_min_val)

    def forward(self, state: Tensor, belief: Tensor) -> tuple[Tensor, Tensor]:
        """Returns μ and σ, each ``[*batch, out_features]``."""
        return self.extractor(self.backbone(state, belief))
