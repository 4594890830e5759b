"""The keys that most losses share."""

from dataclasses import dataclass

from torchrl_modules_ref._core.keys import Key


@dataclass
class StepKeys:
    """The keys of what follows a step, which lie under ``"next"``.

    A loss's ``default_keys`` is a dataclass with a field for each role. Inherit from this one to
    add more. A key is a string, or a tuple of strings for a nested entry.

    Args:
        reward: The reward's key.
        done: That of the flag for an episode's last step.
        terminated: That of the flag for a next state that is worth 0.

    Examples:
        >>> from dataclasses import dataclass
        >>> from torchrl_modules_ref.objectives.toolkit import Key, StepKeys
        >>> @dataclass
        ... class CriticKeys(StepKeys):
        ...     value: Key = "state_value"
        >>> keys = CriticKeys(reward=("agents", "reward"))
        >>> keys.reward, keys.value
        (('agents', 'reward'), 'state_value')
    """

    reward: Key = "reward"
    done: Key = "done"
    terminated: Key = "terminated"


@dataclass
class ReplayKeys(StepKeys):
    """The keys of a step from a replay buffer.

    Args:
        reward: The reward's key.
        done: That of the flag for an episode's last step.
        terminated: That of the flag for a next state that is worth 0.
        action: That of the action.
        priority: Where the loss writes each step's error.
        priority_weight: Where a prioritized buffer has put each step's weight.

    Examples:
        >>> from torchrl_modules_ref.objectives.toolkit import ReplayKeys
        >>> ReplayKeys().priority
        'td_error'
    """

    action: Key = "action"
    priority: Key = "td_error"
    priority_weight: Key = "priority_weight"


def key_for(keys: object, role: str) -> Key:
    """Returns the key of a role, or its usual key where a loss has not declared that role."""
    return getattr(keys, role) if hasattr(keys, role) else getattr(ReplayKeys, role)
