"""Wrappers around the methods of losses and estimators."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tensordict import TensorDict, is_tensor_collection
from tensordict.nn import set_interaction_type

from torchrl_modules_ref._core.keys import key_path
from torchrl_modules_ref._core.modes import replaying

Method = TypeVar("Method", bound=Callable[..., Any])


def hooked(method: Method) -> Method:
    """Runs a loss's method with exploration off and recurrent mode on, in this thread only."""

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        with set_interaction_type(self.deterministic_sampling_mode, thread_local=True), replaying():
            return method(self, *args, **kwargs)

    wrapped: Any = _standing_in_for(method, wrapper)
    wrapped._hooked = True
    return cast(Method, wrapped)


def takes_tensors(forward: Method) -> Method:
    """Lets ``forward`` be called with tensors named after ``in_keys``, and return a tuple.

    tensordict's ``dispatch`` would count a last dimension of 1 as a batch dimension whenever the
    observation has width 1, and time would then run along it.
    """

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (args and is_tensor_collection(args[0])) or "tensordict" in kwargs:
            return forward(self, *args, **kwargs)
        keys = self.in_keys
        if len(args) > len(keys):
            raise TypeError(f"{type(self).__name__} takes {keys}, but got {len(args)} tensors.")
        entries = dict(zip(keys, args, strict=False))
        for key in keys[len(args) :]:
            if (name := "_".join(key_path(key))) in kwargs:
                entries[key] = kwargs.pop(name)
        batch_dims = min((x.ndim - (x.shape[-1:] == (1,)) for x in entries.values()), default=0)
        # Where all have one shape, such as an observation and an action, its end is their width.
        batch_dims = min(batch_dims, max([1, *(x.ndim for x in entries.values())]) - 1)
        out = forward(self, TensorDict(entries).auto_batch_size_(batch_dims), **kwargs)
        out = out[0] if isinstance(out, tuple) else out  # Dreamer's losses return their data too
        values = tuple(out[key] for key in self.out_keys)
        return values[0] if len(values) == 1 else values

    return _standing_in_for(forward, wrapper)


def _standing_in_for(method: Method, wrapper: Callable[..., Any]) -> Method:
    # torch.compile keeps a few graphs per code object. With one shared by every loss class, a
    # program that compiles nine losses would run out.
    wrapper.__code__ = wrapper.__code__.replace(co_qualname=method.__qualname__)
    return cast(Method, functools.wraps(method)(wrapper))
