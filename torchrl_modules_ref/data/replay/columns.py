"""Storages that keep one tensor for each entry."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, is_tensor_collection
from torch import Tensor

from torchrl_modules_ref._core.keys import key_path
from torchrl_modules_ref._core.trees import (
    Leaves,
    Node,
    Path,
    label,
    leaf_nodes,
    object_array,
    put_together,
    take_apart,
)
from torchrl_modules_ref.data.replay.layout import batch_of, conform, stacked
from torchrl_modules_ref.data.replay.storage import Storage
from torchrl_modules_ref.data.specs.base import Device, as_device


class TensorStorage(Storage):
    """Uses tensors that you already have, such as a dataset, in place. It starts full.

    Args:
        storage: A tensordict, a tensor, or dictionaries and tuples of tensors. It is copied only if
            it is on another device, or if its first ``ndim`` dimensions cannot be viewed as one.
        max_size: The number of items, as a check.
        device: Where to keep them. ``"auto"`` leaves them where they are.
        ndim: How many leading dimensions count the items. The first is time.
        compilable: A speed hint without effect.

    Examples:
        >>> import torch
        >>> from torchrl_modules_ref.data import ReplayBuffer, TensorStorage
        >>> data = torch.tensor([10, 20, 30])
        >>> buffer = ReplayBuffer(storage=TensorStorage(data))
        >>> len(buffer), buffer.add(torch.tensor(40)), data
        (3, 0, tensor([40, 20, 30]))
    """

    device: Any
    _columns: Leaves
    _node: Node | None = None
    _is_given = True

    def __init__(
        self,
        storage: Any,
        max_size: int | None = None,
        *,
        device: Device = "cpu",
        ndim: int = 1,
        compilable: bool = False,
    ) -> None:
        node, leaves = _taken_apart(storage, ndim)
        size = math.prod(batch := batch_of(leaves, ndim))
        if max_size not in (None, size):
            raise ValueError(f"max_size={max_size}, but the data has {size} items.")
        self._start(size, ndim, device)
        self.device = self._device_for(leaves)
        self._node, self._lanes, self._rows, self._clock = node, batch[1:], batch[0], batch[0]
        self._columns = {path: self._placed(leaf) for path, leaf in _flat(leaves, ndim).items()}

    def _start(self, max_size: int, ndim: int, device: Device) -> None:
        super().__init__(max_size, ndim)
        self.device = device if device == "auto" else as_device(device)
        self._columns = {}

    def _device_for(self, leaves: Leaves) -> torch.device:
        found = (leaf.device for leaf in leaves.values() if isinstance(leaf, Tensor))
        return next(found, torch.device("cpu")) if self.device == "auto" else self.device

    def _placed(self, leaf: Any) -> Any:
        return leaf.to(self.device) if isinstance(leaf, Tensor) else leaf

    def _allocate(self, node: Node, size: int, device: torch.device) -> dict[str, Any]:
        """Returns the attributes that hold new columns of ``size`` slots."""
        with torch.inference_mode(False):
            columns = {
                path: torch.empty(size, *shape, dtype=dtype, device=device)
                if kind == "tensor"
                else np.empty((size, *shape), object)
                for path, (kind, shape, dtype) in leaf_nodes(node)
            }
        return {"_columns": columns}

    def _reserve(self, attributes: dict[str, Any], slots: int) -> None:
        """Makes sure that the first slots can be written."""

    def _laid_out(self, node: Node, lanes: tuple[int, ...], leaves: Leaves) -> dict[str, Any]:
        width, device = math.prod(lanes), self._device_for(leaves)
        if not width:
            raise ValueError(f"The rows have the shape {list(lanes)}, which holds no item.")
        rows = -(-self.max_size // width)
        layout = {"_node": node, "_lanes": lanes, "_rows": rows, "device": device}
        return layout | self._allocate(node, rows * width, device)

    def _append(self, data: Any, batched: bool) -> int:
        dims = self.ndim - (not batched)
        if batched and isinstance(data, list | range):
            if not data:
                return 0
            node, leaves = stacked(data, dims - 1, self._node)
        else:
            node, leaves = _taken_apart(data, dims)
        batch = batch_of(leaves, dims)
        count, lanes = (batch[0], batch[1:]) if batched else (1, batch)
        if self._node is None:
            if not count:
                return 0
            self._adopt(self._laid_out(node, lanes, leaves))
        elif lanes != self._lanes:
            raise ValueError(
                f"The storage has rows of {list(self._lanes)} items, but got rows of {list(lanes)}. "
                "Check dim_extend, which says where time is."
            )
        leaves = _flat(conform(node, leaves, self._node or node), dims)
        width, rows = self._width, self._rows
        self._reserve(vars(self), min(self._clock + count, rows) * width)
        # Everything that can fail comes before the first change.
        leaves = {path: self._readable(path, leaf) for path, leaf in leaves.items()}
        self._settle()
        done = max(count - rows, 0)  # rows that this very batch would overwrite
        while done < count:
            first = (self._clock + done) % rows
            size = min(count - done, rows - first)
            target = slice(first * width, (first + size) * width)
            for path, leaf in leaves.items():
                part = leaf if size == count else leaf[done * width : (done + size) * width]
                self._columns[path][target] = part
            done += size
        self._clock += count
        return count

    def _readable(self, path: Path, leaf: Any) -> Any:
        """Returns a leaf that a copy into its column cannot fail on."""
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf.layout != torch.strided:
            raise ValueError(
                f"{label(path)} is {leaf.layout}. Make it dense, or use a ListStorage."
            )
        if leaf.device != self.device:
            return leaf.to(self.device)
        if self._is_given:  # only then can the caller have a view of a column
            return leaf.clone()
        return leaf

    def _read(self, slots: Tensor) -> Any:
        if self._node is None:
            raise IndexError("Nothing has been written to the storage yet.")
        if slots.ndim == 1 and self.device.type == "cpu":
            leaves = {
                path: x.index_select(0, slots) if isinstance(x, Tensor) else x[slots.numpy()]
                for path, x in self._columns.items()
            }
        else:
            moved = slots.to(self.device)
            leaves = {
                path: _rows(x, moved if isinstance(x, Tensor) else slots)
                for path, x in self._columns.items()
            }
        return put_together(self._node, leaves, slots.shape, self.device)

    def _replace(self, slots: Tensor, data: Any) -> None:
        node, leaves = _taken_apart(data, slots.ndim)
        self._overwrite(slots, conform(node, leaves, self._node or node))

    def _replace_entry(self, key: NestedKey, slots: Tensor, value: Any) -> None:
        if (stored := self._node_at(key)) is None:
            raise KeyError(f"The stored items lack {key!r}. The first write fixes the keys.")
        leaves = conform(*_taken_apart(value, slots.ndim), stored)
        self._overwrite(slots, {(*key_path(key), *path): x for path, x in leaves.items()})

    def _overwrite(self, slots: Tensor, leaves: Leaves) -> None:
        if (batch := batch_of(leaves, slots.ndim)) != slots.shape:
            raise ValueError(f"The index picks {list(slots.shape)} items, but got {list(batch)}.")
        leaves = {path: self._readable(path, x) for path, x in _flat(leaves, slots.ndim).items()}
        self._adopt({})
        slots = slots.flatten()
        for path, leaf in leaves.items():
            self._columns[path][slots if isinstance(leaf, Tensor) else slots.numpy()] = leaf

    @property
    def _item_dims(self) -> int:
        return len(self._node[1]) if self._node and isinstance(self._node[2], dict) else 0

    def _node_at(self, key: NestedKey) -> Node | None:
        node = self._node
        for name in key_path(key):
            node = node[2].get(name) if node and isinstance(node[2], dict) else None
        return node

    def _entry(self, key: NestedKey, slots: Tensor) -> Any:
        if (node := self._node_at(key)) is None:
            return None
        path = key_path(key)
        leaves = {place: _rows(self._columns[place], slots) for place, _ in leaf_nodes(node, path)}
        return put_together(node, leaves, slots.shape, self.device, path)

    def _state(self, copy: bool) -> dict[str, Any]:
        parts = {path: column[: len(self)] for path, column in self._columns.items()}
        columns = {
            path: list(x.flat) if isinstance(x, np.ndarray) else x.clone() if copy else x
            for path, x in parts.items()
        }
        layout = {"lanes": self._lanes, "layout": self._node, "columns": columns}
        return super()._state(copy) | layout

    def _restored(self, state: Mapping[str, Any]) -> dict[str, Any]:
        if "columns" not in state:
            raise ValueError("The saved storage is a list. Load it into a ListStorage.")
        node, lanes = state["layout"], tuple(state["lanes"])
        width = max(math.prod(lanes), 1)
        if -(-state["max_size"] // width) == -(-self.max_size // width):
            state = {**state, "max_size": self.max_size}
        attributes = super()._restored(state)
        if node is None:
            return attributes | {"_clock": 0}
        size, leaves = min(state["clock"], -(-self.max_size // width)) * width, {}
        for path, (kind, shape, dtype) in leaf_nodes(node):
            leaf = state["columns"][path]
            if kind == "object":
                leaf = object_array(leaf, (size, *shape))
            elif (leaf.shape, leaf.dtype) != ((size, *shape), dtype):
                raise ValueError(f"The saved column {label(path)} does not fit the saved layout.")
            leaves[path] = leaf
        if self._is_given:
            if lanes != self._lanes:
                raise ValueError(
                    f"The saved rows have {list(lanes)} items, not {list(self._lanes)}."
                )
            return attributes | {"_pending": conform(node, leaves, self._node or node)}
        attributes |= self._laid_out(node, lanes, leaves)
        self._reserve(attributes, size)
        _fill(attributes["_columns"], leaves)
        return attributes

    def _adopt(self, attributes: dict[str, Any]) -> None:
        super()._adopt(attributes)
        _fill(self._columns, vars(self).pop("_pending", {}))  # given tensors are written in place


class LazyTensorStorage(TensorStorage):
    """Keeps one tensor for each entry, which it makes at the first write.

    That write fixes the keys, shapes and dtypes. A later one that differs is refused, unless only
    its dtypes do and a cast changes no value. Strings and other objects are kept beside the tensors.

    Args:
        max_size: The most items to keep, rounded up to whole rows.
        device: Where to keep them. ``"auto"`` takes the device of the first write.
        ndim: How many batch dimensions count the items. With 2, batches of ``[envs, time]`` are
            joined along time, so that each environment's steps stay in order.
        compilable: A speed hint without effect.
        consolidated: A speed hint without effect.

    Examples:
        >>> import torch
        >>> from torchrl_modules_ref.data import LazyTensorStorage, ReplayBuffer
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100, ndim=2))
        >>> _ = buffer.extend(torch.tensor([[1, 2], [10, 20]]))
        >>> _ = buffer.extend(torch.tensor([[3], [30]]))
        >>> len(buffer), buffer[:].tolist()
        (6, [[1, 2, 3], [10, 20, 30]])
    """

    _is_given = False

    def __init__(
        self,
        max_size: int,
        *,
        device: Device = "cpu",
        ndim: int = 1,
        compilable: bool = False,
        consolidated: bool = False,
    ) -> None:
        self._start(max_size, ndim, device)


def _taken_apart(data: Any, dims: int) -> tuple[Node, Leaves]:
    if is_tensor_collection(data) and data.ndim < dims:
        raise ValueError(
            f"The data needs {dims} batch dimension(s), but its batch_size is {list(data.batch_size)}. "
            "Set batch_size, or write one item with add()."
        )
    return take_apart(data, dims)


def _flat(leaves: Leaves, dims: int) -> Leaves:
    if dims == 1:
        return leaves
    return {k: x.reshape(math.prod(x.shape[:dims]), *x.shape[dims:]) for k, x in leaves.items()}


def _rows(column: Any, slots: Tensor) -> Any:
    if isinstance(column, Tensor):
        rows = column.index_select(0, slots.flatten().to(column.device))
    else:
        rows = column[slots.flatten().numpy()]
    return rows.reshape((*slots.shape, *column.shape[1:]))


def _fill(columns: Leaves, leaves: Leaves) -> None:
    for path, leaf in leaves.items():
        columns[path][: len(leaf)] = leaf
