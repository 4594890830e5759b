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
_SPELLINGS = {"multi_one_hot": "mult_one_hot", "onehot": "one_hot", "discrete": "categorical"}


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


def action_space_of(name: str | None, spec: TensorSpec | None = None) -> str:
    """Returns the encoding that a name or a spec stands for, and checks that the two agree."""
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
        raise TypeError(f"action_space must be a name from {list(ACTION_SPACES)}, got {name}.")
    space = name.replace("-", "_")
    space = _SPELLINGS.get(space, space)
    if space not in ACTION_SPACES:
        raise ValueError(f"action_space must be one of {list(ACTION_SPACES)}, got {name!r}.")
    if of_spec not in (None, space):
        raise ValueError(f"action_space={name!r} contradicts the spec {spec}. Pass only the spec.")
    return space
