"""A module's children, without the failed lookup that precedes ``nn.Module.__getattr__``."""

from typing import Any

from torch import nn


def child(module: nn.Module, name: str) -> Any:
    """Returns the submodule of that name, or ``None``."""
    return module._modules.get(name)
