"""Checks of the terms' values, and of the parameters that their gradients reach."""

import re
from collections.abc import Iterator, Mapping

from torchrl_modules_ref.objectives.checking.ownership import CRITIC_WORDS
from torchrl_modules_ref.objectives.checking.report import listed
from torchrl_modules_ref.objectives.checking.trial import NotApplicable, Trial

ACTOR_WORDS = re.compile(r"actor|policy|objective|entropy|_(pi|bc)(_|$)")


def finite(trial: Trial) -> Iterator[str]:
    for term, value in trial.first.terms.items():
        if not trial.first.effect(term).isfinite().all():
            what = f"The gradient of {term}" if value.isfinite().all() else term
            yield (
                f"{what} is not finite. Look for a NaN in the batch, and for a log, a root or a "
                "division at 0, even in the branch that torch.where drops."
            )


def reaches(trial: Trial, wanted: Mapping[str, list[str]]) -> Iterator[str]:
    first, owned = trial.first, trial.ownership
    for term in first.trained:
        if not first.gradients[term]:
            yield (
                f"{term} reaches no parameter. Compute it outside no_grad, from a live network that "
                "the loss has registered, and draw with rsample(). If it is a metric, rename it."
            )
    for key, value in first.outputs.items():
        if key not in first.terms and value.requires_grad:
            yield f"The metric {key!r} has a gradient, so a log would keep its graph. Detach it."
    for term, places in wanted.items():
        found = set(first.gradients[term])
        if extra := found - owned.within(*places):
            yield (
                f"{term} reaches {listed(extra, owned.networks)}, beyond {places}. Run that network "
                "frozen, or detach its output."
            )
        missing = owned.only_within(*places) - found
        missing |= {x for p in places if not owned.within(p) & found for x in owned.within(p)}
        if missing:
            yield (
                f"{term} does not reach {listed(missing, owned.networks)}. Look for a detach(), a "
                "no_grad or an unused layer."
            )


def actor(trial: Trial) -> Iterator[str]:
    found, owned = trial.first.gradients, trial.ownership
    terms = [term for term in found if ACTOR_WORDS.search(term) and not CRITIC_WORDS.search(term)]
    learnt = owned.only_within(*owned.critics) & {x for each in found.values() for x in each}
    if not terms:
        raise NotApplicable("no term is named as an actor's, such as loss_actor")
    if not owned.only_within(*owned.critics):
        raise NotApplicable("no critic has parameters of its own")
    for term in terms:
        for critic in owned.critics:
            # A part of a critic may be a trunk that the actor reads. The whole cannot be.
            own = {x for x in owned.within(critic) & learnt if x.startswith(f"{critic}.")}
            if own <= set(found[term]) and any(found[term][name].any() for name in own):
                yield (
                    f"{term} trains {critic}, which learns to flatter the actor. Call the critic's "
                    "frozen view or use hold_out_net(), and detach an advantage."
                )
                break
