"""The layer that reads images of bytes."""

import torch
from torch import Tensor, nn


class ScalePixels(nn.Module):
    """Turns bytes into floats from 0 to 1, as a network's first layer.

    .. math:: y = x / 255

    .. reference::
        :call: ScalePixels()(x)

        x = torch.randint(256, (5,), dtype=torch.uint8)
        expected = [byte / 255 for byte in x.tolist()]

    Batches and buffers can then keep their images as bytes, in a quarter of the memory. The result
    has the network's dtype.

    Examples:
        >>> import torch
        >>> from torchrl_modules_ref.modules import ScalePixels
        >>> ScalePixels()(torch.tensor([0, 51, 255], dtype=torch.uint8))
        tensor([0.0000, 0.2000, 1.0000])
    """

    brightest: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("brightest", torch.tensor(255.0), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Scales ``uint8`` images of any shape."""
        if pixels.dtype != torch.uint8:
            raise TypeError(
                f"ScalePixels reads bytes, got {pixels.dtype}. Images that have been through "
                "ToTensorImage are scaled already."
            )
        return pixels / self.brightest
