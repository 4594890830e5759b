"""Tells a trajectory from shuffled rows, before a loss runs an estimator along it."""

from collections.abc import Sequence

from tensordict import NestedKey, TensorDictBase

from torchrl_modules_ref._core.compat.tracing import is_readable
from torchrl_modules_ref._core.keys import next_key


def is_in_order(steps: TensorDictBase, inputs: Sequence[NestedKey], done: NestedKey) -> bool:
    """Whether a flat batch is a time series: most steps start where the one before them ended.

    The name of the dimension survives a shuffle, so it decides only where values cannot be read.
    """
    ended = steps.get(next_key(done))
    if not is_readable(ended):
        return "time" in steps.names
    count = len(steps)
    goes_on = ~ended.reshape(count, -1).any(-1)[:-1]
    for key in inputs:
        now, later = steps.get(key, None), steps.get(next_key(key), None)
        if now is not None and later is not None and key != "is_init":
            follows = (now.reshape(count, -1)[1:] == later.reshape(count, -1)[:-1]).all(-1)
            return bool(2 * (follows & goes_on).sum() >= goes_on.sum())
    return True
