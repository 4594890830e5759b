"""Linear layers with learnt noise in their weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

from torchrl_modules_ref._core.checks import check_positive_int
from torchrl_modules_ref._core.modes import ExplorationType, exploration_type, thread_modes


class _LazyNoise(UninitializedBuffer):
    """An uninitialised buffer that ``deepcopy`` accepts."""

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        like: dict[str, Any] = {"device": self.device, "dtype": self.dtype}
        return _LazyNoise(**like)


class NoisyLinear(nn.Linear):
    r"""A linear layer that explores through noise in its weights (Fortunato et al., 2018).

    .. math::

        y = (\mu^w + \sigma^w \odot \varepsilon^w)\, x + \mu^b + \sigma^b \odot \varepsilon^b,
        \qquad \varepsilon^w_{ij} = f(u_i) f(v_j), \quad \varepsilon^b_i = f(u_i)

    Here :math:`u` and :math:`v` are standard normal, and :math:`f(z) = \operatorname{sgn}(z)
    \sqrt{|z|}`. The noise stays the same until :meth:`reset_noise`.

    Args:
        in_features: The input width.
        out_features: The output width.
        bias: Whether there is a bias.
        device: Where to make the parameters.
        dtype: Their dtype.
        std_init: :math:`\sigma^w` starts at this over the square root of the input width, and
            :math:`\sigma^b` at this over the square root of the output width.
        use_exploration_type: If true, the noise is on when the exploration type is ``RANDOM``, and
            inside a loss in training mode, so that σ learns. If false, it is on in training mode.

    Examples:
        With μ = 1, σ = 2 and ε = 3, the weight and the bias are 1 without noise and 7 with it.

        >>> import torch
        >>> from torchrl_modules_ref.envs import set_exploration_type
        >>> from torchrl_modules_ref.modules import NoisyLinear
        >>> layer = NoisyLinear(1, 1).requires_grad_(False)
        >>> for name, tensor in layer.state_dict().items():
        ...     _ = tensor.fill_({"mu": 1, "sigma": 2, "epsilon": 3}[name.split("_")[1]])
        >>> layer(torch.tensor([10.0]))
        tensor([11.])
        >>> with set_exploration_type("random"):
        ...     layer(torch.tensor([10.0]))
        tensor([77.])
    """

    weight_mu: Tensor
    weight_sigma: Tensor
    weight_epsilon: Tensor
    bias_mu: Tensor
    bias_sigma: Tensor
    bias_epsilon: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        std_init: float = 0.5,
        use_exploration_type: bool | None = True,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear would make a weight, which is computed here
        lazy = isinstance(self, LazyModuleMixin)
        self.in_features = 0 if lazy else check_positive_int("in_features", in_features)
        self.out_features = check_positive_int("out_features", out_features)
        self.std_init = std_init
        self.use_exploration_type = use_exploration_type is not False
        like: dict[str, Any] = {"device": device, "dtype": dtype}
        for part, shape in self._shapes().items():
            if part == "bias" and not bias:
                self.bias_mu = self.bias_sigma = self.bias_epsilon = None  # type: ignore[assignment]
                continue
            for name in (f"{part}_mu", f"{part}_sigma"):
                empty = torch.empty(shape, **like)
                setattr(self, name, UninitializedParameter(**like) if lazy else nn.Parameter(empty))
            noise = _LazyNoise(**like) if lazy else torch.empty(shape, **like)
            self.register_buffer(f"{part}_epsilon", noise)
        self.reset_parameters()

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (self.out_features, self.in_features), "bias": (self.out_features,)}

    def reset_parameters(self) -> None:
        """Draws new means and new noise, and puts σ back to its initial value."""
        if is_lazy(self.weight_mu):
            return
        bound = self.weight_mu.shape[-1] ** -0.5
        nn.init.uniform_(self.weight_mu, -bound, bound)
        nn.init.constant_(self.weight_sigma, self.std_init * bound)
        if self.bias_mu is not None:
            nn.init.uniform_(self.bias_mu, -bound, bound)
            nn.init.constant_(self.bias_sigma, self.std_init * self.out_features**-0.5)
        self.reset_noise()

    def reset_noise(self) -> None:
        """Draws new noise."""
        if is_lazy(self.weight_epsilon):
            return
        *agents, rows, columns = self.weight_epsilon.shape  # multi-agent networks stack weights
        normal = self.weight_epsilon.new_empty(*agents, rows + columns).normal_()
        u, v = (normal.sign() * normal.abs().sqrt()).split([rows, columns], -1)
        torch.mul(u.unsqueeze(-1), v.unsqueeze(-2), out=self.weight_epsilon)
        if self.bias_epsilon is not None:
            self.bias_epsilon.copy_(u)

    def _is_noisy(self) -> bool:
        if not self.use_exploration_type:
            return self.training
        learning = self.training and thread_modes.in_loss
        return learning or exploration_type() is ExplorationType.RANDOM

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The weight in force: with noise or without."""
        if not self._is_noisy():
            return self.weight_mu
        return torch.addcmul(self.weight_mu, self.weight_sigma, self.weight_epsilon)

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        """The bias in force: with noise or without."""
        if self.bias_mu is None or not self._is_noisy():
            return self.bias_mu
        return torch.addcmul(self.bias_mu, self.bias_sigma, self.bias_epsilon)

    def forward(self, input: Tensor) -> Tensor:
        """Applies the weight and the bias in force."""
        if input.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"NoisyLinear has in_features={self.in_features}, but its input has shape "
                f"{list(input.shape)}. Build it with that width, or use NoisyLazyLinear."
            )
        return nn.functional.linear(input, self.weight, self.bias)


