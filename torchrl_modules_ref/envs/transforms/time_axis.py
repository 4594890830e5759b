"""Episodes in stored data, where time is a batch dimension."""

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_modules_ref._core.checks import require
from torchrl_modules_ref._core.keys import key_path, next_key
from torchrl_modules_ref._core.timeline import Timeline, time_dim


def done_flags(tensordict: TensorDictBase, reader: object, key: NestedKey) -> Tensor:
    """Returns, in the batch shape, whether a flag under ``"next"`` is set."""
    done = require(tensordict, _under_next(key), reader, "It tells the episodes apart.")
    return done.flatten(tensordict.ndim).any(-1) if done.ndim > tensordict.ndim else done


def episode_ends(
    tensordict: TensorDictBase, reader: object, key: NestedKey = "done", needed: bool = True
) -> Tensor:
    """Returns, in the batch shape, whether each step is the last of its episode that is here."""
    dim, key = time_dim(tensordict, reader), _under_next(key)
    if needed or tensordict.get(key, None) is not None:
        done = done_flags(tensordict, reader, key)
    else:
        leaf = next(x for x in tensordict.values(True, True) if isinstance(x, Tensor))
        done = torch.zeros((), dtype=torch.bool, device=leaf.device)
    return done | Timeline(tensordict, dim, done.device, key).checked(reader).ends


def _under_next(key: NestedKey) -> NestedKey:
    return key if key_path(key)[0] == "next" else next_key(key)


def ages(ends: Tensor, dim: int) -> Tensor:
    """Counts the earlier steps of each step's episode. The data's first step starts one."""
    ends = ends.movedim(dim, -1)
    time = torch.arange(ends.shape[-1], device=ends.device)
    start = torch.where(ends.roll(1, -1), time, 0).cummax(-1).values
    return (time - start).movedim(-1, dim)
