"""The workloads of the losses."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_modules_ref.bench.agents import ALGORITHMS, make_batch, make_loss
from torchrl_modules_ref.bench.floors import FLOORS
from torchrl_modules_ref.bench.workload import Side, Workload

# On a CPU, "reduce-overhead" has no CUDA graph to add, and is the same as "compiled".
MODES = {"eager": None, "compiled": "default", "reduce-overhead": "reduce-overhead"}


def workloads() -> Iterator[Workload]:
    for mode, algorithm, shared, backward in itertools.product(
        MODES, ALGORITHMS, (True, False), (False, True)
    ):
        if algorithm == "DQN" and shared:
            continue
        layout = "" if algorithm == "DQN" else " shared" if shared else " separate"
        yield Workload(
            f"{algorithm}{layout}, {mode}, {'with backward' if backward else 'forward'}",
            partial(_prepare, algorithm, shared, MODES[mode], backward),
            proof=partial(_noiseless_terms, algorithm, shared),
            measures_memory=True,
        )


def _prepare(
    algorithm: str, shared: bool, mode: str | None, backward: bool, side: Side
) -> dict[str, Callable[[], Any]]:
    loss, data = make_loss(side, algorithm, shared), make_batch(algorithm, side.device)
    weights = list(loss.parameters())
    if mode is not None:
        loss(data.copy())  # TorchRL makes its estimator and its caches in the first call
        side.cleanup.callback(torch.compiler.reset)
    module = loss if mode is None else torch.compile(loss, mode=mode)

    def total() -> Tensor:
        terms = [x for key, x in module(data.copy()).items() if key.startswith("loss")]
        return sum(terms[1:], terms[0])

    def step(function: Callable[[], Tensor]) -> None:
        value = function()
        if backward:
            value.backward()
            for weight in weights:
                weight.grad = None

    calls: dict[str, Callable[[], Any]] = {"plain": partial(step, total)}
    if side.package != "torchrl" and mode is None and algorithm in FLOORS:
        calls["floor"] = partial(step, FLOORS[algorithm](loss, data))
    return calls


def _noiseless_terms(algorithm: str, shared: bool, side: Side) -> dict[str, Tensor]:
    """The packages draw in different orders, so they are compared on a policy without noise."""
    out = make_loss(side, algorithm, shared, noiseless=True)(make_batch(algorithm, side.device))
    # CQL's penalty draws uniform actions of its own.
    return {k: x.detach() for k, x in out.items() if k.startswith("loss") and k != "loss_cql"}
