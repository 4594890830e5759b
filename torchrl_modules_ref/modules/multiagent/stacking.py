"""Keeps several networks of one structure as a single one, whose tensors have an agent dimension.

The layers of such a network cannot be called as they are. ``call`` runs them, without changing them.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from torchrl_modules_ref._core.compat.tensordict_nn import (
    RESET_METHODS,
    on_other_tensors,
    registered_tensors,
)


def tensors_of(network: nn.Module) -> dict[str, Tensor]:
    return dict(network.named_parameters()) | dict(network.named_buffers())


def stack(networks: Sequence[nn.Module]) -> nn.Module:
    """Gives the first network the tensors of all. Lazy ones are left to ``initialize``."""
    for tensors in zip(*(tensors_of(network).values() for network in networks), strict=True):
        if not is_lazy(tensors[0]):
            tensors[0].data = torch.stack([tensor.data for tensor in tensors])
    _reset_by_agent(networks[0])
    return networks[0]


def initialize(network: nn.Module, n_agents: int, example: Tensor) -> None:
    """Gives lazy layers their shapes, from one agent's input."""
    fresh = [m for m in network.modules() if any(map(is_lazy, m.parameters(recurse=False)))]
    stacks = {name: x.data for name, x in tensors_of(network).items() if not is_lazy(x)}
    for name, data in stacks.items():  # for this one call it is the first agent's network
        tensors_of(network)[name].data = data[0].clone()
    try:
        with torch.no_grad():
            network(example)
    finally:
        for name, x in tensors_of(network).items():
            if not is_lazy(x):
                x.data = stacks[name] if name in stacks else torch.stack([x.data] * n_agents)
        _reset_by_agent(network)
        for layer in fresh:
            if not isinstance(layer, LazyModuleMixin) and hasattr(layer, "reset_parameters"):
                layer.reset_parameters()  # type: ignore[operator]


def call(
    network: nn.Module, x: Tensor, in_dim: int | None, out_dim: int, randomness: str
) -> Tensor:
    """Runs each agent's network on its slice of ``x``, or on all of ``x`` if ``in_dim`` is None."""
    if torch.compiler.is_compiling():
        named = tensors_of(network)
        stacks = list(named.values())

        def one_agent(x: Tensor, *own: Tensor) -> Tensor:  # the swap happens only in the trace
            return torch.func.functional_call(network, dict(zip(named, own, strict=True)), (x,))
    else:
        stacks = registered_tensors(network)

        def one_agent(x: Tensor, *own: Tensor) -> Tensor:
            return on_other_tensors(network, dict(zip(map(id, stacks), own, strict=True)))(x)

    if in_dim is not None:  # torch.export cannot follow vmap's own moves of a dimension
        x, in_dim = x.movedim(in_dim, 0), 0
    mapped = torch.vmap(one_agent, (in_dim, *[0] * len(stacks)), randomness=randomness)
    return mapped(x, *stacks).movedim(0, out_dim)


def _reset_by_agent(network: nn.Module) -> None:
    """Makes each layer reset one agent at a time, or it would take its fan-in from the stack."""
    for layer in network.modules():
        for name in RESET_METHODS:
            if hasattr(type(layer), name) and not isinstance(layer, LazyModuleMixin):
                vars(layer)[name] = functools.partial(_reset_each, layer, name)


@torch.no_grad()
def _reset_each(layer: nn.Module, method: str) -> None:
    stacks = [x for x in tensors_of(layer).values() if not is_lazy(x)]
    for agent in range(len(stacks[0]) if stacks else 0):
        own = {id(x): x[agent].clone() for x in stacks}
        getattr(on_other_tensors(layer, own), method)()
        for x in stacks:
            x[agent] = own[id(x)]
