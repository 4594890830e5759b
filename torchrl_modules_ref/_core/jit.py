"""Compiles numba kernels. Import it only from kernel modules, which load on first use."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any]) -> Any:
    """Compiles ``function`` on its first call, and keeps the result on disk where it can."""
    try:
        return numba.njit(function, nogil=True, cache=True)
    except RuntimeError:  # no writable cache folder
        return numba.njit(function, nogil=True)
