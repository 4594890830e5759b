"""torch's own reading of the arguments of ``to``."""

from typing import Any

import torch


def device_among(*args: Any, **kwargs: Any) -> torch.device | None:
    """Returns the device to which ``module.to(*args, **kwargs)`` moves, if it names one."""
    return torch._C._nn._parse_to(*args, **kwargs)[0]
