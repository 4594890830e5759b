"""The workloads of the collectors."""

import itertools
from collections.abc import Iterator
from functools import partial

from tensordict import NestedKey, TensorDictBase

from torchrl_modules_ref.bench.workloads.envs import SIMULATORS, bare_steps, make_env
from torchrl_modules_ref.bench.workloads.workload import Calls, Side, Workload

FRAMES = 100
# A call takes several batches, because asynchronous workers prepare some while the other side runs.
BATCHES = 20
CLASSES = {"single": "Collector", "2 sync": "MultiSyncCollector", "2 async": "MultiAsyncCollector"}


def workloads() -> Iterator[Workload]:
    for simulator, kind in itertools.product(SIMULATORS, CLASSES):
        yield Workload(
            f"{simulator}, {kind}",
            partial(_batches, simulator, kind),
            _shapes,
            floor=partial(bare_steps, simulator, FRAMES * BATCHES),
            quick=(quick := (simulator, kind) == ("CartPole", "single")),
            costly=not quick,
            slow=True,
            has_workers=kind != "single",
        )


def _batches(simulator: str, kind: str, side: Side) -> Calls:
    make = partial(make_env, Side(side.package, side.device), simulator)
    collector = getattr(side.module("collectors"), CLASSES[kind])(
        make if kind == "single" else [make] * 2,
        frames_per_batch=FRAMES,
        device=None if side.device.type == "cpu" else side.device,
    )
    side.cleanup.callback(collector.shutdown)
    collector.set_seed(0)
    batches = iter(collector)

    def take() -> object:
        for _ in range(BATCHES - 1):
            next(batches)
        return next(batches)

    return {"plain": take}


def _shapes(batch: TensorDictBase) -> dict[NestedKey, list[int]]:
    """The packages draw different random actions, so only the keys and the shapes agree."""
    return {key: list(x.shape) for key, x in batch.items(True, True)}
