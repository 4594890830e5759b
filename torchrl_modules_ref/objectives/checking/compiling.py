"""Checks that a loss compiles into one graph, with the same results."""

from collections.abc import Iterator

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_modules_ref.objectives.checking.trial import Result, Trial, close, gradients


def compiles(trial: Trial) -> Iterator[str]:
    trial.require_repeatable()
    # Both have run once, so that lazy layers have their weights.
    eager, loss = (trial.call(trial.copy(), trial.batch).loss for _ in range(2))

    def call(batch: TensorDictBase) -> object:
        return loss(batch)

    # Graphs are kept by code object, up to a limit. A new one leaves the caller's graphs alone.
    call.__code__ = call.__code__.replace()
    compiled = torch.compile(call, fullgraph=True, dynamic=False, backend="aot_eager")
    try:
        found = _effects(trial.call(loss, trial.batch, compiled))
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        yield (
            f"torch.compile(fullgraph=True) stops with {cause!r}. Use no item(), no branch on a "
            "tensor's value and no shape that depends on one. torch.where can replace a branch."
        )
        return
    for name, expected in _effects(trial.call(eager, trial.batch)).items():
        if not close(found[name], expected, trial.reordered):
            yield (
                f"Compiling changes {name}. Look for code that only one of the two runs, and pass a "
                "coefficient that the call changes through snapshot()."
            )


def _effects(result: Result) -> dict[str, Tensor]:
    """A compiled graph can be gone through only once, so the terms share one backward pass."""
    total = torch.stack([result.terms[term].sum() for term in result.trained]).sum()
    found = gradients(total, result.weights, retain=False)
    values = torch.stack([x.detach().sum() for x in result.terms.values()])
    return {"the terms": values, "the gradients": result.vector(torch.zeros(()), found)}
