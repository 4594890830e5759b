"""Finds the trajectories in a storage, at a cost that follows the writes and not its size."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from torchrl_modules_ref._core import timeline
from torchrl_modules_ref._core.compat.entries import objects
from torchrl_modules_ref._core.keys import Key
from torchrl_modules_ref.data.replay.storage import Storage


class Boundaries:
    """Tells where a trajectory begins: by what the user chose, or else by all that the items hold."""

    def __init__(
        self, ends: Sequence[NestedKey | Tensor] = (), ids: Sequence[NestedKey | Tensor] = ()
    ) -> None:
        """Each source is a key, or a tensor in the storage's shape."""
        self.ends, self.ids, self.are_chosen = ends, ids, bool(ends or ids)
        self._observations: tuple[int, list[Key]] = (-1, [])  # and the storage's edits then

    def begins(self, storage: Storage, times: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        """Whether each step is cut off from the one before. The ring's two ends always are."""
        oldest, rows, width = storage._oldest, storage._rows, storage._width
        result = (times <= oldest) | (times >= storage._clock)
        pairs = [
            torch.from_numpy(
                (np.clip(t, oldest, storage._clock - 1) % rows * width + lanes).ravel()
            )
            for t in (times - 1, times)
        ]
        codes: dict[object, int] = {}

        def read(source: Any, later: int) -> Tensor | None:
            return self._read(storage, source, pairs[later], codes)

        ends = [read(source, 0) for source in (self.ends if self.are_chosen else [timeline.DONE])]
        cuts = [x.bool().any(-1) for x in ends if x is not None]
        if self.are_chosen:
            cuts += timeline.changed(read, self.ids)  # type: ignore[arg-type]
        else:
            cuts += timeline.announced(read) + timeline.padded(read, partial(self._keys, storage))
            cuts += timeline.changed(read) or self._mismatched(storage, read)
        if not cuts:
            raise KeyError(
                f"To find the trajectories, the items need one of {[timeline.DONE, *timeline.IDS]}. "
                "Store one, or pass end_key, traj_key, ends or trajectories."
            )
        shape = np.broadcast_shapes(times.shape, lanes.shape)
        for cut in cuts:
            result = result | cut.numpy(force=True).reshape(shape)
        return result

    def _keys(self, storage: Storage) -> list[Key]:
        if self._observations[0] != storage._edits:
            later = storage._entry("next", torch.zeros(1, dtype=torch.long))
            later = TensorDict(later) if isinstance(later, dict) else later
            keys = later.keys(True, True) if isinstance(later, TensorDictBase) else ()
            self._observations = storage._edits, timeline.observations_among(keys)
        return self._observations[1]

    def _mismatched(self, storage: Storage, read: timeline.Reader) -> list[Tensor]:
        cuts = timeline.mismatched(read, self._keys(storage))
        # After MultiStep, a step that looks further ahead had a successor when it was written.
        far = read("nonterminal", 0) if cuts else None
        return cuts if far is None else [cut & ~far.any(-1) for cut in cuts]

    def _read(
        self, storage: Storage, source: Any, slots: Tensor, codes: dict[object, int]
    ) -> Tensor | None:
        if isinstance(source, Tensor):
            if source.numel() < len(storage):
                raise ValueError(
                    f"ends or trajectories has {source.numel()} elements, for {len(storage)} items."
                )
            values: Any = source.flatten()[slots]
        elif (values := storage._entry(source, slots)) is None:
            if self.are_chosen:
                raise KeyError(f"The sampler needs the key {source!r}, which the items lack.")
            return None
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
            values = torch.from_numpy(values)
        elif not isinstance(values, Tensor):
            if not self.are_chosen and source not in timeline.IDS:
                return None
            values = timeline.numbered(objects(values) if is_non_tensor(values) else values, codes)
        return values.reshape(len(slots), -1)


class Trajectories:
    """The stored trajectories of at least a given length, in the order in which they ended.

    Overwriting eats them from the front of that order, so those that are still long enough are
    always its tail. Each lane's newest trajectory may yet grow, and is kept apart.
    """

    def __init__(self, boundaries: Boundaries, shortest: int) -> None:
        self.boundaries, self.shortest = boundaries, shortest
        self._edits, self._seen = -1, 0

    def __len__(self) -> int:
        return self._last - self._first + len(self._growing)

    def catch_up(self, storage: Storage) -> None:
        oldest, clock, lanes = storage._oldest, storage._clock, np.arange(storage._width)
        if (self._edits, self._seen) == (storage._edits, clock):
            return
        if self._edits != storage._edits or self._seen <= oldest:
            self._ended = np.zeros((3, 0), np.int64)  # lane, start and stop
            self._first = self._last = 0
            self._open, self._seen = np.full(len(lanes), oldest), oldest
        self._edits = -1  # until the scan is through
        for start, stop in storage._spans(self._seen):
            times = np.arange(start, stop)[:, None]
            begins = self.boundaries.begins(storage, times, lanes)
            starts = np.maximum.accumulate(np.vstack([self._open, np.where(begins, times, 0)]))
            step, lane = np.nonzero(begins & (times - starts[:-1] >= self.shortest))
            self._add(np.stack([lane, starts[step, lane], start + step]))
            self._open = starts[-1]
        stops = self._ended[2, self._first : self._last]
        self._first += int(stops.searchsorted(oldest + self.shortest))
        self._growing = np.flatnonzero(clock - np.maximum(self._open, oldest) >= self.shortest)
        self._edits, self._seen, self._oldest = storage._edits, clock, oldest

    def at(self, ranks: np.ndarray) -> np.ndarray:
        """Returns the lane, the first time and the time after the last, of some trajectories."""
        found, places = np.empty((3, len(ranks)), np.int64), ranks + self._first
        ended = places < self._last
        found[:, ended] = self._ended[:, places[ended]]
        if not ended.all():
            lanes = self._growing[places[~ended] - self._last]
            found[:, ~ended] = lanes, self._open[lanes], np.full(len(lanes), self._seen)
        np.maximum(found[1], self._oldest, out=found[1])
        return found

    def _add(self, new: np.ndarray) -> None:
        count = new.shape[1]
        if self._last + count > self._ended.shape[1]:
            kept = self._ended[:, self._first : self._last]
            self._first, self._last = 0, kept.shape[1]
            self._ended = np.empty((3, (self._last + count) * 3 // 2), np.int64)
            self._ended[:, : self._last] = kept
        self._ended[:, self._last : self._last + count] = new
        self._last += count
