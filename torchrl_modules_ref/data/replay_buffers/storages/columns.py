"""Storages that keep one tensor for each entry."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, is_tensor_collection
from torch import Tensor

from torchrl_modules_ref._core.compat.tracing import is_traced, write_count
from torchrl_modules_ref._core.keys import key_path
from torchrl_modules_ref._core.provenance import is_ours
from torchrl_modules_ref._core.shortcuts import shortcuts
from torchrl_modules_ref._core.trees import (
    Leaves,
    Node,
    Path,
    label,
    leaf_nodes,
    node_at,
    object_array,
    put_together,
    take_apart,
)
from torchrl_modules_ref.data.replay_buffers.indexing import last_of_each
from torchrl_modules_ref.data.replay_buffers.interrupts import whole
from torchrl_modules_ref.data.replay_buffers.labels import CPU
from torchrl_modules_ref.data.replay_buffers.layout import batch_of, conform, stacked
from torchrl_modules_ref.data.replay_buffers.ring import Storage
from torchrl_modules_ref.data.replay_buffers.storages.arrays import Arrays
from torchrl_modules_ref.data.tensor_specs.base import Device, as_device

# torch cannot index these dtypes, so their bits are moved as those of another.
SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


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
    _arrays: Arrays | None = None  # made from the columns when first needed
    _is_given = True
    _is_exposed = False  # whether `_storage` has handed out the columns
    _own_writes: Mapping[Path, int] = {}  # how much of each given tensor's version is our doing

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
        self._width = math.prod(self._lanes)
        self._columns = {path: self._placed(leaf) for path, leaf in _flat(leaves, ndim).items()}

    @property
    def initialized(self) -> bool:
        """Whether the keys, shapes and dtypes are fixed."""
        return self._node is not None

    def flatten(self) -> Storage:
        """Returns a storage of the same items with one dimension: this one, or else a copy."""
        if self.ndim == 1:
            return self
        with self._reading():
            return TensorStorage(self._fetch(torch.arange(len(self))), device=self.device)

    @property
    def _storage(self) -> Any:
        """The stored rows, not copied. Scripts for TorchRL read them under this name."""
        if self._node is None:
            return None
        self._is_exposed, shape, size = True, self.shape, len(self)
        leaves = {k: x[:size].reshape(*shape, *x.shape[1:]) for k, x in self._columns.items()}
        rows = put_together(self._node, leaves, shape, self.device)
        return rows.lock_() if is_tensor_collection(rows) else rows  # a new entry would be lost

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_arrays": None}

    def _start(self, max_size: int, ndim: int, device: Device) -> None:
        self._begin(max_size, ndim)
        self.device = device if device == "auto" else as_device(device)
        self._columns = {}

    def _device_for(self, leaves: Leaves) -> torch.device:
        found = (leaf.device for leaf in leaves.values() if isinstance(leaf, Tensor))
        return next(found, torch.device("cpu")) if self.device == "auto" else self.device

    def _placed(self, leaf: Any) -> Any:
        return leaf.to(self.device) if isinstance(leaf, Tensor) else leaf

    def _allocate(self, node: Node, size: int, device: torch.device) -> dict[str, Any]:
        """Returns the attributes that hold new columns of ``size`` slots."""
        return {"_columns": self._empty_columns(leaf_nodes(node), size, device)}

    @staticmethod
    def _empty_columns(
        leaves: Iterable[tuple[Path, Node]], size: int, device: torch.device
    ) -> Leaves:
        with torch.inference_mode(False):
            return {
                path: torch.empty(size, *shape, dtype=dtype, device=device)
                if kind == "tensor"
                else np.empty((size, *shape), object)
                for path, (kind, shape, dtype) in leaves
            }

    def _reserve(self, attributes: dict[str, Any], slots: int) -> None:
        """Makes sure that the first slots can be written."""

    def _laid_out(self, node: Node, lanes: tuple[int, ...], leaves: Leaves) -> dict[str, Any]:
        width, device = math.prod(lanes), self._device_for(leaves)
        if not width:
            raise ValueError(f"The rows have the shape {list(lanes)}, which holds no item.")
        rows = -(-self.max_size // width)
        layout = {"_node": node, "_lanes": lanes, "_width": width, "_rows": rows, "device": device}
        return layout | {"_arrays": None} | self._allocate(node, rows * width, device)

    def _arrays_for(self, items: int) -> Arrays | None:
        """Returns the columns as arrays, for a few items of tensordicts in our own CPU memory."""
        if not (shortcuts.small_batches and self._node and self._node[0] == "tensordict"):
            return None
        if self._is_given or self.device != CPU or is_traced():
            return None
        if (arrays := self._arrays) is None or not arrays.are_current():
            arrays = self._arrays = Arrays(self._columns)
        return arrays if items <= arrays.most else None

    def _push(self, data: Any, batched: bool) -> None:
        if self._node and type(data) is TensorDict:
            count = data.batch_size[0] if batched and data.batch_size else 1
            batch = (count, *self._lanes) if batched else self._lanes
            arrays = self._arrays_for(count * self._width)
            if arrays and (leaves := arrays.leaves_of(data, self._node, batch)):
                self._reserve(vars(self), min(self._clock + count, self._rows) * self._width)
                self._settle()
                leaves = _flat(leaves, len(batch)) if self._lanes else leaves
                return whole(self._store, arrays.write, leaves, count, self._clock)
        return self._conform_and_push(data, batched)

    def _conform_and_push(self, data: Any, batched: bool) -> None:
        dims = self.ndim - (not batched)
        if batched and isinstance(data, list | range):
            if not data:
                return
            node, leaves = stacked(data, dims - 1, self._node)
        else:
            node, leaves = _taken_apart(data, dims, self._node)
        batch = batch_of(leaves, dims)
        count, lanes = (batch[0], batch[1:]) if batched else (1, batch)
        if self._node is None and not count:
            return
        if self._node and lanes != self._lanes:
            raise ValueError(
                f"The storage has rows of {list(self._lanes)} items, but got rows of {list(lanes)}. "
                "Check dim_extend, which says where time is."
            )
        layout = vars(self) if self._node else self._laid_out(node, lanes, leaves)
        leaves = conform(node, leaves, layout["_node"])
        leaves = self._readable(_flat(leaves, dims), layout["device"])
        self._reserve(layout, min(self._clock + count, layout["_rows"]) * layout["_width"])
        if self._node is None:
            self._adopt(layout)
        elif self._is_given:
            self._rehearse(leaves)
        self._settle()
        whole(self._store, self._write, leaves, count, self._clock)

    def _store(self, write: Callable[..., None], leaves: Leaves, count: int, clock: int) -> None:
        width, rows = self._width, self._rows
        done = max(count - rows, 0)  # rows that this very batch would overwrite
        while done < count:
            first = (clock + done) % rows
            size = min(count - done, rows - first)
            part = slice(done * width, (done + size) * width)
            parts = leaves if size == count else {path: x[part] for path, x in leaves.items()}
            write(parts, slice(first * width, (first + size) * width))
            done += size
        self._clock = clock + count

    def _write(self, leaves: Leaves, slots: slice | Tensor) -> None:
        columns, before = self._columns, self._versions() if self._is_given else None
        for path, leaf in leaves.items():
            if isinstance(slots, slice):
                columns[path][slots] = leaf
            elif isinstance(leaf, np.ndarray):
                columns[path][slots.numpy()] = leaf
            else:
                signed = SIGNED.get(leaf.dtype)
                column = columns[path].view(signed) if signed else columns[path]
                column[slots] = leaf.view(signed) if signed else leaf
        if before:
            self._own_writes = {
                path: self._own_writes.get(path, 0) + version - before[path]
                for path, version in self._versions().items()
            }

    def _rehearse(self, leaves: Leaves, slots: Tensor | None = None) -> None:
        """Writes some rows onto themselves, so that a column which refuses does so before a change."""
        self._settle()
        rows = torch.arange(min(self._rows * self._width, 2)) if slots is None else slots[:1]
        same = {path: _rows(self._columns[path], rows) for path in leaves}
        self._write(same, slice(len(rows)) if slots is None else rows)

    def _readable(self, leaves: Leaves, device: torch.device) -> Leaves:
        """Returns leaves that a copy into their columns cannot fail on."""
        leaves = dict(leaves)
        for path, leaf in leaves.items():
            if not isinstance(leaf, Tensor):
                continue
            if leaf.layout != torch.strided:
                raise ValueError(
                    f"{label(path)} is {leaf.layout}. Make it dense, or use a ListStorage."
                )
            # A subclass runs code of its own, and the caller may have a view of a given column.
            if type(leaf) is not Tensor or self._is_given or leaf.device != device:
                copy = torch.empty(leaf.shape, dtype=leaf.dtype, device=device)
                copy.copy_(leaf)
                leaves[path] = copy
        return leaves

    def _read(self, slots: Tensor) -> Any:
        if self._node is None:
            raise IndexError("Nothing has been written to the storage yet.")
        if slots.ndim and slots.dtype is torch.long and (arrays := self._arrays_for(slots.numel())):
            leaves = arrays.read(slots)
        else:
            moved = slots if self.device.type == "cpu" else slots.to(self.device)
            leaves = {
                path: _rows(x, moved if isinstance(x, Tensor) else slots)
                for path, x in self._columns.items()
            }
        return put_together(self._node, leaves, slots.shape, self.device)

    def _replacement(self, slots: Tensor, data: Any) -> Callable[[], None]:
        lists_items = isinstance(data, list) and len(data) > 0 and slots.ndim > 0
        if lists_items and self._node and self._node[0] != "list":
            node, leaves = stacked(data, slots.ndim - 1, self._node)
        else:
            node, leaves = _taken_apart(data, slots.ndim, self._node)
        leaves = _flat(_picked(conform(node, leaves, self._node or node), slots), slots.ndim)
        leaves, slots = self._readable(leaves, self.device), slots.flatten()
        # Of the items for one slot, torch may keep another in each column.
        if len(slots) > 1 and len(lasts := torch.from_numpy(last_of_each(slots))) < len(slots):
            leaves, slots = {path: _rows(x, lasts) for path, x in leaves.items()}, slots[lasts]
        return self._overwriting(slots, leaves)

    def _replace_entry(self, key: NestedKey, slots: Tensor, value: Any) -> None:
        nobody = np.zeros(0, np.int64)
        if not self._node or (self._may_skip(self.get) and self._may_skip(self.set)):
            leaves = _flat(_as_entry(self._node, key, slots, value), slots.ndim)
            write = self._overwriting(slots.flatten(), self._readable(leaves, self.device))
            return self._edit(write, slots, nobody)
        node, leaves = take_apart(self._fetch(slots), slots.ndim)
        leaves |= _as_entry(node, key, slots, value)
        return self._assign(slots, put_together(node, leaves, slots.shape), nobody)

    def _overwriting(self, slots: Tensor, leaves: Leaves) -> Callable[[], None]:
        self._rehearse(leaves, slots)
        return partial(self._write, leaves, slots)

    @property
    def _is_sealed(self) -> bool:
        return not (self._is_given or self._is_exposed) and is_ours(self.get)

    def _versions(self) -> dict[Path, int]:
        return {path: write_count(x) or 0 for path, x in self._columns.items()}

    def _outside_edits(self, keys: Iterable[NestedKey]) -> int:
        paths = self._columns.keys() & map(key_path, keys) if self._is_given else ()
        return sum((write_count(self._columns[x]) or 0) - self._own_writes.get(x, 0) for x in paths)

    @property
    def _item_dims(self) -> int:
        return len(self._node[1]) if self._node and isinstance(self._node[2], dict) else 0

    def _column(self, key: NestedKey, slots: Tensor) -> Any:
        if (node := node_at(self._node, path := key_path(key))) is None:
            return None
        leaves = {place: _rows(self._columns[place], slots) for place, _ in leaf_nodes(node, path)}
        return put_together(node, leaves, slots.shape, self.device, path)

    def _state(self, copy: bool) -> dict[str, Any]:
        layout = {"lanes": self._lanes, "layout": self._node}
        return super()._state(copy) | layout | self._saved_columns(copy)

    def _saved_columns(self, copy: bool) -> dict[str, Any]:
        return self._saved(self._columns, copy)

    def _saved(self, columns: Leaves, copy: bool) -> dict[str, Any]:
        parts = {path: column[: len(self)] for path, column in columns.items()}
        saved = {
            path: list(x.flat) if isinstance(x, np.ndarray) else x.clone() if copy else x
            for path, x in parts.items()
        }
        return {"columns": saved}

    def _restored(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return self._restored_without(state, ())

    def _restored_without(self, state: Mapping[str, Any], left: Collection[Path]) -> dict[str, Any]:
        """Leaves some columns empty, for a subclass to fill."""
        if "columns" not in state:
            raise ValueError("The saved storage is a list. Load it into a ListStorage.")
        if "frames" in state:
            raise ValueError("The saved storage has frames. Load it into a LazyFrameStorage.")
        node, lanes = state["layout"], tuple(state["lanes"])
        width = max(math.prod(lanes), 1)
        if -(-state["max_size"] // width) == -(-self.max_size // width):
            state = {**state, "max_size": self.max_size}
        attributes = super()._restored(state)
        if node is None:
            return attributes | {"_clock": 0}
        size, leaves = min(state["clock"], -(-self.max_size // width)) * width, {}
        for path, (kind, shape, dtype) in leaf_nodes(node):
            if path in left:
                continue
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
            self._rehearse(leaves := conform(node, leaves, self._node or node))
            return attributes | {"_pending": leaves}
        attributes |= self._laid_out(node, lanes, leaves)
        self._reserve(attributes, size)
        for path, leaf in leaves.items():
            attributes["_columns"][path][:size] = leaf
        return attributes

    def _adopt(self, attributes: dict[str, Any]) -> None:
        attributes, adopt = {"_edits": self._edits + 1} | attributes, super()._adopt
        pending = attributes.pop("_pending", {})  # given tensors are written in place

        def change() -> None:
            adopt(attributes)
            self._write(pending, slice(len(self)))

        whole(change)

    def _undoing(self) -> Callable[[], None]:
        undo, given = super()._undoing(), self._columns.items() if self._is_given else ()
        rows = {path: x.clone() if isinstance(x, Tensor) else x.copy() for path, x in given}
        life = self._life

        def change() -> None:
            if self._life != life:
                self._write(rows, slice(None))
            undo()

        return change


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


def _taken_apart(data: Any, dims: int, like: Node | None = None) -> tuple[Node, Leaves]:
    if is_tensor_collection(data) and data.ndim < dims:
        raise ValueError(
            f"The data needs {dims} batch dimension(s), but its batch_size is {list(data.batch_size)}. "
            "Set batch_size, or write one item with add()."
        )
    return take_apart(data, dims, like)


def _picked(leaves: Leaves, slots: Tensor) -> Leaves:
    if (batch := batch_of(leaves, slots.ndim)) != slots.shape:
        raise ValueError(f"The index picks {list(slots.shape)} items, but got {list(batch)}.")
    return leaves


def _as_entry(items: Node | None, key: NestedKey, slots: Tensor, value: Any) -> Leaves:
    """Returns the leaves that a value gives to one entry of some items."""
    if (stored := node_at(items, key_path(key))) is None:
        raise KeyError(f"The stored items lack {key!r}. The first write fixes the keys.")
    leaves = _picked(conform(*_taken_apart(value, slots.ndim, stored), stored), slots)
    return {(*key_path(key), *path): x for path, x in leaves.items()}


def _flat(leaves: Leaves, dims: int) -> Leaves:
    if dims == 1:
        return leaves
    if dims == 0:
        return {k: x[None] for k, x in leaves.items()}
    return {k: x.reshape(math.prod(x.shape[:dims]), *x.shape[dims:]) for k, x in leaves.items()}


def _rows(column: Any, slots: Tensor) -> Any:
    if slots.ndim != 1:
        return _rows(column, slots.flatten()).reshape((*slots.shape, *column.shape[1:]))
    if not isinstance(column, Tensor):
        return column[slots.numpy()]
    if (signed := SIGNED.get(column.dtype)) is not None:
        return _rows(column.view(signed), slots).view(column.dtype)
    return column.index_select(0, slots if column.is_cpu else slots.to(column.device))
