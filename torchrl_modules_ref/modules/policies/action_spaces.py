"""The encodings of discrete actions, and the action's spec among a module's specs."""

from tensordict import NestedKey

from torchrl_modules_ref.data import (
    Binary,
    Categorical,
    Composite,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    TensorSpec,
)

ACTION_SPACES = ("categorical", "one_hot", "mult_one_hot")


def action_spec_of(spec: TensorSpec | None, key: NestedKey) -> TensorSpec | None:
    """Returns the action's own spec, given that or a composite that holds it."""
    if spec is not None and not isinstance(spec, TensorSpec):
        raise TypeError(f"spec must be a TensorSpec or None, got {type(spec).__name__}.")
    if not isinstance(spec, Composite):
        return spec
    if key not in spec:
        raise KeyError(
            f"The spec has no action at {key!r}, only {spec.keys(True, True)}. Pass the action's "
            "own spec, or name its key."
        )
    return spec[key]


def lone_action(spec: TensorSpec) -> TensorSpec:
    """Returns the spec of the action, given that or a composite that holds it.

    Args:
        spec: A spec. Of a composite with several entries, the action is ``"action"``.

    Examples:
        >>> from torchrl_modules_ref.data import Categorical, Composite
        >>> from torchrl_modules_ref.objectives.toolkit import lone_action
        >>> lone_action(Composite(move=Categorical(3))).n
        3
    """
    if not isinstance(spec, Composite):
        return spec
    leaves = [leaf for leaf in spec.values(True, True) if leaf is not None]
    if len(leaves) != 1 and spec.get("action", None) is None:
        raise ValueError(f"The spec has {spec.keys(True, True)}. Pass that of the action alone.")
    return leaves[0] if len(leaves) == 1 else spec["action"]


def action_space_of(name: str | TensorSpec | None, spec: TensorSpec | None = None) -> str:
    """Returns the encoding of discrete actions that a name or a spec stands for.

    Args:
        name: ``"categorical"``, ``"one_hot"`` or ``"mult_one_hot"``, or a spec.
        spec: The action's own spec, which must agree with ``name`` if both are given.

    Examples:
        >>> from torchrl_modules_ref.data import OneHot
        >>> from torchrl_modules_ref.objectives.toolkit import action_space_of
        >>> action_space_of("one-hot"), action_space_of(OneHot(3))
        ('one_hot', 'one_hot')
    """
    if isinstance(name, TensorSpec):
        name = action_space_of(None, lone_action(name))
    of_spec = None
    if isinstance(spec, OneHot):
        of_spec = "mult_one_hot" if isinstance(spec, MultiOneHot) else "one_hot"
    elif isinstance(spec, Categorical) and not isinstance(spec, Binary | MultiCategorical):
        of_spec = "categorical"
    elif spec is not None:
        raise TypeError(f"Q-values need a Categorical, OneHot or MultiOneHot spec, got {spec}.")
    if name is None:
        if of_spec is None:
            raise ValueError(f"Pass a spec, or an action_space from {list(ACTION_SPACES)}.")
        return of_spec
    if not isinstance(name, str):
        raise TypeError(
            f"action_space must be a spec or a name from {list(ACTION_SPACES)}, got {name}."
        )
    space = name.replace("-", "_").replace("multi_", "mult_")
    if space not in ACTION_SPACES:
        raise ValueError(f"action_space must be one of {list(ACTION_SPACES)}, got {name!r}.")
    if of_spec not in (None, space):
        raise ValueError(f"action_space={name!r} contradicts the spec {spec}. Pass only the spec.")
    return space
