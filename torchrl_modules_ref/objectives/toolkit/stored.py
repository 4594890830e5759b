"""Cuts the history that a rollout leaves in its steps when it runs outside ``no_grad``."""

from collections.abc import Sequence

from tensordict import TensorDictBase
from torch import Tensor

from torchrl_modules_ref._core.compat.entries import entries, look_up, shallow
from torchrl_modules_ref._core.compat.tracing import is_traced
from torchrl_modules_ref._core.graphs import leaves
from torchrl_modules_ref._core.keys import Key, next_key


def has_gradients(data: TensorDictBase) -> bool:
    for entry in entries(data).values():
        if isinstance(entry, Tensor):
            if entry.requires_grad:
                return True
        elif isinstance(entry, TensorDictBase) and has_gradients(entry):
            return True
    return False


def as_data(
    steps: TensorDictBase, actions: Sequence[Key], memories: Sequence[Key], inputs: Sequence[Key]
) -> TensorDictBase:
    """Detaches what the acting policy made: actions, memories, and states that its actions caused.

    Any other input keeps its gradient, so that an encoder may run before the loss.
    """
    steps = shallow(steps)
    acted = [x for key in actions for x in _tensors(look_up(steps, key)) if not x.is_leaf]
    for key in (*actions, *memories):
        if (entry := look_up(steps, key)) is not None:
            steps.set(key, entry.detach())
    for key in (*inputs, *map(next_key, inputs)) if acted else ():
        computed = [x for x in _tensors(look_up(steps, key)) if not x.is_leaf]
        if computed and _came_from(acted, computed, key):
            steps.set(key, steps.get(key).detach())
    return steps


def _tensors(entry: Tensor | TensorDictBase | None) -> list[Tensor]:
    if isinstance(entry, TensorDictBase):
        return [x for x in entry.values(True, True) if isinstance(x, Tensor)]
    return [entry] if isinstance(entry, Tensor) else []


def _came_from(acted: list[Tensor], computed: list[Tensor], key: Key) -> bool:
    if not is_traced():
        acting, own = (set(map(id, leaves(tensors))) for tensors in (acted, computed))
        if own <= acting or not own & acting:
            return own <= acting
    raise ValueError(
        f"The stored action and {key!r} both have a history of gradients, and the loss cannot tell "
        "which part of it should learn. Collect under torch.no_grad(), or detach the rollout."
    )
