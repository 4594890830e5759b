"""The recurrence as a compiled loop over flat CPU arrays."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload
from numpy.typing import NDArray

from torchrl_modules_ref._core.jit import kernel

Array = NDArray[Any]
# Each step waits for the one after it. Four independent rows keep the processor busy meanwhile.
LANES = 4


def at(coefficient: Any, index: Any) -> Any:
    """Indexes a coefficient, which is either one number or an array with a number per step."""
    return coefficient[index] if isinstance(coefficient, np.ndarray) else coefficient


@overload(at)
def _compiled_at(coefficient: Any, index: Any) -> Any:
    def of_array(coefficient: Any, index: Any) -> Any:
        return coefficient[index]

    def of_number(coefficient: Any, index: Any) -> Any:
        return coefficient

    return of_array if isinstance(coefficient, types.Array) else of_number


@kernel
def fill_terms(
    x: Array,
    c: Array,
    reward: Array,
    value: Array | None,
    next_value: Array | None,
    done: Array,
    terminated: Array,
    gamma: Any,
    lmbda: Any,
    start: int,
    last: bool,
) -> None:
    """Writes the terms of the steps from ``start`` on. ``c`` is 0 where the trace stops."""
    zero, one = x.dtype.type(0), x.dtype.type(1)
    for k in range(x.size):
        i = np.uint64(start + k)  # a signed index may wrap around, which prevents vectorisation
        discount, decay = x.dtype.type(at(gamma, i)), x.dtype.type(at(lmbda, i))
        stop = done[i] | last
        term = reward[i]
        if next_value is not None:
            bootstrap = discount * next_value[i]
            if value is None:
                bootstrap *= one if stop else one - decay
            term += zero if terminated[i] else bootstrap
        if value is not None:
            term -= value[i]
        x[k] = term
        c[k] = zero if stop else discount * decay


@kernel
def step(x: float, c: float, later: float) -> float:
    return x + (c * later if c != 0 else c)


@kernel
def sweep(x: Array, c: Array, steps: int, width: int) -> None:
    """Turns ``x`` into ``y`` in place. Both are flat ``[rows, steps, width]``."""
    if width == 1 and x.size == LANES * steps:
        y0 = y1 = y2 = y3 = x.dtype.type(0)
        stride = np.uint64(steps)
        for t in range(steps - 1, -1, -1):
            i0 = np.uint64(t)
            i1 = i0 + stride
            i2 = i1 + stride
            i3 = i2 + stride
            x[i0] = y0 = step(x[i0], c[i0], y0)
            x[i1] = y1 = step(x[i1], c[i1], y1)
            x[i2] = y2 = step(x[i2], c[i2], y2)
            x[i3] = y3 = step(x[i3], c[i3], y3)
    elif width == 1:
        y = x.dtype.type(0)
        for t in range(x.size - 1, -1, -1):
            i = np.uint64(t)
            x[i] = y = step(x[i], c[i], y)
    else:
        for start in range(x.size - 2 * width, -1, -width):
            for k in range(width):
                i = np.uint64(start + k)
                x[i] = step(x[i], c[i], x[i + np.uint64(width)])


@kernel
def loop(
    out: Array,
    out_plus_value: Array | None,
    reward: Array,
    value: Array | None,
    next_value: Array | None,
    done: Array,
    terminated: Array,
    gamma: Any,
    lmbda: Any,
    steps: int,
    width: int,
) -> None:
    """Solves the recurrence a few rows at a time, so that the terms stay in the cache."""
    row = steps * width
    scratch = np.empty(min(LANES * row, out.size), out.dtype)
    for start in range(0, out.size, scratch.size):
        x = out[start : start + scratch.size]
        c = scratch[: x.size]
        inputs = (done, terminated, gamma, lmbda)
        fill_terms(x, c, reward, value, next_value, *inputs, start, np.bool_(False))
        for end in range(row, x.size + 1, row):
            tail = slice(end - width, end)
            first = start + end - width
            fill_terms(x[tail], c[tail], reward, value, next_value, *inputs, first, np.bool_(True))
        sweep(x, c, steps, width)
        if out_plus_value is not None and value is not None:
            for k in range(x.size):
                i = np.uint64(start + k)
                out_plus_value[i] = out[i] + value[i]


@kernel
def one_step(out: Array, reward: Array, next_value: Array, terminated: Array, gamma: float) -> None:
    zero, discount = out.dtype.type(0), out.dtype.type(gamma)
    for i in range(out.size):
        bootstrap = discount * next_value[i]
        out[i] = reward[i] + (zero if terminated[i] else bootstrap)
