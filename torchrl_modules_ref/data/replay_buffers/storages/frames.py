"""The storage for stacks of frames."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey
from torch import Tensor

from torchrl_modules_ref._core.checks import check_format, check_positive_int
from torchrl_modules_ref._core.keys import as_keys, key_path
from torchrl_modules_ref._core.trees import Leaves, Node, Path, label, leaf_nodes
from torchrl_modules_ref.data.replay_buffers.storages.columns import LazyTensorStorage
from torchrl_modules_ref.data.replay_buffers.storages.frame_pool import FrameColumn, FramePool

FORMAT, VERSION = "frames", 1
# A pool grows by this share of the storage's size, which is also the most that it has to spare.
BLOCKS = 128
# No image is as narrow as this, so such a last dimension holds channels.
MOST_CHANNELS = 16


class LazyFrameStorage(LazyTensorStorage):
    """A :class:`LazyTensorStorage` that keeps each frame of stacked images once.

    With stacks of four, a frame is in eight entries: the observations of four steps, and the next
    observations of four. This storage finds equal frames by their bytes, so you write whole stacks, in
    any order, and read the same stacks back. A million steps of an Atari game take 7 GB, and not 56.
    The frames stay in the CPU's memory: move the samples.

    Args:
        max_size: The most items to keep, rounded up to whole rows.
        keys: The stacks, each of which may be under ``"next"`` too. Defaults to ``["pixels"]``.
        frame_dims: How many of their last dimensions make a frame. The default suits
            ``[frames, height, width]``, and 3 suits ``[frames, height, width, channels]``.
        ndim: How many batch dimensions count the items.

    Examples:
        Ten steps have 80 frames in their stacks, of which 14 differ.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.data import LazyFrameStorage, ReplayBuffer
        >>> film = torch.randint(256, (14, 84, 84), dtype=torch.uint8)
        >>> stacks = torch.stack([film[t : t + 4] for t in range(11)])
        >>> steps = TensorDict(pixels=stacks[:-1], batch_size=10)
        >>> steps["next", "pixels"] = stacks[1:]
        >>> buffer = ReplayBuffer(storage=LazyFrameStorage(1000))
        >>> _ = buffer.extend(steps)
        >>> buffer.storage.frame_count, buffer[:]["next", "pixels"].equal(stacks[1:])
        (14, True)
    """

    def __init__(
        self,
        max_size: int,
        keys: NestedKey | list[NestedKey] | None = None,
        *,
        frame_dims: int = 2,
        ndim: int = 1,
    ) -> None:
        super().__init__(max_size, ndim=ndim)
        self._paths = [key_path(key) for key in as_keys("pixels" if keys is None else keys, "keys")]
        self._frame_dims = check_positive_int("frame_dims", frame_dims)

    @property
    def frame_count(self) -> int:
        """How many frames the stored items take."""
        with self._reading():
            numbers: dict[FramePool, list[np.ndarray]] = {}
            for column in _stacks(self._columns).values():
                numbers.setdefault(column.pool, []).append(column.numbers[: len(self)].ravel())
            return sum(len(np.unique(np.concatenate(each))) for each in numbers.values())

    @property
    def _storage(self) -> Any:
        raise TypeError("A LazyFrameStorage has no tensor of its stacks. Index it to read a copy.")

    def _arrays_for(self, items: int) -> None:
        return None

    def _allocate(self, node: Node, size: int, device: torch.device) -> dict[str, Any]:
        leaves, pools, stacks = dict(leaf_nodes(node)), dict[int, FramePool](), {}
        for path in self._paths:
            if not (present := [x for x in (path, ("next", *path)) if x in leaves]):
                raise KeyError(f"The data lacks {label(path)}. Name its stacks of frames in keys.")
            for place in present:
                _, shape, dtype = leaves[place]
                stack, frame = self._split(place, leaves[place][0], shape)
                width = math.prod(frame) * dtype.itemsize
                pool = pools.setdefault(width, FramePool(width, -(-size // BLOCKS)))
                stacks[place] = FrameColumn(pool, size, stack, frame, dtype)
        others = {path: leaf for path, leaf in leaves.items() if path not in stacks}
        columns = self._empty_columns(others.items(), size, device) | stacks
        return {"_columns": {path: columns[path] for path in leaves}}

    def _split(self, path: Path, kind: str, shape: Any) -> tuple[Any, Any]:
        """Returns the shape of a stack, and that of a frame."""
        dims = self._frame_dims
        if kind != "tensor" or len(shape) < dims or not math.prod(shape):
            raise ValueError(
                f"{label(path)} must be a tensor with frames of {dims} dimensions, but each item has "
                f"a {kind} of shape {list(shape)}. Correct keys or frame_dims."
            )
        if dims == 2 and len(shape) > 2 and shape[-1] <= MOST_CHANNELS < shape[-3]:
            raise ValueError(
                f"{label(path)} has the shape {list(shape)}, with its channels last. Stack the frames "
                "along a dimension before the height, and for colours last pass frame_dims=3."
            )
        return shape[:-dims], shape[-dims:]

    def _saved_columns(self, copy: bool) -> dict[str, Any]:
        stacks = _stacks(self._columns)
        state = self._saved({k: x for k, x in self._columns.items() if k not in stacks}, copy)
        saved, pools = state["columns"], {x.pool.frame_bytes: x.pool for x in stacks.values()}
        for path, column in stacks.items():
            saved[path] = torch.from_numpy(column.numbers[: len(self)].copy())
        # Among the columns, a checkpoint's blocks are mapped, and not read whole.
        for width, pool in pools.items():
            for place, block in enumerate(pool.blocks):
                saved[f"frames {width} {place}"] = torch.from_numpy(block.copy() if copy else block)
        blocks = {width: (len(pool.blocks), pool.block_size) for width, pool in pools.items()}
        frames = {"format": FORMAT, "version": VERSION, "paths": list(stacks), "blocks": blocks}
        return state | {"frames": frames | {"frame_dims": self._frame_dims}}

    def _restored(self, state: Mapping[str, Any]) -> dict[str, Any]:
        if "frames" not in state:  # whole stacks, which are written as any others
            return super()._restored(state)
        frames, saved = state["frames"], state["columns"]
        check_format(frames, FORMAT, VERSION)
        rest = {key: value for key, value in state.items() if key != "frames"}
        attributes = self._restored_without(rest, frames["paths"])
        stacks = _stacks(attributes.get("_columns", {}))
        if stacks and (set(stacks), self._frame_dims) != ({*frames["paths"]}, frames["frame_dims"]):
            raise ValueError(
                f"The saved stacks are {', '.join(map(label, frames['paths']))}, with "
                f"frame_dims={frames['frame_dims']}. Make the storage with the same."
            )
        for path, column in stacks.items():
            count, column.pool.block_size = frames["blocks"][column.pool.frame_bytes]
            rows = column.numbers[: attributes["_clock"] * attributes["_width"]]
            numbers: Tensor = saved[path].cpu()
            is_known = (numbers >= 0) & (numbers < count * column.pool.block_size)
            if numbers.shape != rows.shape or not is_known.all():
                raise ValueError(f"The saved column {label(path)} does not fit the saved frames.")
            rows[:] = numbers.numpy()
        for width, pool in {x.pool.frame_bytes: x.pool for x in stacks.values()}.items():
            blocks = [
                saved[f"frames {width} {place}"] for place in range(frames["blocks"][width][0])
            ]
            if any((x.shape, x.dtype) != ((pool.block_size, width), torch.uint8) for x in blocks):
                raise ValueError("The saved frames do not fit the saved layout.")
            pool.adopt(blocks)
        return attributes


def _stacks(columns: Leaves) -> dict[Path, FrameColumn]:
    return {path: x for path, x in columns.items() if isinstance(x, FrameColumn)}
