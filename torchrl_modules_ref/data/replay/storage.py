"""The base of the storages, and the one that keeps a list."""

import math
import threading
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, is_tensor_collection
from torch import Tensor

from torchrl_modules_ref._core.checks import check_positive_int
from torchrl_modules_ref._core.compat.entries import stack, unbind
from torchrl_modules_ref._core.keys import key_path
from torchrl_modules_ref._core.trees import from_plain, put_together, take_apart, to_plain
from torchrl_modules_ref.data.replay.layout import batch_of, stacked
from torchrl_modules_ref.data.replay.settings import refusal
from torchrl_modules_ref.data.specs.base import Device

UNLIMITED = 2**62
# The ring of an unlimited storage starts with this many rows, and doubles instead of wrapping.
FIRST_ROWS = 1024


class Storage:
    """A ring of rows. With ``ndim > 1``, a row has an item for each lane, or environment.

    The row that was written at time ``t`` lies at ``t % _rows``, and its item in lane ``l`` has the
    slot ``(t % _rows) * _width + l``. Samplers catch up with ``_clock`` when they are next used, so
    a write need not tell them, and several buffers can share a storage.
    """

    # With the laps of the ring, these two give each slot's generation. Checkpoints keep them.
    _era = 0  # how often the storage has been emptied
    _replacements = np.zeros(0, np.int64)  # how often each of the first slots has been assigned to

    def __init__(self, max_size: int, ndim: int = 1) -> None:
        self.max_size = self._rows = check_positive_int("max_size", max_size)
        self.ndim = check_positive_int("ndim", ndim)
        self._name = uuid.uuid4().hex  # by which a sampler knows it, in a copy too
        self._lanes: tuple[int, ...] = ()
        self._clock = 0  # how many rows have been appended
        self._life = 0  # how often the storage has been emptied or loaded
        self._edits = 0  # how often stored rows have been changed or dropped
        self._make_lock()

    @property
    def shape(self) -> torch.Size:
        """The shape of the stored items, with the dimension that grows first."""
        return torch.Size((min(self._clock, self._rows), *self._lanes))

    def get(self, index: Any) -> Any:
        """Returns the items at an index into :attr:`shape`."""
        with self._lock:
            return self._read(self._slots(index))

    def set(self, cursor: Any, data: object) -> None:
        """Replaces stored items."""
        with self._lock:
            self._replace(slots := self._slots(cursor), data)
            self._supersede(slots.flatten().numpy())

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of the contents, as tensors and plain values."""
        with self._lock:
            return self._state(copy=True)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces the contents. An error leaves them as they were."""
        with self._lock:
            self._adopt(self._restored(state_dict))

    def __len__(self) -> int:
        return min(self._clock, self._rows) * self._width

    def __getitem__(self, index: Any) -> Any:
        return self.get(index)

    def __setitem__(self, index: Any, data: object) -> None:
        self.set(index, data)

    def __iter__(self) -> Iterator[Any]:
        return map(self.get, range(self.shape[0]))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={list(self.shape)}, max_size={self.max_size})"

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("max_size", "ndim") and name in vars(self):
            raise refusal(type(self), name)
        object.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_lock", "_readers")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_lock()

    # What a subclass implements. The caller holds the lock, or is one of `_readers`.

    def _append(self, data: object, batched: bool) -> int:
        """Stores one row or a batch of them, and returns their number."""
        raise NotImplementedError

    def _read(self, slots: Tensor) -> Any:
        raise NotImplementedError

    def _replace(self, slots: Tensor, data: object) -> None:
        raise NotImplementedError

    def _entry(self, key: NestedKey, slots: Tensor) -> Any:
        """Returns one entry of the items in some slots, or ``None`` if they lack it."""
        raise NotImplementedError

    @property
    def _item_dims(self) -> int:
        """How many batch dimensions each item has, if the items are tensordicts."""
        raise NotImplementedError

    def _state(self, copy: bool) -> dict[str, Any]:
        state = {"max_size": self.max_size, "ndim": self.ndim, "clock": self._clock}
        return state | {"era": self._era, "replacements": torch.tensor(self._replacements)}

    def _restored(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Checks a state, and returns the attributes that follow from it."""
        if (state["ndim"], state["max_size"]) != (self.ndim, self.max_size):
            raise ValueError(
                f"The saved storage has max_size={state['max_size']} and ndim={state['ndim']}, but "
                f"this one has {self.max_size} and {self.ndim}. Make it with the same."
            )
        if type(state["clock"]) is not int or state["clock"] < 0:
            raise ValueError(f"The saved storage has had {state['clock']!r} rows written.")
        replacements = np.array(state.get("replacements", torch.zeros(0)).numpy(), np.int64).ravel()
        generations = {"_era": int(state.get("era", 0)), "_replacements": replacements}
        return {"_clock": state["clock"], "_life": self._life + 1} | generations

    # What the subclasses, writers and samplers share.

    @property
    def _width(self) -> int:
        return math.prod(self._lanes)

    @property
    def _oldest(self) -> int:
        return max(self._clock - self._rows, 0)

    def _make_lock(self) -> None:
        self._lock = threading.RLock()
        self._readers: list[Future[Any]] = []  # batches that are being prefetched

    def _settle(self) -> None:
        """Waits for the prefetching threads. Every change to the items begins with this."""
        if self._readers:
            wait(self._readers)
            self._readers.clear()

    def _adopt(self, attributes: dict[str, Any]) -> None:
        self._settle()
        vars(self).update(attributes)
        self._edits += 1

    def _forget_all(self) -> None:
        generations = {"_era": self._era + 1, "_replacements": Storage._replacements}
        self._adopt({"_clock": 0, "_life": self._life + 1} | generations)

    def _generations(self, slots: np.ndarray) -> np.ndarray:
        """Returns a number for each slot, which changes whenever another item takes it."""
        laps = (self._clock - 1 - slots // self._width) // self._rows
        if known := len(self._replacements):
            laps = laps + self._replacements.take(slots, mode="clip") * (slots < known)
        return np.asarray(laps + (self._era << 40))

    def _supersede(self, slots: np.ndarray) -> None:
        """Notes that other items have been assigned to some slots."""
        if (missing := len(self) - len(self._replacements)) > 0:
            room = max(missing, len(self._replacements) // 4)
            self._replacements = np.pad(self._replacements, (0, room))
        self._replacements[slots] += 1

    def _slots_of(self, start: int, stop: int) -> np.ndarray:
        """Returns the slots of the rows that were written in a span of time."""
        first, size = start % self._rows * self._width, self._rows * self._width
        slots = np.arange(first, first + (stop - start) * self._width)
        return slots if first + len(slots) <= size else slots % size

    def _spans(self, start: int) -> Iterator[tuple[int, int]]:
        """Splits the stored rows since ``start`` into spans whose slots take little memory."""
        step = max((1 << 16) // self._width, 1)
        for first in range(max(start, self._oldest), self._clock, step):
            yield first, min(first + step, self._clock)

    def _coordinates(self, slots: np.ndarray) -> tuple[Tensor, ...]:
        parts = np.unravel_index(slots, (self._rows, *self._lanes)) if self._lanes else (slots,)
        return tuple(torch.from_numpy(np.asarray(part)) for part in parts)

    def _slots(self, index: Any, time_dim: int = 0) -> Tensor:
        """Turns an index into slots. The index has the dimension that grows at ``time_dim``."""
        shape = self.shape
        if isinstance(index, tuple) and len(index) == 1:
            (index,) = index
        if isinstance(index, list | range | np.ndarray | np.integer | int):
            index = torch.as_tensor(index) if np.size(index) else torch.zeros(0, dtype=torch.long)
        if isinstance(index, Tensor):
            index = index.cpu()
            if len(shape) == 1 and index.dtype == torch.long and index.numel():
                low, high = (int(x) for x in index.aminmax())
                if low < -shape[0] or high >= shape[0]:
                    wrong = high if high >= shape[0] else low
                    raise IndexError(f"Index {wrong} is out of range for {shape[0]} stored items.")
                return index if low >= 0 else index % shape[0]
        slots: Any = 0
        for dim, size in enumerate(shape):  # expanded, so that no tensor has the storage's size
            steps = torch.arange(size).view(-1, *[1] * (len(shape) - dim - 1)).expand(shape)
            slots = slots * size + steps.transpose(0, time_dim)[index]
        return slots


class ListStorage(Storage):
    """Keeps any Python objects, which need not be alike.

    A sample is stacked if its items allow that, and is otherwise a list. Tensors and tensordicts are
    copied as they are written, and other objects are kept as they are.

    Args:
        max_size: The most items to keep. ``None`` sets no limit, and loads a list of any size.
        compilable: A speed hint without effect.
        device: Where to keep tensors and tensordicts. ``None`` leaves them where they are.

    Examples:
        >>> from torchrl_modules_ref.data import ListStorage, ReplayBuffer
        >>> buffer = ReplayBuffer(storage=ListStorage(3))
        >>> buffer.extend(["a", "b", {"c"}, None])
        tensor([0, 1, 2, 0])
        >>> buffer[:]
        [None, 'b', {'c'}]
    """

    def __init__(
        self, max_size: int | None = None, *, compilable: bool = False, device: Device | None = None
    ) -> None:
        super().__init__(UNLIMITED if max_size is None else max_size)
        self.device = device
        self._items: list[Any] = []
        if max_size is None:
            self._rows = FIRST_ROWS

    def _append(self, data: object, batched: bool) -> int:
        items = self._split(data) if batched else [self._own(data)]
        self._settle()
        if (rows := self._rows_for(self._clock + len(items))) > self._rows:
            self._adopt({"_rows": rows})
        room = self._rows - len(self._items)
        self._items += items[:room]
        for time, item in enumerate(items[room:], self._clock + room):
            self._items[time % self._rows] = item
        self._clock += len(items)
        return len(items)

    def _rows_for(self, count: int) -> int:
        fits = self.max_size < UNLIMITED or count <= self._rows
        return self._rows if fits else 1 << count.bit_length()

    def _own(self, item: Any) -> Any:
        if isinstance(item, Tensor) or is_tensor_collection(item):
            item = item.detach().clone()
            return item if self.device is None else item.to(self.device)
        return item

    def _split(self, data: Any) -> list[Any]:
        if isinstance(data, list | range):
            return [self._own(item) for item in data]
        if isinstance(data, Tensor) or is_tensor_collection(data):
            if not data.ndim:
                raise ValueError("extend() needs a batch dimension. Write one item with add().")
            data = self._own(data)
            return unbind(data) if type(data) is TensorDict else list(data.unbind(0))
        node, leaves = take_apart(data, 1)
        (count,) = batch_of(leaves, 1)
        leaves = {path: self._own(leaf) for path, leaf in leaves.items()}
        rows = ({path: leaf[i, ...] for path, leaf in leaves.items()} for i in range(count))
        return [put_together(node, row, ()) for row in rows]

    def _read(self, slots: Tensor) -> Any:
        def picked(index: Any) -> Any:
            return [picked(i) for i in index] if type(index) is list else self._items[index]

        if slots.ndim == 1:
            return [self._items[i] for i in slots.tolist()]
        return picked(slots.tolist())

    def _replace(self, slots: Tensor, data: object) -> None:
        if slots.ndim > 1 and isinstance(data, Tensor | TensorDictBase):
            data = data.flatten(0, slots.ndim - 1)
        items = self._split(data) if slots.ndim else [self._own(data)]
        if len(items) != slots.numel():
            raise ValueError(f"The index picks {slots.numel()} items, but got {len(items)}.")
        self._adopt({})
        for slot, item in zip(slots.flatten().tolist(), items, strict=True):
            self._items[slot] = item

    def _entry(self, key: NestedKey, slots: Tensor) -> Any:
        values = self._read(slots.flatten())
        try:
            for name in key_path(key):
                values = [value[name] for value in values]
        except (KeyError, TypeError, IndexError):
            return None
        values = collate(values)
        return values.view(*slots.shape, *values.shape[1:]) if torch.is_tensor(values) else values

    @property
    def _item_dims(self) -> int:
        return self._items[0].ndim if self._items and is_tensor_collection(self._items[0]) else 0

    def _forget_all(self) -> None:
        super()._forget_all()
        self._items = []

    def _state(self, copy: bool) -> dict[str, Any]:
        return super()._state(copy) | {"items": [to_plain(item) for item in self._items]}

    def _restored(self, state: Mapping[str, Any]) -> dict[str, Any]:
        if "items" not in state:
            raise ValueError("The saved storage has columns. Load it into a LazyTensorStorage.")
        unlimited, items = self.max_size == UNLIMITED, state["items"]
        attributes = super()._restored({**state, "max_size": UNLIMITED} if unlimited else state)
        if len(items) != min(state["clock"], state["max_size"]):
            raise ValueError(f"The saved storage has {len(items)} items, not its length.")
        if unlimited and state["clock"] > len(items):  # a ring is unrolled, the oldest item first
            oldest = state["clock"] % len(items)
            items = items[oldest:] + items[:oldest]
            attributes |= {"_clock": len(items), "_era": attributes["_era"] + 1}
        items = [self._own(from_plain(item)) for item in items]
        return attributes | {"_items": items, "_rows": self._rows_for(len(items))}


def collate(items: Any) -> Any:
    """Stacks a list of items if they are alike. It never shares a tensor with them."""
    if not items:
        return items
    kinds = set(map(type, items))
    try:
        if all(issubclass(kind, Tensor | TensorDictBase) for kind in kinds):
            return stack(items, 0)
        node, leaves = stacked(items, 0)
        if not any(leaf.dtype == object for leaf in leaves.values()) or len(kinds) == 1:
            return put_together(node, leaves, [len(items)])
    except (ValueError, RuntimeError, TypeError, OverflowError):
        pass
    return list(map(detached, items))


def detached(item: Any) -> object:
    """Returns a copy of a tensor or a tensordict, and any other item as it is."""
    return item.clone() if isinstance(item, Tensor) or is_tensor_collection(item) else item
