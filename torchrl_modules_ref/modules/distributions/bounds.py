"""The bounds of a continuous action, and the tanh that maps the real line between them."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from torchrl_modules_ref.modules.distributions.base import may_check


class Bounds:
    """A checked interval. Numbers stay numbers, so that they cost no tensor operations."""

    def __init__(self, low: Any, high: Any, like: Tensor) -> None:
        self.are_numbers = isinstance(low, (int, float)) and isinstance(high, (int, float))
        if not self.are_numbers:
            low = torch.as_tensor(low, dtype=like.dtype, device=like.device)
            high = torch.as_tensor(high, dtype=like.dtype, device=like.device)
        self.low, self.high, self.width = low, high, high - low
        self.is_unit = self.are_numbers and low == -1 and high == 1
        # How far a safe sample stays from a bound: a few steps of the floats there.
        resolution = torch.finfo(like.dtype).resolution
        if self.are_numbers:
            self.margin = min(resolution * max(-low, high), self.width / 8)
            is_valid = 0 < self.width < math.inf
        else:
            self.margin = torch.minimum(resolution * torch.maximum(-low, high), self.width / 8)
            is_valid = True
            if may_check(self.width) and self.width.numel():
                least, most = self.width.aminmax()
                is_valid = least.item() > 0 and most.item() < math.inf
        if not is_valid:
            raise ValueError(
                f"The bounds must be finite, with low below high, got low={low} and high={high}. "
                "Swap them if they are the wrong way round, or use IndependentNormal for no bounds."
            )

    def broadcast(self, tensor: Tensor) -> Tensor:
        if self.are_numbers:
            return tensor
        try:
            return torch.broadcast_tensors(tensor, self.width)[0]
        except RuntimeError:
            raise ValueError(
                f"The bounds have shape {list(self.width.shape)}, which does not fit parameters of "
                f"shape {list(tensor.shape)}. Give the network one output for each bound."
            ) from None

    def stretch(self, unit: Tensor, safe: bool) -> Tensor:
        """Maps [-1, 1] onto the interval."""
        if not self.is_unit:
            half = self.width / 2
            unit = unit * half + (self.low + half)
        if safe:
            return unit.clamp(self.low + self.margin, self.high - self.margin)
        return unit if self.is_unit else unit.clamp(self.low, self.high)

    def constraint(self, event_dims: int) -> constraints.Constraint:
        return constraints.independent(constraints.interval(self.low, self.high), event_dims)
