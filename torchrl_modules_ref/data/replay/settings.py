"""Keeps an assignment to a setting from passing without effect."""

import functools
import inspect


@functools.cache
def arguments_of(kind: type) -> frozenset[str]:
    """Returns the names of the arguments that this package's constructors take for a class."""
    ours = filter(is_ours, kind.__mro__)
    return frozenset(name for cls in ours for name in inspect.signature(cls).parameters)


def is_ours(kind: type) -> bool:
    """Only our own classes refuse a name, since a user's subclass may have a use for any."""
    return kind.__module__.startswith(f"{__package__}.")


def refusal(kind: type, name: str) -> AttributeError:
    return AttributeError(f"{name} cannot be assigned here. Pass it to a new {kind.__name__}.")
