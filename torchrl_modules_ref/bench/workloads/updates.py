"""A whole update of each loss: forward, backward, the optimizer and the targets."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from tensordict import TensorDictBase
from tensordict.nn import CudaGraphModule
from torch import nn

from torchrl_modules_ref.bench.workloads.agents import ALGORITHMS, ON_POLICY, make_batch, make_loss
from torchrl_modules_ref.bench.workloads.floors import FLOORS
from torchrl_modules_ref.bench.workloads.losses import noiseless_terms, total
from torchrl_modules_ref.bench.workloads.workload import Calls, Side, Workload

MODES = ("eager", "compiled", "CUDA graph")
WARM_UP = 4  # the calls that compile and fill the optimizer's state, before a graph is recorded


def workloads() -> Iterator[Workload]:
    for mode, algorithm in itertools.product(MODES, ALGORITHMS):
        has_floor = mode == "eager" and algorithm in FLOORS
        yield Workload(
            f"{algorithm}, {mode}",
            partial(_prepare, algorithm, mode),
            proof=partial(noiseless_terms, algorithm, True),
            floor=partial(_floor, algorithm) if has_floor else None,
            quick=has_floor,
            costly=mode != "eager",
            needs_cuda=mode != "eager",
            first_calls=1 if mode == "eager" else WARM_UP + 1,
        )


def make_update(
    side: Side, algorithm: str
) -> tuple[nn.Module, Callable[[TensorDictBase], TensorDictBase]]:
    """Returns the loss, and a function that trains it on a batch."""
    loss = make_loss(side, algorithm, shared=True)
    optimizer, soft_update = _adam(loss, side), side.module("objectives").SoftUpdate
    updater = None if algorithm in ON_POLICY else soft_update(loss, tau=0.005)

    def update(data: TensorDictBase) -> TensorDictBase:
        optimizer.zero_grad()
        terms = loss(data.copy())
        total(terms).backward()
        optimizer.step()
        if updater is not None:
            updater.step()
        return terms.detach()

    return loss, update


def _adam(loss: nn.Module, side: Side) -> torch.optim.Adam:
    return torch.optim.Adam(loss.parameters(), 1e-5, capturable=side.device.type == "cuda")


def _floor(algorithm: str, side: Side) -> Callable[[], None]:
    """The loss in plain torch and the optimizer, without the targets' step."""
    loss = make_loss(side, algorithm, shared=True)
    forward, optimizer = (
        FLOORS[algorithm](loss, make_batch(algorithm, side.device), shared=True),
        _adam(loss, side),
    )

    def update() -> None:
        optimizer.zero_grad()
        forward().backward()
        optimizer.step()

    return update


def _prepare(algorithm: str, mode: str, side: Side) -> Calls:
    (_, update), data = make_update(side, algorithm), make_batch(algorithm, side.device)
    if mode != "eager":
        update(data)  # TorchRL makes its estimator and its caches in the first call
        side.kept.clear()
        torch.compiler.reset()
        update = torch.compile(update)
    if mode == "CUDA graph":
        update = CudaGraphModule(update, warmup=WARM_UP, in_keys=[], out_keys=[])
    return {"plain": partial(update, data)}
