"""Finds a network's parts inside closures, methods and containers, and puts others in their place."""

import functools
import weakref
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

# Far enough for a closure over a helper that holds a list of layers. Whatever lies deeper stays the
# original's, and the check of a twin's first call refuses it.
MAX_DEPTH = 8
_CODE = (list, tuple, set, dict, MethodType, functools.partial, FunctionType, CellType)
_LEAVES = (str, int, float, type(None), type, ModuleType, Tensor, nn.Module)


def _parts(value: Any) -> list[Any]:
    """Lists what a value refers to, in the order in which :func:`_rebuilt` takes it."""
    if isinstance(value, _LEAVES):
        return []
    match value:
        case list() | tuple() | set():
            return list(value)
        case dict():
            return list(value.values())
        case MethodType():
            return [value.__func__, value.__self__]
        case BuiltinMethodType():
            return [value.__self__] if isinstance(value.__self__, Tensor) else []
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case FunctionType():
            return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        case CellType():
            return [] if value == CellType() else [value.cell_contents]
        case weakref.ref():
            return [value()]
    return [vars(value)] if type(getattr(value, "__dict__", None)) is dict else []


def _rebuilt(value: Any, parts: list[Any]) -> Any:
    match value:
        case tuple() if hasattr(value, "_fields"):
            return type(value)(*parts)
        case list() | tuple() | set():
            return type(value)(parts)
        case dict():
            copy = value.copy()
            copy.update(zip(value, parts, strict=True))
            return copy
        case MethodType():
            return MethodType(*parts)
        case BuiltinMethodType():
            return getattr(parts[0], value.__name__)
        case functools.partial():
            return functools.partial(parts[0], *parts[1], **parts[2])
        case FunctionType():
            function = FunctionType(value.__code__, value.__globals__, None, parts[1], parts[0])
            function.__kwdefaults__, function.__dict__ = parts[2:]
            return function
        case CellType():
            return CellType(*parts)
        case weakref.ref():
            return weakref.ref(*parts)
    # The first __new__ that is written in C, since one in Python may want arguments.
    makers = (kind.__new__ for kind in type(value).__mro__)
    copy = next(new for new in makers if isinstance(new, BuiltinMethodType))(type(value))
    vars(copy).update(parts[0])
    return copy


class Rebinder:
    """Copies just as much of a value as it takes to replace the objects in ``replacements``."""

    def __init__(self, replacements: dict[int, Any]) -> None:
        self._results = dict(replacements)
        self._visited: list[Any] = []  # alive, so that no id is used again
        # The contents of the containers that were copied, and that may change later.
        self.copied: list[Iterable[Any]] = []
        self.has_replaced_tensors = False

    def __call__(self, value: Any, depth: int = MAX_DEPTH) -> Any:
        if id(value) in self._results:
            self.has_replaced_tensors |= isinstance(value, Tensor)
            return self._results[id(value)]
        if not depth or not (parts := _parts(value)):
            return value
        self._visited.append(value)
        self._results[id(value)] = value  # for a cycle
        rebound = [self(part, depth - 1) for part in parts]
        if any(new is not old for new, old in zip(rebound, parts, strict=True)):
            self._results[id(value)] = _rebuilt(value, rebound)
            if isinstance(value, list | dict):
                self.copied.append(value.values() if isinstance(value, dict) else value)
        return self._results[id(value)]


def modules_in(value: Any, depth: int = MAX_DEPTH) -> Iterator[nn.Module]:
    """Yields the modules that a function or a container holds."""
    if isinstance(value, nn.Module):
        yield value
    elif depth and isinstance(value, _CODE):
        for part in _parts(value):
            yield from modules_in(part, depth - 1)
