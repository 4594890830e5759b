"""The likelihood of the actions in a dataset."""

from typing import Any

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import CompositeDistribution
from torch import Tensor

from torchrl_modules_ref._core.checks import require
from torchrl_modules_ref.objectives._actions import log_prob


def stored_log_prob(policy: Any, data: TensorDictBase, key: NestedKey, reader: object) -> Tensor:
    """Returns the log-probability of the action at ``key``. A composite brings its own keys."""
    composite = isinstance(policy, CompositeDistribution)
    parts = policy.dists if composite else {key: policy}
    for name, part in parts.items():
        shape, wanted = require(data, name, reader).shape, part.batch_shape + part.event_shape
        if shape != wanted:
            raise ValueError(
                f"{name!r} has shape {list(shape)}, but the actor's actions have {list(wanted)}. "
                "Store them as the actor draws them."
            )
    return log_prob(policy, data.select(*parts) if composite else data.get(key))
