"""Optional dependencies."""

import importlib
from typing import Any


def import_extra(module: str, extra: str, user: str) -> Any:
    """Imports a module, or says which extra of this package brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"{user} needs {module}, which the extra {extra!r} of torchrl_modules_ref installs. In "
            f'a clone, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None
