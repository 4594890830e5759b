"""Runs a network's first module only once on the same inputs, in a call of a loss."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictSequential
from torch import Tensor

from torchrl_modules_ref._core.compat.entries import look_up, put
from torchrl_modules_ref._core.compat.tracing import has_hooks, is_traced
from torchrl_modules_ref._core.modes import thread_modes
from torchrl_modules_ref.modules import (
    SafeModule,
    SafeProbabilisticTensorDictSequential,
    SafeSequential,
)
from torchrl_modules_ref.modules.policies.direct import DirectModule, is_plain_sequence, parts_of
from torchrl_modules_ref.objectives._gradients import only_to

# A subclass may do more than run its parts in order, unless it is one of ours.
_SEQUENCES = (TensorDictSequential, ProbabilisticTensorDictSequential)
_OURS = (SafeSequential, SafeProbabilisticTensorDictSequential)


def chain(network: Any) -> list[Any]:
    """Lists modules that, called in order, do what the network does."""
    kind = type(network)
    known = kind in _SEQUENCES or (
        issubclass(kind, _OURS) and kind.__module__.startswith("torchrl_modules_ref.")
    )
    if not known or has_hooks(network) or not is_plain_sequence(network):
        return [network]
    if isinstance(network, ProbabilisticTensorDictSequential) and (
        network.return_composite or not network._requires_sample
    ):
        return [network]
    return [link for part in parts_of(network) for link in chain(part)]


def shared_trunks(networks: Sequence[Any]) -> list[Any]:
    """Returns the modules with which several of the networks start."""
    starts = [links[0] for links in map(chain, networks) if len(links) > 1]
    return [x for i, x in enumerate(starts) if sum(x is y for y in starts[:i]) == 1]


def past_trunk(network: Any, data: TensorDictBase, shared: Any, held_out: bool) -> Any:
    """Runs all but the network's last module into ``data``, and returns that module with the data.

    ``shared`` lists the trunks that several networks have. ``None`` asks for no reuse at all.
    """
    links = [network] if shared is None or thread_modes.trunk_outputs is None else chain(network)
    if len(links) == 1 or not _is_trunk(links[0]):
        return network, data
    is_shared = any(links[0] is trunk for trunk in shared)
    for key, value in _outputs(links[0], data, is_shared, held_out).items():
        put(data, key, value)
    for link in links[1:-1]:
        data = link(data)
    return links[-1], data


def _is_trunk(module: Any) -> bool:
    if type(module) in (DirectModule, SafeModule):  # asking those for what they lack is slow
        return True
    return hasattr(module, "out_keys") and not hasattr(module, "dist_keys")


def _outputs(trunk: Any, data: TensorDictBase, is_shared: bool, held_out: bool) -> dict[Any, Any]:
    inputs = [look_up(data, key) for key in trunk.in_keys]
    fed = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
    learns = torch.is_grad_enabled() and (fed or not held_out)
    for module, seen, serves_learners, training, outputs in thread_modes.trunk_outputs:
        if (
            module is trunk
            and (serves_learners or not learns)
            and training == trunk.training
            and all(a is b for a, b in zip(inputs, seen, strict=True))
        ):
            return outputs if learns else {key: x.detach() for key, x in outputs.items()}
    with torch.set_grad_enabled(learns):
        written = trunk(data)
    outputs = {key: look_up(written, key) for key in trunk.out_keys if key != "_"}
    if not all(isinstance(x, Tensor) for x in outputs.values()):
        return {key: x for key, x in outputs.items() if x is not None}
    serves_learners = learns and is_shared and not fed
    if serves_learners and not is_traced():
        # Scripts call backward() on each term in turn, and the first would free the trunk's graph.
        weights = [weight for weight in trunk.parameters() if weight.requires_grad]
        outputs = {key: only_to(x, weights, reusable=True) for key, x in outputs.items()}
    if learns or is_shared:
        thread_modes.trunk_outputs.append((trunk, inputs, serves_learners, trunk.training, outputs))
    return outputs
