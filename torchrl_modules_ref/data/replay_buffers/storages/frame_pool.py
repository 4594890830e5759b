"""Keeps each distinct frame once, and gives it a number."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

UNWRITTEN = -1


class FramePool:
    """Frames of one size, as bytes, in blocks that are added as they are needed.

    A frame is free once no column has its number, and that is looked up only when room runs out. So
    there are no counts of references, which an interrupted write could leave wrong.
    """

    def __init__(self, frame_bytes: int, block_size: int) -> None:
        self.frame_bytes, self.block_size = frame_bytes, block_size
        self.blocks: list[np.ndarray] = []
        self.users: list[np.ndarray] = []  # the numbers of each column
        self.free: list[int] = []
        self.by_checksum: dict[int, int] = {}

    def __getitem__(self, number: int) -> np.ndarray:
        block, row = divmod(number, self.block_size)
        return self.blocks[block][row]

    def number_of(self, frame: np.ndarray) -> int:
        """Finds or stores a frame. Its number must be in a column before the next call."""
        number = self.by_checksum.get(checksum := zlib.crc32(frame.data))
        if number is None or self[number].tobytes() != frame.tobytes():
            if not self.free:
                self._make_room()
            self[number := self.free.pop()][:] = frame
            self.by_checksum[checksum] = number
        return number

    def adopt(self, blocks: Sequence[Tensor]) -> None:
        """Takes copies of saved blocks, to which the columns already refer."""
        self.blocks = [block.numpy(force=True).copy() for block in blocks]
        used = np.flatnonzero(self._used()).tolist()
        self.by_checksum = {zlib.crc32(self[number].data): number for number in used}

    def _used(self) -> np.ndarray:
        used = np.zeros(len(self.blocks) * self.block_size + 1, bool)
        for numbers in self.users:
            used[numbers] = True
        return used[:UNWRITTEN]

    def _make_room(self) -> None:
        used = self._used()
        if len(free := np.flatnonzero(~used)):
            self.by_checksum = {key: n for key, n in self.by_checksum.items() if used[n]}
        if 2 * len(free) < self.block_size:  # or else we would soon have to look again
            self.blocks.append(np.zeros((self.block_size, self.frame_bytes), np.uint8))
            free = np.append(free, len(used) + np.arange(self.block_size))
        self.free = free[::-1].tolist()


class FrameColumn:
    """Stands in for a tensor ``[slots, *stack, *frame]``, and holds only its frames' numbers."""

    def __init__(
        self, pool: FramePool, slots: int, stack: Sequence[int], frame: Sequence[int], dtype: Any
    ) -> None:
        self.pool, self.shape, self.dtype = pool, (slots, *stack, *frame), dtype
        self.numbers = np.full((slots, math.prod(stack)), UNWRITTEN, np.int32)
        pool.users.append(self.numbers)

    def __getitem__(self, slots: slice | np.ndarray) -> Tensor:
        numbers = self.numbers[slots]
        frames = np.empty((numbers.size, self.pool.frame_bytes), np.uint8)
        for place, number in enumerate(numbers.ravel().tolist()):
            frames[place] = self.pool[number]
        flat = torch.from_numpy(frames.ravel()) if frames.size else torch.empty(0, dtype=self.dtype)
        return flat.view(self.dtype).view(len(numbers), *self.shape[1:])

    def __setitem__(self, slots: slice | Tensor, stacks: Tensor) -> None:
        rows = range(len(self.numbers))[slots] if isinstance(slots, slice) else slots.tolist()
        for row, stack in zip(rows, stacks.detach(), strict=True):
            frames = stack.contiguous().view(-1).view(torch.uint8).numpy(force=True)
            for place, frame in enumerate(frames.reshape(-1, self.pool.frame_bytes)):
                self.numbers[row, place] = self.pool.number_of(frame)
