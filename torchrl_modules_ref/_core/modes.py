"""The ambient modes that change what a module does: exploration, recurrence, being in a loss."""

import threading
from collections.abc import Callable
from typing import Any

from tensordict.nn import InteractionType, interaction_type, set_interaction_type

from torchrl_modules_ref._core.compat.recomputation import pass_checkpointed_functions_through

# The very same enum, because tensordict's probabilistic modules compare its members by identity.
ExplorationType = InteractionType

# A borrowed name cannot carry our docstring. doctest and the API pages both find it here.
__test__ = {
    "ExplorationType": """How a policy turns what it knows into an action.

    ``RANDOM`` explores. ``DETERMINISTIC``, ``MODE``, ``MEAN`` and ``MEDIAN`` do not. This is
    tensordict's ``InteractionType`` under TorchRL's name.

    Examples:
        >>> from torchrl_modules_ref.envs import ExplorationType
        >>> ExplorationType("random") is ExplorationType.RANDOM
        True
    """
}


class set_exploration_type(set_interaction_type):
    """Sets the exploration type inside a ``with`` block or a decorated function.

    Args:
        type: An :class:`ExplorationType` or its name. ``None`` lets each module use its default.
        thread_local: Whether to confine the setting to the calling thread.

    Examples:
        >>> from torchrl_modules_ref.envs import exploration_type, set_exploration_type
        >>> with set_exploration_type("random"):
        ...     with set_exploration_type("mean"):
        ...         print(exploration_type())
        ...     print(exploration_type())
        mean
        random
    """


def exploration_type() -> InteractionType | None:
    """Returns the exploration type in force, or ``None`` if none has been set.

    Examples:
        >>> from torchrl_modules_ref.envs import exploration_type, set_exploration_type
        >>> print(exploration_type())
        None
        >>> with set_exploration_type():
        ...     print(exploration_type())
        deterministic
    """
    return interaction_type()


class _ThreadModes(threading.local):
    def __init__(self) -> None:
        # Whether recurrent modules read their last batch dimension as time. None: their default.
        self.recurrent: bool | None = None
        # The values that open blocks will restore, as nested pairs with the innermost first.
        self.outer_recurrent: Any = None
        # A loss feeds networks padding and terminal states, and must not wait for the device,
        # so modules skip their checks of tensor values while this is set.
        self.in_loss = False
        # The loss whose method is running.
        self.loss: object = None
        # A mask that is false for the padding in the windows that transformers are given.
        self.real_steps: Any = None


thread_modes = _ThreadModes()


class replaying:
    """A block in which networks go over stored data: whole sequences, no checks of values."""

    def __init__(self, loss: object = None) -> None:
        self.loss = loss

    def __enter__(self) -> None:
        modes = thread_modes
        self.previous = modes.recurrent, modes.in_loss, modes.loss
        modes.recurrent = modes.in_loss = True
        modes.loss = modes.loss if self.loss is None else self.loss

    def __exit__(self, *exception: object) -> None:
        thread_modes.recurrent, thread_modes.in_loss, thread_modes.loss = self.previous


class padded:
    """A block in which Decision Transformers pass over the steps where a mask is false."""

    def __init__(self, real_steps: object) -> None:
        self.real_steps = real_steps

    def __enter__(self) -> None:
        self.previous, thread_modes.real_steps = thread_modes.real_steps, self.real_steps

    def __exit__(self, *exception: object) -> None:
        thread_modes.real_steps = self.previous


def _in_these_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that runs in the modes of this moment, whenever and wherever it is called."""
    modes, exploration = dict(vars(thread_modes)), interaction_type()
    if not thread_modes.in_loss and thread_modes.recurrent is None:
        return function

    def bound(*args: Any, **kwargs: Any) -> Any:
        previous = dict(vars(thread_modes))
        vars(thread_modes).update(modes)
        try:
            with set_interaction_type(exploration, thread_local=True):
                return function(*args, **kwargs)
        finally:
            vars(thread_modes).update(previous)

    return bound


pass_checkpointed_functions_through(_in_these_modes)
