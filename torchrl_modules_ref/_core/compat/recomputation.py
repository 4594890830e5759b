"""Lets activation checkpointing run a function again in the modes of its first run.

torch restores the random state and autocast for the second run, and has no way to register more.
So both of its entry points are wrapped.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils import _contextlib, checkpoint

Function = Callable[..., Any]


def pass_checkpointed_functions_through(bind: Callable[[Function], Function]) -> None:
    """Has every checkpoint run ``bind(function)``, which is made where the checkpoint is called."""
    reentrant = checkpoint.CheckpointFunction.forward
    plain = checkpoint._checkpoint_without_reentrant_generator

    @functools.wraps(reentrant)
    def forward(context: Any, function: Function, /, *args: Any) -> Any:
        return reentrant(context, bind(function), *args)

    @functools.wraps(plain)
    def generator(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        return plain(bind(function), *args, **kwargs)

    checkpoint.CheckpointFunction.forward = staticmethod(forward)  # type: ignore[method-assign]
    checkpoint._checkpoint_without_reentrant_generator = generator  # type: ignore[assignment]


def around_each_resumption(block: Callable[[], Any], generator: Function) -> Function:
    """Decorates a generator, so that its body runs in a block and its consumer does not."""
    return _contextlib.context_decorator(block, generator)
