"""When a layer with noise in its weights keeps that noise, and when it draws anew."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from torchrl_modules_ref._core.modes import thread_modes


@dataclass(eq=False)
class Schedule:
    """One object for a layer and all its twins, which so need not follow its changes."""

    by_hand: bool = False  # the program draws the noise that acts
    per_batch: bool = False  # the layer is in a policy whose likelihoods a loss may need again
    is_spent: bool = False  # a loss has trained since the last draw

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker's copy acts on the noise that it is sent, and so is never due for a draw.
        return type(self), (self.by_hand, self.per_batch)


def replays_noise() -> bool:
    """Whether policies are to run on the noise that acted: everywhere but in an off-policy loss."""
    return thread_modes.loss is None or getattr(thread_modes.loss, "on_policy", False)


class Noisy(nn.Module):
    """A layer that draws noise at each call, unless it is to keep that of its buffers."""

    noise_names: ClassVar[tuple[str, ...]]  # of those buffers
    schedule: Schedule

    def _redraw(self) -> None:
        """Fills the buffers with new noise."""
        raise NotImplementedError

    def _keeps_noise(self) -> bool:
        if self.schedule.per_batch:
            return replays_noise()
        return self.schedule.by_hand and not thread_modes.in_loss

    def _note_training(self) -> None:
        if self.schedule.per_batch and thread_modes.loss is not None and torch.is_grad_enabled():
            self.schedule.is_spent = True

    def _renew(self) -> None:
        """Draws the noise of the next batch, if a loss has trained on the last."""
        if self.schedule.is_spent and not self.schedule.by_hand:
            self.schedule.is_spent = False
            self._redraw()


def renew_noise(policy: nn.Module) -> None:
    """Does what exploring would, before a policy runs where it cannot write to its buffers."""
    for layer in policy.modules():
        if isinstance(layer, Noisy):
            layer._renew()


def keep_noise_for_each_batch(policy: nn.Module) -> None:
    """Has a policy act on one draw until a loss has trained it (Fortunato et al., 2018, on A3C)."""
    for layer in policy.modules():
        if isinstance(layer, Noisy):
            layer.schedule.per_batch = True
