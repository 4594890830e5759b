"""Runs the methods of a loss with exploration off and recurrent mode on, in the calling thread."""

import functools
import inspect
from abc import ABCMeta
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from tensordict.nn import set_interaction_type

from torchrl_modules_ref._core.modes import replaying
from torchrl_modules_ref.objectives.toolkit.calls import OFFERED, standing_in_for

# By identity, since functools.wraps copies any mark onto an override.
_HOOKED: WeakSet[Callable[..., Any]] = WeakSet()
_SUSPENDS = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)


def is_hooked_name(name: str) -> bool:
    is_part = name.startswith("loss_") or (name.endswith("_loss") and name[0] != "_")
    return is_part or name in ("forward", "compute_target")


def call_hooked(loss: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop(OFFERED, None)
    loss._count_call()
    with set_interaction_type(loss.deterministic_sampling_mode, thread_local=True), replaying(loss):
        return function(*args, **kwargs)


def _wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
    names = tuple(inspect.signature(method, follow_wrapped=False).parameters)

    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if OFFERED in kwargs:
            kwargs = {name: x for name, x in kwargs[OFFERED].items() if name in names}
        return call_hooked(self, method, self, *args, **kwargs)

    _HOOKED.add(wrapper := standing_in_for(method, wrapper))
    return wrapper


class _HookedAttribute:
    """A static method, a class method or another callable, which a loss's instances call hooked."""

    def __init__(self, attribute: Any) -> None:
        is_static = isinstance(attribute, staticmethod)  # whose __get__ does not compile
        self.attribute = attribute.__func__ if is_static else attribute
        self.binds = not is_static and hasattr(type(attribute), "__get__")

    def __get__(self, loss: Any, owner: type) -> Any:
        function = self.attribute.__get__(loss, owner) if self.binds else self.attribute
        return function if loss is None else functools.partial(call_hooked, loss, function)


def _needs_hook(name: str, attribute: object) -> bool:
    if not is_hooked_name(name):
        return False
    if inspect.isfunction(attribute):
        return attribute not in _HOOKED
    # Another callable, such as `loss_function = nn.MSELoss()`, is a setting and not a method.
    methods = (staticmethod, classmethod, functools.partialmethod, functools.singledispatchmethod)
    binds = callable(attribute) and hasattr(type(attribute), "__get__")
    return isinstance(attribute, methods) or binds or (name == "forward" and callable(attribute))


def _check_runs_at_once(owner: type, name: str, attribute: object) -> None:
    function = getattr(attribute, "__func__", attribute)
    if any(suspends(function) for suspends in _SUSPENDS):
        raise TypeError(
            f"{owner.__name__}.{name} is a generator or a coroutine, whose body would run after the "
            "loss's modes have ended. Have it return its results, or give it another name."
        )


def _hooked(owner: type, name: str, attribute: Any) -> object:
    _check_runs_at_once(owner, name, attribute)
    return _wrapped(attribute) if inspect.isfunction(attribute) else _HookedAttribute(attribute)


def _forwarder(owner: type, name: str, inherited: Any) -> Callable[..., Any]:
    """Stands for a mixin's method, and finds it at each call, so that Python's order holds."""

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_hooked(self, getattr(super(owner, self), name), *args, **kwargs)

    _check_runs_at_once(owner, name, inherited)
    if inspect.isfunction(inherited):
        forward = standing_in_for(inherited, forward)
    _HOOKED.add(forward)
    return forward


class Hooking(ABCMeta):
    """Hooks each definition once: when its class is made, or when it is assigned to the class."""

    # ABCMeta's own checks recurse through every subclass.
    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name, attribute in list(vars(cls).items()):
            if _needs_hook(name, attribute):
                setattr(cls, name, attribute)
        mixins = [base for base in cls.__mro__ if not isinstance(base, Hooking)]
        for name in filter(is_hooked_name, {name for mixin in mixins for name in vars(mixin)}):
            if _needs_hook(name, inherited := inspect.getattr_static(cls, name)):
                setattr(cls, name, _forwarder(cls, name, inherited))

    def __setattr__(cls, name: str, value: object) -> None:
        super().__setattr__(name, _hooked(cls, name, value) if _needs_hook(name, value) else value)
