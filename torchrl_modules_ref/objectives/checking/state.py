"""Checks of what a call leaves behind: in its input, and in the loss's saved state."""

import io
import pickle
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchrl_modules_ref._core.keys import Key, flat_keys
from torchrl_modules_ref.objectives.checking.batches import tensors
from torchrl_modules_ref.objectives.checking.targets import stored_keys
from torchrl_modules_ref.objectives.checking.trial import NotApplicable, Trial
from torchrl_modules_ref.objectives.toolkit.keys import key_for


def unchanged_input(trial: Trial) -> Iterator[str]:
    before, after = tensors(trial.batch), tensors(trial.first.batch)
    changed = [key for key in before if not _equal(before[key], after.get(key))]
    if changed := [key for key in changed if not _is_own_write(trial, key)]:
        yield (
            f"The call changes {changed} in its input. Run networks through their handles or on "
            "batch.copy(), and use no in-place operation on an entry."
        )
    if attached := [key for key, entry in after.items() if entry.requires_grad]:
        yield (
            f"The call leaves {attached} in its input with a gradient. Write with step.write(), and "
            "run networks through their handles or on batch.copy()."
        )


def state_dict(trial: Trial) -> Iterator[str]:
    trial.require_repeatable()
    saved, resumed = trial.call(trial.copy(), trial.batch).loss, trial.copy()
    loose = _loose_tensors(resumed)
    held = [*resumed.state_dict().values(), *resumed.parameters(), *loose.values()]
    if not held:
        raise NotApplicable("the loss holds no tensor")
    unique = {x.data_ptr(): x for x in held if isinstance(x, Tensor) and not is_lazy(x)}
    for x in (x for x in unique.values() if 0 not in x.stride()):  # an expanded one takes no write
        x.data.copy_(0.7 * x + 0.1 if x.is_floating_point() else x == 0)
    try:
        torch.save(saved.state_dict(), file := io.BytesIO())
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    except (pickle.PickleError, AttributeError, TypeError, RuntimeError) as error:
        cause = next((x for x in str(error).splitlines() if "Unsupported" in x), str(error)).strip()
        yield (
            f"The state dict does not load into a copy under weights_only=True: {cause} Save only "
            "tensors, numbers and strings, and register each of them in the constructor."
        )
        return
    if wrong := trial.changed(trial.call(saved, trial.batch), trial.call(resumed, trial.batch)):
        suspects = f"These are not in it: {', '.join(loose)}. " if loose else ""
        yield (
            f"After loading the state dict, a copy gives another {', '.join(wrong)}. {suspects}Keep "
            "what learns in a parameter, and what changes in a buffer. For a constant, use "
            "register_buffer(..., persistent=False)."
        )


def _is_own_write(trial: Trial, key: Key) -> bool:
    """Whether an entry is one that the loss declares and makes itself, left from an earlier call."""
    loss = trial.loss
    declared = flat_keys(key_for(loss.tensor_keys, "priority"), *vars(loss.tensor_keys).values())
    if key not in declared or key in flat_keys(
        list(loss.in_keys), loss.action_keys, stored_keys(loss)
    ):
        return False
    try:
        return key in tensors(trial.call(trial.copy(), trial.batch.exclude(key)).batch)
    except KeyError:
        return False


def _loose_tensors(loss: nn.Module) -> dict[str, Tensor]:
    """Lists plain attributes: the loss's own, and those of its layers that want a gradient."""
    return {
        f"{path}.{name}".removeprefix("."): x
        for path, layer in loss.named_modules()
        for name, x in vars(layer).items()
        if isinstance(x, Tensor) and (layer is loss or x.requires_grad)
    }


def _equal(before: Tensor, after: Tensor | None) -> bool:
    if after is None or (before.shape, before.dtype) != (after.shape, after.dtype):
        return False
    return bool(((before == after) | (before.isnan() & after.isnan())).all())
