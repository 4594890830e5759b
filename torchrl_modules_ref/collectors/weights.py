"""Carries a policy's weights to its copies."""

import copy
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref.envs.rollouts import PolicyLike

# A policy, its state dict, or a tensordict of some of its tensors.
Source: TypeAlias = PolicyLike | Mapping[str, object] | TensorDictBase
# The kind of the weights, and the weights.
Snapshot = tuple[str, Any]


def snapshot(source: Source, policy: PolicyLike | None) -> Snapshot:
    """Returns the kind and a copy of new weights, having held them against ``policy``."""
    weights: Any
    if isinstance(source, TensorDictBase):
        kind, weights = "tensors", dict(source.flatten_keys(".").items())
    elif isinstance(source, nn.Module | Mapping):
        kind, weights = "state", source if isinstance(source, Mapping) else source.state_dict()
    elif callable(source):  # its weights are wherever its closure leads
        return "function", source
    else:
        raise TypeError(f"Expected a policy, a state dict or a tensordict, got {source!r}.")
    if isinstance(policy, nn.Module):
        own = _tensors(policy) if kind == "tensors" else policy.state_dict()
        wrong = weights.keys() - own.keys() if kind == "tensors" else weights.keys() ^ own.keys()
        if wrong := wrong or {k for k, x in weights.items() if _shape(x) != _shape(own[k])}:
            raise ValueError(f"The weights and the policy differ in the name or shape of {wrong}.")
    weights = copy.copy(weights)  # with the metadata of a state dict
    for name, x in weights.items():
        weights[name] = x.detach().to("cpu", copy=True) if torch.is_tensor(x) else copy.deepcopy(x)
    return kind, weights


def load(policy: PolicyLike | None, kind: str, weights: Mapping[str, Tensor]) -> None:
    if not isinstance(policy, nn.Module):
        raise TypeError("Only a policy that is a module can take weights.")
    if kind == "state":
        policy.load_state_dict(weights)
        return
    own = _tensors(policy)
    for name, x in weights.items():
        own[name].detach().copy_(x)


def _tensors(policy: nn.Module) -> dict[str, Tensor]:
    named = (policy.named_parameters, policy.named_buffers)
    return {name: x for these in named for name, x in these(remove_duplicate=False)}


def _shape(x: object) -> object:
    return getattr(x, "shape", None)
