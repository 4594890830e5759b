"""The private parts of torch's ``Distribution`` that a subclass with no nested distribution needs."""

import torch
from torch import Tensor
from torch.distributions import Distribution


class UncheckedDistribution(Distribution):
    """A distribution whose inherited methods skip torch's checks, which wait for the device."""

    _validate_args = False


def set_shapes(distribution: Distribution, batch: torch.Size, event: torch.Size) -> None:
    distribution._batch_shape, distribution._event_shape = batch, event


def check_sample(distribution: Distribution, value: Tensor) -> None:
    """Raises torch's error for a value of the wrong shape, or outside the support."""
    distribution._validate_sample(value)
