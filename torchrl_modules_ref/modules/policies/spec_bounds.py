"""What the bounds of an action's spec say to a distribution, and to noise."""

import inspect
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor

from torchrl_modules_ref._core.keys import as_key
from torchrl_modules_ref.data import Bounded, Composite, TensorSpec
from torchrl_modules_ref.modules.distributions.foreign import MakeDistribution


def half_range(spec: TensorSpec | None) -> Tensor | float:
    """Returns half the width of each element's range, or 1 where that is not finite."""
    if not isinstance(spec, Bounded) or spec.low.is_meta:
        return 1.0
    width = spec.high - spec.low
    return _without_repeats(torch.where(width.isfinite(), width / 2, 1))


def bounds_for(
    kind: MakeDistribution, spec: TensorSpec | None, given: Collection[NestedKey] = ()
) -> dict[str, Any]:
    """Returns the spec's ``low`` and ``high``, where the distribution would default to −1 and 1."""
    if not isinstance(spec, Bounded) or not (spec.low.isfinite() | spec.high.isfinite()).any():
        return {}
    parameters, given = inspect.signature(kind).parameters, {*given, *getattr(kind, "keywords", ())}
    bounds = {
        name: getattr(spec, name)
        for name, unit in (("low", -1), ("high", 1))
        if name in parameters and name not in given
        if isinstance(default := parameters[name].default, int | float) and default == unit
    }
    if not all(x.abs().max() < torch.finfo(torch.float32).max for x in bounds.values()):
        raise ValueError(
            f"The distribution needs finite bounds, but the spec is {spec}. Pass low and high in "
            "distribution_kwargs, or use IndependentNormal with safe=True."
        )
    return {name: _without_repeats(x) for name, x in bounds.items()}


def bounded_heads(options: Mapping[str, Any], specs: Composite) -> dict[NestedKey, object]:
    """Returns a composite's ``distribution_map``, with each head bounded by its action's spec."""
    names, extras = (
        {as_key(key): x for key, x in (options.get(option) or {}).items()}
        for option in ("name_map", "extra_kwargs")
    )
    heads = {}
    for name, kind in options["distribution_map"].items():
        key = as_key(name)
        bounds = bounds_for(kind, specs.get(names.get(key, key), None), extras.get(key, ()))
        heads[name] = partial(kind, **bounds) if bounds else kind
    return heads


def _without_repeats(bound: Tensor) -> Tensor | float:
    """Drops the leading dimensions that only repeat it, such as those of a batch of environments."""
    while bound.ndim and len(bound) and (bound == bound[0]).all():
        bound = bound[0]
    return bound if bound.ndim else float(bound)
