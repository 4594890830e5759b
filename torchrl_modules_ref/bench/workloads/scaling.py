"""One workload of each kind, from a tenth of its usual size to ten times that."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torchrl_modules_ref.bench.workloads import agents, envs, hashing, losses, replay, values
from torchrl_modules_ref.bench.workloads.workload import Workload

# For each kind: what grows, its usual size, and the workload of a given size.
KINDS: dict[str, tuple[str, int, Callable[[int], Workload]]] = {
    "GAE": ("steps", 500, lambda n: values.estimate("", values.GAE, (300, n, 1), 0.95)),
    "SAC": ("rows", agents.BATCH, lambda n: losses.call("SAC", True, "eager", True, n)),
    "Sampling": ("rows", replay.BATCH, lambda n: replay.draw("sample", "tensor", "random", n)),
    "CartPole": ("steps", envs.STEPS, lambda n: envs.rollout("CartPole", "plain", n)),
    "SipHash": ("rows", hashing.ROWS, hashing.floats),
}


def workloads() -> Iterator[Workload]:
    for kind, (unit, usual, make) in KINDS.items():
        for factor in (0.1, 1, 10):
            size = round(usual * factor)
            name = f"{kind}, {size:,} {unit}"
            yield replace(make(size), name=name, quick=False, costly=factor > 1)
