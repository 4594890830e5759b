"""Episodes in stored data, where time is a batch dimension."""

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_modules_ref._core.checks import require
from torchrl_modules_ref._core.keys import key_path, next_key


def time_dim(tensordict: TensorDictBase, reader: object) -> int:
    """Returns the batch dimension named ``"time"``, or else the last."""
    if not tensordict.ndim:
        raise ValueError(
            f"Outside an environment, {type(reader).__name__} needs steps in order along a batch "
            "dimension. Set batch_size to [*batch, time]."
        )
    names = tensordict.names
    return names.index("time") if "time" in names else tensordict.ndim - 1


def episode_ends(
    tensordict: TensorDictBase, reader: object, key: NestedKey = "done", needed: bool = True
) -> Tensor:
    """Returns, in the batch shape, whether each step is the last of its episode."""
    key = key if key_path(key)[0] == "next" else next_key(key)
    done = tensordict.get(key, None)
    if done is None:
        if needed:
            require(tensordict, key, reader, "It tells the episodes apart.")
        leaf = next(x for x in tensordict.values(True, True) if isinstance(x, Tensor))
        return torch.zeros(tensordict.shape, dtype=torch.bool, device=leaf.device)
    return done.flatten(tensordict.ndim).any(-1) if done.ndim > tensordict.ndim else done


def ages(ends: Tensor, dim: int) -> Tensor:
    """Counts the earlier steps of each step's episode. The data's first step starts one."""
    ends = ends.movedim(dim, -1)
    time = torch.arange(ends.shape[-1], device=ends.device)
    start = torch.where(ends.roll(1, -1), time, 0).cummax(-1).values
    return (time - start).movedim(-1, dim)
