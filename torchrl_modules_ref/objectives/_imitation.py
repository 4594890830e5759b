"""Compares what an actor would do with the actions in the data."""

from typing import Any

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import CompositeDistribution
from torch import Tensor

from torchrl_modules_ref._core.checks import require
from torchrl_modules_ref.objectives._actions import total
from torchrl_modules_ref.objectives._evaluation import evaluate


def predicted(network: Any, data: TensorDictBase, key: NestedKey, reader: object) -> Tensor:
    """Returns a network's output, and never the stored entry of that name."""
    if key not in network.out_keys:
        raise KeyError(
            f"{type(reader).__name__} needs its network to write {key!r}, but it writes "
            f"{network.out_keys}. Change its out_keys, or call set_keys()."
        )
    return require(evaluate(network, data, reader), key, reader)


def log_likelihood(dist: Any, data: TensorDictBase, key: NestedKey, reader: object) -> Tensor:
    """Returns the log-probability of the stored action. A composite names its own keys."""
    if isinstance(dist, CompositeDistribution):
        return total([log_likelihood(d, data, name, reader) for name, d in dist.dists.items()])
    action, shape = require(data, key, reader).detach(), (*dist.batch_shape, *dist.event_shape)
    if action.shape not in (shape, (*shape, 1)):
        raise ValueError(
            f"{key!r} has shape {list(action.shape)}, but the actor's actions have shape "
            f"{list(shape)}. Store them as the actor writes them."
        )
    return dist.log_prob(action.reshape(shape))
