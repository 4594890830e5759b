"""Copies of networks: frozen ones as targets, and re-initialised ones for ensembles."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_tensor_collection
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, is_lazy


def frozen_copies(networks: Sequence[nn.Module]) -> list[nn.Module]:
    """Copies networks with their parameters as buffers, which no optimizer is ever handed."""
    memo: dict[int, Any] = {
        id(p): _lazy_like(p) if is_lazy(p) else p.data.clone()
        for network in networks
        for p in network.parameters()
    }
    memo |= _lazy_buffers(networks)
    targets = copy.deepcopy(list(networks), memo)
    for source, target in zip(networks, targets, strict=True):
        for layer in target.modules():
            layer._buffers.update(layer._parameters)
            layer._parameters.clear()
        if any(map(is_lazy, target.buffers())):
            target.register_forward_pre_hook(_FollowLazySource(source))
    return targets


def _lazy_buffers(networks: Sequence[nn.Module]) -> dict[int, Any]:
    """Stand-ins for uninitialised buffers, which ``deepcopy`` refuses."""
    return {id(b): _lazy_like(b) for network in networks for b in network.buffers() if is_lazy(b)}


def _lazy_like(tensor: Tensor) -> Tensor:
    return UninitializedBuffer(device=tensor.device, dtype=tensor.dtype)  # type: ignore[call-arg]


def fresh_copy(network: nn.Module, shared: set[int]) -> nn.Module:
    """Copies a network with new random weights, but for the parameters whose ids are ``shared``."""
    memo: dict[int, Any] = {id(p): p for p in network.parameters() if id(p) in shared}
    for layer in network.modules():  # a wholly shared layer stays one object, with its statistics
        if (ids := {id(p) for p in layer.parameters()}) and ids <= shared:
            memo[id(layer)] = layer
    member = copy.deepcopy(network, _lazy_buffers([network]) | memo)
    for layer in reversed(list(member.modules())):  # children first, as when they were built
        own = [p for p in layer.parameters(recurse=False) if id(p) not in shared and not is_lazy(p)]
        if not own:
            continue
        reset = getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", None))
        if reset is not None and not any(id(p) in shared for p in layer.parameters()):
            reset()
        else:  # the layer does not say how it starts, so deal its own values out anew
            for p in own:
                p.data = p.data.flatten()[torch.randperm(p.numel())].view_as(p)
    return member


def tensor_pairs(source: nn.Module, target: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each initialised tensor of a network with its twin in the frozen copy."""
    for name, twin in target._buffers.items():
        tensor = source._parameters.get(name, source._buffers.get(name))
        if tensor is None or twin is None or is_lazy(tensor):
            continue
        if is_lazy(twin):
            twin.materialize(tensor.shape, tensor.device, tensor.dtype)
            twin.copy_(tensor.detach())
        yield tensor, twin
    for name, child in target._modules.items():
        if child is not None and (original := source._modules.get(name)) is not None:
            yield from tensor_pairs(original, child)


def fill_lazy(source: nn.Module, target: nn.Module) -> None:
    """Gives the copy of a lazy network the weights that the network has got since."""
    if any(map(is_lazy, target.buffers())):
        for _ in tensor_pairs(source, target):
            pass


class _FollowLazySource:
    """A hook that fills a lazy target in before its first call, or it would draw its own weights."""

    def __init__(self, source: nn.Module) -> None:
        self.source: nn.Module | None = source

    def __call__(self, target: nn.Module, args: tuple[Any, ...]) -> None:
        if self.source is None:
            return
        if any(map(is_lazy, itertools.chain(self.source.parameters(), self.source.buffers()))):
            with torch.no_grad():
                self.source(*(x.copy() if is_tensor_collection(x) else x for x in args))
        fill_lazy(self.source, target)
        self.source = None


class EnsembleParams(LazyStackedTensorDict):
    """The members' live tensors, stacked when read, for ``torch.vmap``.

    A stack cannot be optimised, so the two ways of listing every tensor give the members' own.
    """

    def flatten_keys(self, separator: str = ".", **kwargs: Any) -> TensorDictBase:
        members = {str(i): member for i, member in enumerate(self.tensordicts)}
        return TensorDict(members).flatten_keys(separator, **kwargs)

    def values(self, include_nested: bool = False, leaves_only: bool = False, **kwargs: Any) -> Any:
        if include_nested and leaves_only and not kwargs:
            return list({id(x): x for x in self.flatten_keys().values()}.values())
        return super().values(include_nested, leaves_only, **kwargs)
