"""Lets the parts of a loss share a result, while each can still be called alone."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase

from torchrl_modules_ref._core.compat.entries import look_up
from torchrl_modules_ref._core.modes import thread_modes


def once(loss: Any, name: str, data: TensorDictBase, compute: Callable[[], Any]) -> Any:
    """Returns ``compute()``, or what it gave for the same inputs earlier in this call of a loss."""
    action = loss.tensor_keys.action
    keys = [*loss._inputs(), *(action if isinstance(action, list) else [action])]
    inputs, learns = [look_up(data, key) for key in keys], torch.is_grad_enabled()
    for owner, seen, learnt, label, result in thread_modes.trunk_outputs:
        if (
            owner is loss
            and label == name
            and (learnt or not learns)
            and all(a is b for a, b in zip(inputs, seen, strict=True))
        ):
            return result
    result = compute()
    thread_modes.trunk_outputs.append((loss, inputs, learns, name, result))
    return result
