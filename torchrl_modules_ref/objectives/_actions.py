"""Actions in losses: drawing them, scoring them, and finding their values."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_modules_ref._core.compat.entries import put, shallow


def check_probabilistic(actor: Any, loss: object) -> None:
    if not hasattr(actor, "get_dist") or not any(hasattr(m, "dist_keys") for m in actor.modules()):
        raise TypeError(
            f"{type(loss).__name__} needs an actor with a distribution, such as a "
            f"ProbabilisticActor, but actor_network is a {type(actor).__name__}."
        )


def log_prob(distribution: Any, action: Any) -> Tensor:
    """Returns the log-probability of an action. A composite's is the sum over its parts."""
    result = distribution.log_prob(action)
    return result if isinstance(result, Tensor) else total(list(result.values(True, True)))


def total(parts: list[Tensor]) -> Tensor:
    """Adds up tensors, and the last dimensions by which some are longer than the shortest."""
    dims = min(part.ndim for part in parts)
    return torch.stack([x if x.ndim == dims else x.flatten(dims).sum(-1) for x in parts]).sum(0)


def draw(distribution: Any) -> tuple[Any, Tensor]:
    """Returns a differentiable action, and its log-probability."""
    action = distribution.rsample()
    return action, log_prob(distribution, action)


def with_action(data: TensorDictBase, key: NestedKey, action: Any) -> TensorDictBase:
    """Returns a shallow copy with another action. A composite action brings its own keys."""
    data = shallow(data)
    if not isinstance(action, Tensor):
        return data.update(action)
    put(data, key, action)
    return data


def value_of(action: Tensor, values: Tensor, action_space: str, key: NestedKey) -> Tensor:
    """Picks a discrete action's value, ``[..., 1]``, from one for each action, ``[..., n]``."""
    batch = values.shape[:-1]
    if action_space == "categorical":
        if action.shape in (batch, (*batch, 1)) and not action.is_floating_point():
            return values.gather(-1, action.long().view(*batch, 1))
        wanted = f"integer indices of shape {list(batch)}"
    else:
        if action.shape == values.shape:
            return torch.where(action.bool(), values, 0).sum(-1, keepdim=True)
        wanted = f"one-hot vectors of shape {list(values.shape)}"
    raise ValueError(
        f"{key!r} is {action.dtype} of shape {list(action.shape)}, but "
        f"action_space={action_space!r} needs {wanted}. Use one encoding, 'categorical' or "
        "'one_hot', for both the data and the actor."
    )


def one_each(key: NestedKey, values: Tensor, samples: Tensor) -> Tensor:
    """Drops the last dimension of an ensemble's values, ``[members, *samples.shape, 1]``."""
    if values.shape[1:] != (*samples.shape, 1):
        raise ValueError(
            f"{key!r} has shape {list(values.shape[1:])}, but {[*samples.shape, 1]} would give one "
            "value for each sample. Give the critic one output, and the distribution one "
            "log-probability for a whole action, as IndependentNormal does."
        )
    return values.squeeze(-1)
