"""Checks of arguments and tensordict entries, with errors that name the cause and the fix."""

from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from typing import Any

from tensordict import NestedKey, TensorDictBase
from tensordict.base import _is_leaf_nontensor
from torch import Tensor

from torchrl_modules_ref._core.compat.entries import look_up
from torchrl_modules_ref._core.compat.tracing import is_readable


def leaf_keys(tensordict: TensorDictBase) -> list[NestedKey]:
    """Lists the entries that are not nested tensordicts, strings included."""
    return list(tensordict.keys(True, True, is_leaf=_is_leaf_nontensor))


def require(
    tensordict: TensorDictBase,
    key: NestedKey,
    reader: object,
    fix: str = "Add that entry, or point to another one with set_keys().",
) -> Any:
    """Returns an entry that ``reader`` cannot do without."""
    value = look_up(tensordict, key)
    if value is None:
        name = reader if isinstance(reader, str) else type(reader).__name__
        raise KeyError(
            f"{name} needs the key {key!r}, but the tensordict has only "
            f"{sorted(leaf_keys(tensordict), key=str)}. {fix}"
        )
    return value


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}.")


def check_positive_int(name: str, value: Any) -> int:
    """Returns ``value`` as an ``int``. Whole floats pass, because people write ``1e6``."""
    if not (isinstance(value, Real) and float(value) >= 1 and float(value).is_integer()):
        raise ValueError(f"{name} must be a positive integer, got {value!r}.")
    return int(float(value))


def check_unit_interval(name: str, value: float | Tensor) -> None:
    """Refuses values outside [0, 1]. Tensors are checked only where reading them costs no wait."""
    extremes: Iterable[Any] = (value,)
    if isinstance(value, Tensor):
        if not (value.is_cpu and is_readable(value) and value.numel()):
            return
        extremes = (extreme.item() for extreme in value.detach().double().aminmax())
    elif not isinstance(value, Real):
        raise TypeError(f"{name} must be a number or a tensor, got {type(value).__name__}.")
    for extreme in extremes:
        if not 0 <= extreme <= 1:
            raise ValueError(f"{name} must lie in [0, 1], got {extreme}.")


def check_same_shape(name: object, tensor: Tensor, other_name: object, other: Tensor) -> None:
    if tensor.shape != other.shape:
        raise ValueError(
            f"{name!r} has shape {list(tensor.shape)}, but {other_name!r} has shape "
            f"{list(other.shape)}. Broadcasting them could give a wrong answer: give both the "
            "same shape, which is usually the batch shape and a last dimension of 1."
        )


def check_layout_version(module: Any, metadata: dict[str, Any]) -> None:
    """Refuses a state dict that a later release wrote in a layout that this one does not know."""
    if metadata.get("version", 1) > module._version:
        raise RuntimeError(
            f"The state of {type(module).__name__} has layout version {metadata['version']}, and this "
            f"release reads up to {module._version}. Upgrade torchrl_modules_ref."
        )


def check_format(saved: Any, name: str, version: int, source: str = "The state") -> None:
    """Refuses stored data of another kind, or of a later release."""
    if not (isinstance(saved, Mapping) and saved.get("format") == name):
        raise ValueError(f"{source} is not that of a {name} of torchrl_modules_ref.")
    if type(saved.get("version")) is not int:
        raise ValueError(f"{source} is damaged: its version is {saved.get('version')!r}.")
    if not 1 <= saved["version"] <= version:
        raise ValueError(
            f"{source} has version {saved.get('version')!r}, and this release reads up to {version}. "
            "Upgrade torchrl_modules_ref."
        )


def check_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds or None, got {timeout}.")
    return timeout
