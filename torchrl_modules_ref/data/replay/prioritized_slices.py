"""Slices that start at steps of high priority."""

from typing import Any

import numpy as np
import torch

from torchrl_modules_ref.data.replay.prioritized import PrioritizedSampler
from torchrl_modules_ref.data.replay.samplers import Draw
from torchrl_modules_ref.data.replay.slices import SliceSampler
from torchrl_modules_ref.data.replay.storage import Storage
from torchrl_modules_ref.data.replay.sum_tree import SumTree


class PrioritizedSliceSampler(SliceSampler, PrioritizedSampler):
    """Draws the first step of each slice by its priority, among the steps where a slice fits.

    Every step of a slice has the ``"priority_weight"`` of its first. A second tree holds the steps
    that can start a slice, and is built anew when the slices' length changes.

    Args:
        max_capacity: At least the storage's ``max_size``.
        alpha: The exponent of the priorities, as in :class:`PrioritizedSampler`.
        beta: The exponent of the importance weights.
        eps: Added to each priority.
        dtype: The dtype of the weights.
        reduction: How an item with several priorities gets one.
        max_priority_within_buffer: Whether a new item has the greatest priority of the stored items.
        **options: The arguments of :class:`SliceSampler`, but for ``span``.

    Examples:
        The step with the highest priority is its episode's last, so no slice can start there.

        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.data import PrioritizedSliceSampler, TensorDictReplayBuffer
        >>> sampler = PrioritizedSliceSampler(1000, alpha=1.0, beta=1.0, eps=0.0, slice_len=2)
        >>> buffer = TensorDictReplayBuffer(sampler=sampler)
        >>> steps = TensorDict(x=[1, 2, 3, 4], episode=[0, 0, 0, 1], batch_size=4)
        >>> _ = buffer.extend(steps.set("td_error", [0.0, 1.0, 99.0, 0.0]))
        >>> buffer.sample(4)["x"]
        tensor([2, 3, 2, 3])
    """

    def __init__(
        self,
        max_capacity: int,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float32,
        reduction: str = "max",
        *,
        max_priority_within_buffer: bool = False,
        **options: Any,
    ) -> None:
        SliceSampler.__init__(self, **options)
        if any(self.span):
            raise ValueError("span cannot be used with priorities, which belong to stored steps.")
        PrioritizedSampler.__init__(
            self, max_capacity, alpha, beta, eps, dtype, reduction, max_priority_within_buffer
        )
        self._starts, self._fits = SumTree(1), np.zeros(1, bool)
        self._marked_for: Any = None  # the length and the storage's edits that those two are for
        self._marked = 0

    def sample(self, storage: Storage, batch_size: int) -> Draw:
        """Returns an index for each dimension of the storage, the slices' flags and their weights."""
        count, length = self._split(storage, batch_size)
        self._catch_up(storage)
        self._mark(storage, length)
        if not self._starts.total:
            self._trajectories(storage, length)  # it says so if they are all too short
        slots, weights = self._draw(self._starts, count)
        rows, lanes = np.divmod(slots, storage._width)
        starts = storage._oldest + (rows - storage._oldest) % storage._rows
        lengths = np.full(count, length)
        if not self.strict_length:
            times = starts[:, None] + np.arange(1, length + 1)
            begins = self._boundaries.begins(storage, times, lanes[:, None])
            lengths = np.where(begins.any(1), begins.argmax(1) + 1, length)
        index, info = self._slices(storage, lanes, starts, lengths, length)
        repeats = lengths if index[0].numel() < count * length else np.full(count, length)
        weights = weights.repeat_interleave(torch.from_numpy(repeats)).view(index[0].shape)
        return index, info | {"priority_weight": weights}

    def _assign(self, slots: np.ndarray, weights: np.ndarray) -> None:
        super()._assign(slots, weights)
        if self._starts.size == self._tree.size:
            self._starts.assign(slots, weights * self._fits[slots])

    def _mark(self, storage: Storage, length: int) -> None:
        """Works out anew where a slice fits, wherever the writes since the last call may matter."""
        if self._marked_for != (length, storage._edits):
            self._starts, self._fits = SumTree(self._tree.size), np.zeros(self._tree.size, bool)
            self._marked = 0
        elif self._marked == storage._clock:
            return
        self._marked_for, oldest = None, storage._oldest
        for start, stop in ((oldest, oldest + 1), *storage._spans(self._marked - length)):
            times = np.arange(start, stop + length - 1)[:, None]
            begins = self._boundaries.begins(storage, times, np.arange(storage._width))
            cuts, count = begins.cumsum(0), stop - start
            fits = cuts[length - 1 :] == cuts[:count]
            slots = storage._slots_of(start, stop)
            self._fits[slots] = (fits if self.strict_length else fits | begins[:count]).ravel()
            self._starts.assign(slots, self._tree.weights[slots] * self._fits[slots])
        self._marked_for, self._marked = (length, storage._edits), storage._clock
