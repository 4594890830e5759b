"""Many actions for each state: drawing them, and finding their values.

Candidates are a dictionary with a tensor ``[count, *batch, ...]`` for each key of the action.
"""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import require
from torchrl_modules_ref._core.keys import key_path
from torchrl_modules_ref.data import Bounded, Composite, TensorSpec
from torchrl_modules_ref.objectives._actions import log_prob
from torchrl_modules_ref.objectives._evaluation import Inert, evaluate
from torchrl_modules_ref.objectives._trunks import chain

Candidates = dict[NestedKey, Tensor]


def from_policy(policy: Any, count: int, key: NestedKey) -> tuple[Candidates, Tensor]:
    """Draws actions from one distribution, and returns them with their log-probabilities."""
    actions = policy.rsample((count,))
    parts = {key: actions} if isinstance(actions, Tensor) else dict(actions.items(True, True))
    return parts, log_prob(policy, actions)


class UniformActions(nn.Module):
    """Draws actions within a spec's bounds, or within ±1 where it has no finite ones."""

    def __init__(self, spec: TensorSpec | None, device: torch.device | None) -> None:
        super().__init__()
        self.names: dict[NestedKey | None, str] = {}
        for key, leaf in spec.items(True, True) if isinstance(spec, Composite) else [(None, spec)]:
            if isinstance(leaf, Bounded) and (leaf.high - leaf.low).isfinite().all():
                self.names[key] = f"bounds_{len(self.names)}"
                bounds = torch.stack([leaf.low, leaf.high], -1).to(device)
                self.register_buffer(self.names[key], bounds, persistent=False)

    def forward(self, like: Candidates, log_prob: Tensor, dims: int) -> tuple[Candidates, Tensor]:
        """Returns as many actions as ``like``, which has ``dims`` batch dimensions, and log q."""
        actions, density = {}, torch.zeros_like(log_prob)
        for key, x in like.items():
            name = self.names.get(key, self.names.get(None))
            if name is None:
                low, width = x.new_full((), -1), x.new_full((), 2)
            else:
                bounds = getattr(self, name).to(x.dtype)
                while bounds.ndim > x.ndim - dims:  # the spec of a batch of environments
                    bounds = bounds[0]
                low, width = bounds[..., 0], bounds[..., 1] - bounds[..., 0]
            noise = torch.rand(x.movedim(0, dims).shape, dtype=x.dtype, device=x.device)
            actions[key] = low + width * noise.movedim(dims, 0)
            # An element whose bounds are equal is no choice, and adds nothing to the volume.
            volume = torch.where(width > 0, width, 1).log().expand_as(x)
            density = density - volume.reshape(*density.shape, -1).sum(-1)
        return actions, density


def on_fixed_trunk(critic: Any, loss: Any) -> Any:
    """Returns what to evaluate, so that a trunk shared with the actor gets no gradient."""
    return Inert(critic) if chain(critic)[0] is chain(loss.actor_network)[0] else critic


def values_of(
    critic: Any,
    states: TensorDictBase,
    outputs: TensorDictBase,
    actions: Candidates,
    key: NestedKey,
    reader: object,
    at_next: bool = False,
) -> Tensor:
    """Returns a critic's value of each candidate, ``[count, *batch, ..., 1]``.

    ``outputs`` is what the critic made of ``states`` with any one action. Its modules that come
    before the first to read the action are not run again.
    """
    links, count = chain(critic), len(next(iter(actions.values())))
    fixed = on_fixed_trunk(critic, reader)
    groups = [key_path(k)[:i] for k in actions for i in range(1, len(key_path(k)) + 1)]
    acting = [any(key_path(k) in groups for k in link.in_keys) for link in links]
    start = acting.index(True) if any(acting) else 0
    earlier = [*critic.in_keys, *(k for link in links[:start] for k in link.out_keys)]
    if any(k in earlier for link in links[start:] for k in link.out_keys):  # features overwritten
        start, outputs = 0, states
    reads = [k for link in links[start:] for k in link.in_keys]
    if "is_init" in reads:  # a memory that sees the actions needs each sequence of them alone
        rows = [states.copy().update({k: x[i] for k, x in actions.items()}) for i in range(count)]
        return torch.stack([evaluate(fixed, x, reader, at_next=at_next).get(key) for x in rows])
    inputs = outputs.select(*(k for k in reads if k in earlier and k not in actions), strict=False)
    inputs = inputs.expand(count, *states.shape).update(actions)
    # Convolutions and batch norms take no further batch dimension.
    inputs = inputs.reshape(-1, *states.shape[1:])
    for link in links[start:]:
        inputs = link(inputs)
        inputs = inputs.detach() if link is links[0] and fixed is not critic else inputs
    values = require(inputs, key, reader)
    return values.unflatten(0, (count, -1)) if states.ndim else values
