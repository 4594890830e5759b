"""Checks the arguments of the value functions, and brings them to one shape and dtype."""

from typing import Any

import torch
from torch import Tensor

from torchrl_modules_ref._core.checks import check_same_shape, check_unit_interval
from torchrl_modules_ref._core.compat.tracing import is_readable


def as_values(reward: Tensor, **others: Tensor) -> list[Tensor]:
    """Returns the reward and the others in their common floating dtype."""
    if not isinstance(reward, Tensor):
        raise TypeError(f"reward must be a tensor, got {type(reward).__name__}.")
    dtype, shape, mixed = reward.dtype, reward.shape, False
    for name, tensor in others.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}.")
        if tensor.shape != shape:
            check_same_shape(name, tensor, "reward", reward)
        if tensor.dtype != dtype:
            dtype, mixed = torch.promote_types(dtype, tensor.dtype), True
    if not dtype.is_floating_point:
        if dtype.is_complex:
            raise TypeError(f"Rewards and values must be real, got {dtype}.")
        dtype, mixed = torch.get_default_dtype(), True
    tensors = [reward, *others.values()]
    return [tensor.to(dtype) for tensor in tensors] if mixed else tensors


def as_flag(name: object, flag: Tensor, reward: Tensor) -> Tensor:
    """Returns a flag in the reward's shape. One flag may serve several rewards of a step."""
    if not isinstance(flag, Tensor) or flag.dtype != torch.bool:
        got = flag.dtype if isinstance(flag, Tensor) else type(flag).__name__
        raise TypeError(f"{name!r} must be a boolean tensor, got {got}. Convert it with .bool().")
    if flag.shape == reward.shape:
        return flag
    if flag.shape != (*reward.shape[:-1], 1):
        check_same_shape(name, flag, "reward", reward)
    return flag.expand(reward.shape)


def as_flags(done: Tensor, terminated: Tensor | None, reward: Tensor) -> tuple[Tensor, Tensor]:
    done = as_flag("done", done, reward)
    return done, done if terminated is None else as_flag("terminated", terminated, reward)


def as_coefficient(name: str, value: Any, reward: Tensor) -> float | Tensor:
    """Returns γ or λ as a float where that loses nothing, else as a tensor that broadcasts."""
    if isinstance(value, Tensor):
        if value.ndim:
            sizes = zip(reversed(value.shape), reversed(reward.shape), strict=False)
            if value.ndim > reward.ndim or any(n != 1 and n != full for n, full in sizes):
                raise ValueError(
                    f"{name} has shape {list(value.shape)}, which does not broadcast to the "
                    f"reward's {list(reward.shape)}. Pass one number, or one for each reward."
                )
        elif value.is_cpu and not value.requires_grad and is_readable(value):
            value = value.item()
    if type(value) is not float or not 0 <= value <= 1:
        check_unit_interval(name, value)
    return value if isinstance(value, Tensor | float) else float(value)


def as_time_dim(time_dim: int, reward: Tensor) -> int:
    ndim = reward.ndim
    if not -ndim <= time_dim < ndim:
        raise ValueError(
            f"time_dim={time_dim} is out of range for a reward of shape {list(reward.shape)}. "
            "The default layout is [*batch, time, 1]: unsqueeze the inputs, or set time_dim."
        )
    return time_dim % ndim
