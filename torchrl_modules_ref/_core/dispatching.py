"""Lets a tensordict module take its entries as tensors."""

import inspect
from collections.abc import Callable
from typing import Any

from tensordict.nn import dispatch


def dispatched(forward: Callable[..., Any]) -> Any:
    """tensordict's ``dispatch``, with a signature that ``torch.export`` can bind those tensors to."""
    wrapper = dispatch(auto_batch_size=False)(forward)
    wrapper.__signature__ = inspect.signature(lambda self, *args, **kwargs: None)
    return wrapper
