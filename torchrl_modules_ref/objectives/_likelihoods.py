"""What a policy's distribution says of stored steps: log-probabilities, entropy and divergence.

A composite distribution has several heads, whose figures add up.
"""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import CompositeDistribution, composite_lp_aggregate
from torch import Tensor
from torch.distributions import Distribution, kl, kl_divergence

from torchrl_modules_ref._core.checks import require

NO_LOG_PROB = (
    "Collect with return_log_prob=True, or point to it with set_keys(sample_log_prob=...)."
)


def samplers(actor: Any) -> list[Any]:
    """Lists the modules of an actor that build a distribution."""
    return [module for module in actor.modules() if hasattr(module, "dist_keys")]


def policy_keys(actor: Any) -> dict[str, Any]:
    """Returns where an actor writes its action and its log-probability. Several make a list."""
    actions: list[NestedKey] = []
    log_probs: list[NestedKey] = []
    for module in samplers(actor):
        actions += module.dist_sample_keys
        log_probs += [module.log_prob_key] if composite_lp_aggregate() else module.log_prob_keys
    found = {"action": actions, "sample_log_prob": log_probs}
    return {role: keys[0] if len(keys) == 1 else keys for role, keys in found.items()}


def heads(distribution: Any) -> dict[Any, Any]:
    """Returns the parts of a composite by their action's key, or else the whole under ``None``."""
    composite = isinstance(distribution, CompositeDistribution)
    return distribution.dists if composite else {None: distribution}


def joint(distribution: Any, figures: Iterable[Tensor]) -> Tensor:
    """Adds up the heads' figures, over every dimension that the composite's batch lacks."""
    if isinstance(distribution, CompositeDistribution):
        dims = len(distribution.batch_shape)
        figures = [x.flatten(dims).sum(-1) if x.ndim > dims else x for x in figures]
    first, *others = figures
    return sum(others, first)


def one_for_each(key: object, entry: Tensor, samples: Tensor) -> Tensor:
    """Gives an entry the samples' shape. Only a last dimension of 1 may come or go.

    Agents may share an entry whose shape says so: ``[*batch, 1, 1]`` for ``[*batch, agents]``.
    """
    shape = samples.shape
    if entry.shape == shape:
        return entry
    if entry.shape in ((*shape, 1), (*shape[:-1], 1, 1)):
        return entry.squeeze(-1).expand(shape)
    if (*entry.shape, 1) == shape:
        return entry.unsqueeze(-1)
    raise ValueError(
        f"{key!r} has shape {list(entry.shape)}, but the samples have {list(shape)}. It needs one "
        "entry for each. With several agents, expand it over them. With one, use a distribution "
        "that gives one log-probability for a whole action, as IndependentNormal does."
    )


def log_prob_of(distribution: Any, data: TensorDictBase, action: Any, reader: object) -> Tensor:
    """Returns the log-probability of the stored action, whose key or keys are ``action``."""
    parts = heads(distribution)
    keys = flat_keys(action)
    if None not in parts and (len(keys) != len(parts) or all(key in parts for key in keys)):
        keys = list(parts)
    figures = []
    for key, head in zip(keys, parts.values(), strict=True):
        value, batch, event = require(data, key, reader), head.batch_shape, head.event_shape
        # A one-hot action has a last dimension that its event shape does not show.
        fits = value.shape == batch + event or not event
        if not fits or ((figure := head.log_prob(value)).shape != batch and batch):
            raise ValueError(
                f"{key!r} has shape {list(value.shape)}, which does not fit a distribution with "
                f"batch shape {list(batch)} and event shape {list(event)}. Store each action in "
                "the shape in which the actor draws it."
            )
        figures.append(figure)
    return joint(distribution, figures)


def stored_log_prob(distribution: Any, data: TensorDictBase, keys: Any, reader: object) -> Tensor:
    """Returns the log-probability that the acting policy gave, from one key or from a list."""
    figures = [require(data, key, reader, NO_LOG_PROB).detach() for key in flat_keys(keys)]
    return joint(distribution, figures)


def entropy(head: Any, samples: int) -> Tensor:
    """Returns the entropy, or its Monte Carlo estimate where there is no closed form."""
    try:
        return head.entropy()
    except NotImplementedError:
        if head.has_rsample:
            return -head.log_prob(head.rsample((samples,))).mean(0)
        log_prob = head.log_prob(head.sample((samples,)))
        # The factor is 1, and brings the score-function gradient that the draws cannot carry.
        return -(log_prob.detach() * (log_prob - log_prob.detach()).exp()).mean(0)


def divergence(old: Any, new: Any, samples: int) -> Tensor:
    """Returns KL(old ‖ new), or its Monte Carlo estimate where there is no closed form."""
    if torch.compiler.is_compiling():
        _find_divergences()
    figures = []
    for p, q in zip(heads(old).values(), heads(new).values(), strict=True):
        try:
            figures.append(kl_divergence(p, q))
        except NotImplementedError:
            action = p.sample((samples,))
            figures.append((p.log_prob(action) - q.log_prob(action)).mean(0))
    return joint(new, figures)


@torch.compiler.assume_constant_result
def _find_divergences() -> bool:
    """Fills torch's cache of formulas while compiling, because its search cannot be traced."""
    kinds = [Distribution]
    with warnings.catch_warnings(action="ignore"):  # of ambiguities in classes that are not in use
        for kind in kinds:
            kinds += kind.__subclasses__()
            kl._KL_MEMOIZE.setdefault((kind, kind), kl._dispatch_kl(kind, kind))
    return True


def flat_keys(*groups: Any) -> list[NestedKey]:
    """Joins keys and lists of keys into one list without repeats."""
    lists = [group if isinstance(group, list) else [group] for group in groups]
    return list(dict.fromkeys(key for keys in lists for key in keys))
