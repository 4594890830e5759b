"""Stops a loss that trains on and on against its first target weights."""

import itertools
from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchrl_modules_ref._core.compat.tracing import is_traced
from torchrl_modules_ref._core.twins.kinds import Target

MAX_CALLS = 1000
_WATCHES: "WeakValueDictionary[int, TargetWatch]" = WeakValueDictionary()
_SERIALS = itertools.count()


class TargetWatch:
    """Counts training calls, until an updater is made or the targets are seen to have changed."""

    def __init__(self, owner: str, targets: Sequence[Target] = ()) -> None:
        self.owner, self.targets, self.is_attended = owner, list(targets), False
        self.calls, self.first = 0, list[Tensor]()
        _WATCHES[serial := next(_SERIALS)] = self
        self.serial = torch.tensor(serial, device="cpu")

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.owner, self.targets)  # a copy has no updater yet

    def count(self) -> None:
        if torch.compiler.is_compiling():
            _count(self.serial)
        elif not is_traced():
            self.count_now()

    def count_now(self) -> None:
        self.calls += 1
        if not self.first:
            self.first = self._sums()
        if self.calls <= MAX_CALLS:
            return
        now = self._sums()
        same = (torch.equal(a.cpu(), b.cpu()) for a, b in zip(self.first, now, strict=False))
        self.is_attended = not now or len(now) != len(self.first) or not all(same)
        if not self.is_attended:
            raise RuntimeError(
                f"{self.owner} has trained for {MAX_CALLS:,} calls on its first target weights. Make "
                "SoftUpdate(loss, tau=0.005) or a HardUpdate, and call its step() after each optimizer "
                "step. If you update the targets yourself, set loss.targets_updated_by_hand = True."
            )

    def _sums(self) -> list[Tensor]:
        # Weights only, since a target's own calls move its batch statistics.
        pairs = [pair for target in self.targets for pair in target.tensor_pairs()]
        weights = [x for source, x in pairs if source.requires_grad and not is_lazy(x)]
        return [
            torch.stack([x.sum(), x.abs().sum()]) for x in (x.detach().float() for x in weights)
        ]


@torch.library.custom_op("torchrl_modules_ref::count_call", mutates_args=["serial"])
def _count(serial: Tensor) -> None:
    """Counts from inside a compiled graph, which keeps an operation that claims to write."""
    _WATCHES[int(serial)].count_now()
