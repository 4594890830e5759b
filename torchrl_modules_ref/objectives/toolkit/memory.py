"""The memory with which a recurrent network meets a step's next state."""

import torch
from tensordict import TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor

from torchrl_modules_ref._core.checks import require
from torchrl_modules_ref._core.compat.entries import look_up
from torchrl_modules_ref._core.compat.tracing import is_readable
from torchrl_modules_ref._core.keys import Key
from torchrl_modules_ref._core.timeline import Timeline, looks_ahead, positions, time_dim


def memory_after(
    steps: TensorDictBase, replayed: TensorDictBase, keys: list[tuple[Key, Key]], reader: str
) -> dict[Key, Tensor]:
    """Returns each recurrent state as it is after the step, or after the n steps of ``MultiStep``.

    Args:
        steps: The stored steps.
        replayed: The same, after the network has gone over them.
        keys: Where it reads each state, and where it writes the next.
        reader: The loss's name.
    """
    fix = "Keep it among the network's out_keys."
    memory = {key: require(replayed, later, reader, fix) for key, later in keys}
    if (reach := looks_ahead(steps)) is None or not steps.ndim:
        return memory
    dim, reach = time_dim(steps, reader), reach.reshape(steps.shape)
    ends = Timeline(steps, dim, reach.device, memories=list(memory)).ends
    sequence, last = ends.cumsum(dim) - ends.long(), positions(reach, dim) + reach - 1
    row = last.clamp(max=steps.shape[dim] - 1)
    is_here = (row == last) & (sequence.gather(dim, row) == sequence)
    for key, later in keys:
        states = memory[key].gather(dim, expand_as_right(row, memory[key]))
        # Where the steps between are not in the batch, the acting policy's memory has seen them.
        if (stored := look_up(steps, later)) is not None:
            states = torch.where(expand_as_right(is_here, states), states, stored)
        elif not (is_readable(is_here) and is_here.all()):
            raise ValueError(
                f"After MultiStep, {reader} needs the memory of steps that may not be in the batch. "
                f"Store {later!r} with each step, as a collector does."
            )
        memory[key] = states
    return memory
