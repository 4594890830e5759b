"""The precision in which distributions compute, and that of their actions."""

import torch
from torch import Tensor


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


def widened(tensor: Tensor) -> Tensor:
    """Returns at least float32. In half precision, a log-probability of 20 is off by a tenth."""
    return tensor.float() if is_half(tensor) else tensor


def action_dtype(parameter: Tensor) -> torch.dtype:
    """Returns the dtype of actions: the parameter's, unless autocast has lowered that.

    Under autocast any network takes float32. Without it, a half-precision parameter comes from a
    half-precision model, whose critic takes nothing else.
    """
    if is_half(parameter) and not parameter.is_meta:
        return (
            torch.float32 if torch.is_autocast_enabled(parameter.device.type) else parameter.dtype
        )
    return parameter.dtype


def in_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Does what ``to`` does, with less overhead where there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
