"""Lets a tensordict module take its entries as tensors."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from tensordict import TensorDict
from tensordict.nn import dispatch


def dispatched(forward: Callable[..., Any]) -> Any:
    """tensordict's ``dispatch``, with a signature that ``torch.export`` can bind those tensors to."""
    general = dispatch(auto_batch_size=False)(forward)

    @functools.wraps(forward)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        plain = args and type(args[0]) is TensorDict
        return (forward if plain else general)(self, *args, **kwargs)

    vars(wrapper)["__signature__"] = inspect.signature(wrapper, follow_wrapped=False)
    return wrapper
