"""Tensordict keys: lists of them, and the named sets that ``set_keys`` changes."""

from collections.abc import Iterable
from typing import Any

from tensordict import NestedKey, unravel_key


def as_key(key: Any, name: str = "A key") -> NestedKey:
    """Checks a key, and flattens it: ``("a", ("b",))`` is ``("a", "b")``, ``("a",)`` is ``"a"``."""
    flat = unravel_key(key) if _is_key(key) else None
    if not flat:
        raise TypeError(f"{name} must be a string or a tuple of strings, got {key!r}.")
    return flat


def _is_key(key: object) -> bool:
    return isinstance(key, str) or (isinstance(key, tuple) and all(map(_is_key, key)))


def as_keys(keys: NestedKey | Iterable[NestedKey] | None, name: str = "keys") -> list[NestedKey]:
    """Makes a list of keys. A lone string or tuple is one key."""
    if keys is None:
        return []
    return [
        as_key(key, f"Each of {name}")
        for key in ([keys] if isinstance(keys, str | tuple) else keys)
    ]


def key_path(key: NestedKey) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def next_key(key: NestedKey) -> tuple[str, ...]:
    return ("next", *key_path(key))


class Keys:
    """The keys that a loss or an estimator uses, as attributes named after their roles."""

    def __init__(self, **keys: NestedKey | None) -> None:
        self.__dict__.update(keys)

    def __getattr__(self, role: str) -> Any:
        raise AttributeError(f"There is no key {role!r}. The keys are {list(self.__dict__)}.")

    def __call__(self, **changes: NestedKey | None) -> "Keys":
        """Returns a copy with some keys changed or added."""
        return Keys(**{**vars(self), **changes})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keys) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"Keys({', '.join(f'{role}={key!r}' for role, key in vars(self).items())})"


def renamed(keys: Keys, defaults: Keys, changes: dict[str, Any], owner: object) -> Keys:
    """Applies the arguments of ``set_keys``, all or none. ``None`` restores a default."""
    for role in changes:
        if role not in vars(defaults):
            raise ValueError(
                f"{type(owner).__name__} has no key {role!r}. Its keys are {list(vars(defaults))}."
            )
    return keys(
        **{
            role: getattr(defaults, role)
            if key is None
            else as_keys(key, role)
            if isinstance(key, list)
            else as_key(key, role)
            for role, key in changes.items()
        }
    )


STEP_KEYS = Keys(reward="reward", done="done", terminated="terminated")