class NoisyLazyLinear(LazyModuleMixin, NoisyLinear):
    """A layer that becomes a :class:`NoisyLinear` when its first call gives it its input width.

    Args:
        out_features: The output width.
        bias: Whether there is a bias.
        device: Where to make the parameters.
        dtype: Their dtype.
        std_init: Sets the initial σ, as in :class:`NoisyLinear`.
        use_exploration_type: Sets when the noise is on, as in :class:`NoisyLinear`.

    Examples:
        Four inputs give σ = 0.5 / √4.

        >>> import torch
        >>> from torchrl_modules_ref.modules import NoisyLazyLinear
        >>> layer = NoisyLazyLinear(1)
        >>> _ = layer(torch.ones(4))
        >>> type(layer).__name__, layer.weight_sigma.tolist()
        ('NoisyLinear', [[0.25, 0.25, 0.25, 0.25]])
    """

    cls_to_become = NoisyLinear

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        std_init: float = 0.5,
        use_exploration_type: bool | None = True,
    ) -> None:
        super().__init__(0, out_features, bias, device, dtype, std_init, use_exploration_type)

    def initialize_parameters(self, input: Tensor) -> None:
        """Makes the parameters, unless a state dict has brought them."""
        if not is_lazy(self.weight_mu):
            self.in_features = self.weight_mu.shape[-1]
            return
        self.in_features = input.shape[-1]
        for name, tensor in (*self.named_parameters(), *self.named_buffers()):
            tensor.materialize(self._shapes()[name.split("_")[0]])  # type: ignore[attr-defined]
        self.reset_parameters()


def reset_noise(layer: nn.Module) -> None:
    """Draws new noise for a layer that has some. For a network, use ``network.apply(reset_noise)``.

    Args:
        layer: Any module. It is left alone unless it has a ``reset_noise`` method.

    Examples:
        >>> from torchrl_modules_ref.modules import MLP, NoisyLinear, reset_noise
        >>> network = MLP(3, 2, layer_class=NoisyLinear)
        >>> before = network[0].weight_epsilon.clone()
        >>> _ = network.apply(reset_noise)
        >>> network[0].weight_epsilon.equal(before)
        False
    """
    if (reset := getattr(layer, "reset_noise", None)) is not None:
        reset()
