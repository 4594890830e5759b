"""Runs a network on stored steps, and leaves them as they were."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor

from torchrl_modules_ref._core.checks import leaf_keys, require
from torchrl_modules_ref._core.compat.entries import look_up, shallow
from torchrl_modules_ref._core.compat.tracing import is_readable
from torchrl_modules_ref._core.keys import Keys, key_path, next_key
from torchrl_modules_ref.modules.recurrent.base import NO_INIT, RecurrentModule
from torchrl_modules_ref.modules.recurrent.mode import set_recurrent_mode
from torchrl_modules_ref.objectives._trunks import past_trunk

# Where the next states keep the steps that led to them, for networks with memory.
HISTORY = "_history"


def evaluate(network: Any, data: TensorDictBase, reader: object, *, at_next: bool = False) -> Any:
    """Returns a shallow copy of ``data`` with the network's outputs added.

    With ``at_next``, ``data`` comes from :func:`next_states`. A recurrent network then goes over
    the steps themselves first, and takes one step from each state that it reaches. So it sees
    every next observation with its own memory of that episode, the last observation included.
    """
    return _run(network, data, reader, at_next, False)


def distribution(actor: Any, data: TensorDictBase, reader: object, *, at_next: bool = False) -> Any:
    """Like :func:`evaluate`, but returns a probabilistic actor's distribution."""
    return _run(actor, data, reader, at_next, True)


def _run(network: Any, data: TensorDictBase, reader: object, at_next: bool, dist: bool) -> Any:
    history: Any = look_up(data, HISTORY) if at_next else None
    memories = [] if history is None else _memories(network)
    if not memories:
        return _call(network, data, reader, at_next, dist)
    before = _call(network, history, reader, False, False)
    data = shallow(data).set("is_init", torch.zeros_like(history.get("is_init")))
    for module in memories:
        for key, later in zip(module._state_keys, module._next_state_keys, strict=True):
            data.set(key, require(before, later, reader, "Keep it among the network's out_keys."))
    with set_recurrent_mode(False):
        return _call(network, data, reader, True, dist)


def _memories(network: Any) -> list[RecurrentModule]:
    network = network.network if isinstance(network, HeldOut | Inert) else network
    parts = network.modules() if isinstance(network, torch.nn.Module) else ()
    return [part for part in parts if isinstance(part, RecurrentModule)]


def _call(network: Any, data: TensorDictBase, reader: object, at_next: bool, dist: bool) -> Any:
    held_out = isinstance(network, Inert)
    network = network.network if held_out else network
    try:
        last, own = past_trunk(network, shallow(data), getattr(reader, "_trunks", None), held_out)
        return last.get_dist(own) if dist else last(own)
    except (KeyError, TypeError, AttributeError) as error:
        # Some inputs are optional, so a missing one is a fault only once the network has failed.
        missing = [key for key in getattr(network, "in_keys", ()) if data.get(key, None) is None]
        if not missing:
            raise
        name = next_key if at_next else lambda key: key
        present = [name(key) for key in leaf_keys(data.exclude(HISTORY))]
        fix = NO_INIT if "is_init" in missing else "Add the entry, or change the network's in_keys."
        raise KeyError(
            f"The network of {type(reader).__name__} reads {[name(key) for key in missing]}, but "
            f"the tensordict has only {present}. {fix}"
        ) from error


def next_states(
    tensordict: TensorDictBase, inputs: Sequence[NestedKey], keys: Keys, reader: object
) -> Any:
    """Returns the ``"next"`` tensordict, with non-finite inputs of terminated steps set to 0.

    Those steps' values are dropped later, but a NaN would still reach batch statistics, recurrent
    states and gradients.
    """
    states = shallow(require(tensordict, "next", reader, "Store what follows each step under it."))
    if look_up(tensordict, "is_init") is not None:
        states.set(HISTORY, tensordict.copy())
    terminated = look_up(states, keys.terminated)
    if terminated is None:
        terminated = states.get(keys.done, None)
    if terminated is None or terminated.dtype != torch.bool:
        return states  # the estimator explains what is wrong
    if terminated.ndim > states.ndim:
        terminated = terminated.flatten(states.ndim).any(-1)
    for key in inputs:
        x = look_up(states, key)
        if isinstance(x, Tensor) and x.is_floating_point():
            if x.is_cpu and is_readable(x) and math.isfinite(x.detach().sum()):
                continue
            states.set(key, torch.where(expand_as_right(terminated, x), x.nan_to_num(0, 0, 0), x))
    return states


class Inert:
    """Marks a network whose trunk is to get no gradient, and so needs no graph."""

    def __init__(self, network: Any) -> None:
        self.network = network


class HeldOut:
    """A network whose weights get no gradient. Its inputs still may.

    ``params`` are weights to use in place of its own, or the names of the only ones to hold out.
    """

    def __init__(self, network: Any, params: TensorDictBase | list[str] | None) -> None:
        self.network, self.params, self.in_keys = network, params, network.in_keys

    def __call__(self, data: TensorDictBase) -> TensorDictBase:
        inputs = (data.get(key, None) for key in self.in_keys)
        differentiable = torch.is_grad_enabled() and any(
            isinstance(x, Tensor) and x.requires_grad for x in inputs
        )
        if isinstance(self.params, list):
            every = dict(self.network.named_parameters(remove_duplicate=False))
            weights = {name: every[name] for name in self.params}
        elif self.params is not None:
            weights = {".".join(key_path(k)): w for k, w in self.params.items(True, True)}
        elif differentiable:
            weights = dict(self.network.named_parameters(remove_duplicate=False))
        else:
            with torch.no_grad():
                return self.network(data)
        weights = {name: weight.detach() for name, weight in weights.items()}
        return torch.func.functional_call(self.network, weights, (data,), tie_weights=False)
