"""Layers that drop or merge trailing dimensions."""

from collections.abc import Sequence

from torch import Tensor, nn


class SqueezeLayer(nn.Module):
    """Drops trailing dimensions of size 1, and refuses any other size.

    Args:
        dims: The dimensions of the input to drop. They are negative, to suit any batch shape.

    Examples:
        >>> import torch
        >>> from torchrl_modules_ref.modules import SqueezeLayer
        >>> SqueezeLayer()(torch.tensor([[1.0], [2.0]]))
        tensor([1., 2.])
    """

    def __init__(self, dims: Sequence[int] = (-1,)) -> None:
        super().__init__()
        self.dims = tuple(dims)
        if any(dim >= 0 for dim in self.dims):
            raise ValueError(f"dims must be negative, counted from the end, got {self.dims}.")

    def forward(self, input: Tensor) -> Tensor:
        """Drops the dimensions."""
        if any(-dim > input.ndim or input.shape[dim] != 1 for dim in self.dims):
            raise ValueError(
                f"{type(self).__name__} drops the dimensions {self.dims}, which must have size 1, "
                f"but its input has shape {list(input.shape)}. Pool them first, or do not squeeze."
            )
        return input.squeeze(self.dims)


class Squeeze2dLayer(SqueezeLayer):
    """Drops the height and the width of images that have one pixel.

    Examples:
        >>> import torch
        >>> from torchrl_modules_ref.modules import Squeeze2dLayer
        >>> Squeeze2dLayer()(torch.tensor([[[1.0]], [[2.0]]]))
        tensor([1., 2.])
    """

    def __init__(self) -> None:
        super().__init__((-2, -1))


class SquashDims(nn.Flatten):
    """Merges the last ``ndims_in`` dimensions into one."""

    def __init__(self, ndims_in: int = 3) -> None:
        super().__init__(-ndims_in)
