"""Refuses steps whose actions the policy did not draw, since they hold no policy gradient."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchrl_modules_ref._core.compat.entries import look_up
from torchrl_modules_ref._core.compat.tracing import is_readable, is_traced
from torchrl_modules_ref._core.keys import Key, flat_keys
from torchrl_modules_ref.objectives.toolkit import Network, Step, aligned, log_prob
from torchrl_modules_ref.objectives.toolkit.likelihoods import (
    acting_log_prob,
    heads,
    sample_dims,
    samplers,
)

TRAJECTORY = ("collector", "traj_ids")
CHANCE = 1e-8  # the most with which sampled steps look like those that are refused
_MAX_STEPS = 10_000  # to look at, of a policy that is too sure of its actions to tell
_OPT_OUT = "To train on such steps on purpose, set loss.needs_sampled_actions = False."


class SamplingCheck:
    """Looks at a loss's first batches, until an action is not the policy's deterministic one.

    Till then it works out the chance that sampling would have given those actions.
    """

    def __init__(self) -> None:
        self.is_done, self.steps = False, 0
        # For each part of the action and each step, the log of that chance.
        self.evidence: dict[Key, dict[float, float]] = {}

    def __call__(
        self, actor: Network, step: Step, policy: Distribution, log_probs: list[Key]
    ) -> None:
        if is_traced() or self.is_done:
            return
        keys = step.action_keys
        actions = [look_up(step.data, key) for key in keys]
        if len(keys) != len(heads(policy)) or not all(map(_is_readable, actions)):
            return
        with torch.no_grad():
            stored = _stored_policy(actor, step)
            if TRAJECTORY in step.data.keys(True):
                _refuse_replaced(actor, step, stored, log_probs)
            parts = zip(keys, heads(stored or policy).values(), actions, strict=True)
            found = {key: _evidence(head, action, step) for key, head, action in parts}
        # Only stored parameters show that a later call has the same steps again.
        before = self.evidence if stored else {}
        self.evidence = {k: before.get(k, {}) | x for k, x in found.items() if x is not None}
        for key, evidence in self.evidence.items():
            if sum(evidence.values()) < math.log(CHANCE):
                raise ValueError(
                    f"{step.reader} needs actions that the policy sampled, but each {key!r} is its "
                    "deterministic one, as env.rollout(n, actor) gives by default. Collect with a "
                    f"Collector, or inside `with set_exploration_type('random')`. {_OPT_OUT}"
                )
        self.steps += step.data.numel()
        self.is_done = not self.evidence or self.steps > _MAX_STEPS


def _is_readable(entry: object) -> bool:
    return isinstance(entry, Tensor) and entry.numel() > 0 and is_readable(entry)


def _refuse_replaced(
    actor: Network, step: Step, stored: Distribution | None, keys: list[Key]
) -> None:
    """Refuses a collector's steps whose actions are not those that the policy scored."""
    if not all(_is_readable(look_up(step.data, key)) for key in keys):
        return
    # Random frames have zeros for all that the policy would have written.
    written = [look_up(step.data, key) for key in flat_keys(keys, actor.distribution_keys)]
    numbers = [x for x in written if _is_readable(x) and x.is_floating_point()]
    replaced = len(numbers) > 1 and not any(x.any() for x in numbers)
    if stored is not None and not replaced:
        log_pi = log_prob(stored, step, sample_dims(stored))
        log_mu = aligned(keys[0], acting_log_prob(stored, step, keys), log_pi)
        # Wide enough for parameters that were stored, or computed again, in half precision.
        apart = ~torch.isclose(log_pi.float(), log_mu.float(), rtol=0.05, atol=0.05)
        replaced = bool(step.average(apart.float()) > 0.01)
    if replaced:
        raise ValueError(
            f"{step.reader} needs actions that the policy sampled, but {keys} is not what the stored "
            f"{actor.distribution_keys} give the stored action. Collect with the actor alone: no "
            f"exploration module after it, and no init_random_frames. If you call the actor or its "
            f"get_dist on the steps, which overwrites those entries, give it a copy. {_OPT_OUT}"
        )


def _stored_policy(actor: Network, step: Step) -> Distribution | None:
    """Returns the distribution that acted, unless its parameters are absent, or are padding."""
    if len(samplers(actor.members[0])) == 1:
        with contextlib.suppress(KeyError, ValueError):
            return actor.stored_policy(step)
    return None


def _evidence(head: Distribution, action: Tensor, step: Step) -> dict[float, float] | None:
    """Returns the steps' log-chances of being drawn, or ``None`` if they were evidently drawn."""
    for usual in _deterministic_values(head):
        if usual.numel() != action.numel() or usual.shape[: step.data.ndim] != step.data.shape:
            continue
        if _same(action.reshape(usual.shape)[None], usual, step).all():
            # Draws also show where a bound or a tiny scale makes a density's samples all alike.
            count = min(max(2**20 // usual.numel(), 8), 1000)
            chances = (_same(_draws(head, count, usual.device), usual, step).sum(0) + 1) / (
                count + 1
            )
            names = head.log_prob(usual).reshape(step.data.numel(), -1).sum(-1)
            evidence: dict[float, float] = defaultdict(float)
            for name, chance in zip(names.nan_to_num().tolist(), chances.tolist(), strict=True):
                evidence[name] += math.log(chance)
            return dict(evidence)
    return None


def _draws(head: Distribution, count: int, device: torch.device) -> Tensor:
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        return head.sample((count,))


def _deterministic_values(head: Distribution) -> Iterator[Tensor]:
    for name in ("deterministic_sample", "mode", "mean"):
        try:
            yield getattr(head, name)
        except (AttributeError, NotImplementedError):
            continue


def _same(actions: Tensor, usual: Tensor, step: Step) -> Tensor:
    """Returns ``[draws, steps]``: whether all of a step's action is the usual one, or is padding."""
    same = torch.isclose(actions.float(), usual.float(), rtol=1e-4, atol=1e-5)
    if (real := step.mask(usual)) is not None:
        same |= ~real
    return same.reshape(len(actions), step.data.numel(), -1).all(-1)
