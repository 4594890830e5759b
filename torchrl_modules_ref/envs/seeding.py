"""Gives a seeded environment random numbers of its own, though its code calls ``torch.rand``."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Generator

_LENDING = threading.RLock()
_LENT: list[Generator] = []


def next_seed(seed: int) -> int:
    """Returns the seed for the next environment of a batch, which is also TorchRL's."""
    return int.from_bytes(np.random.default_rng(seed).bytes(8)) % (2**32 - 1)


def generators(seed: int, batch_dims: int) -> list[Generator]:
    """Returns three unrelated generators.

    None repeats ``torch.manual_seed(seed)``, or the policy's noise would be the environment's. A
    batch has the seed of its first member, and ``batch_dims`` keeps those two apart.
    """
    seeds = np.random.SeedSequence(int(seed) % 2**64, spawn_key=[batch_dims]).generate_state(3)
    return [Generator().manual_seed(int(x)) for x in seeds]


def drawing_from(own: Generator | None, on_gpu: bool) -> AbstractContextManager[None]:
    """Has torch's default generators draw from ``own``, and then go on as if they had not."""
    if own is None or torch.compiler.is_compiling() or own in _LENT:
        return nullcontext()
    return _lent(own, torch.cuda.default_generators if on_gpu else ())


@contextmanager
def _lent(own: Generator, gpus: Sequence[Generator]) -> Iterator[None]:
    # Two threads would put back each other's states, and a wait could last a whole step, or for ever.
    if not _LENDING.acquire(blocking=False):
        yield
        return
    cpu = torch.default_generator
    saved = [(generator, generator.get_state()) for generator in (cpu, *gpus)]
    _LENT.append(own)
    try:
        for gpu in gpus:
            gpu.manual_seed(int(torch.randint(2**62, (), generator=own, device="cpu")))
        cpu.set_state(own.get_state())
        yield
    finally:
        own.set_state(cpu.get_state())
        for generator, state in saved:
            generator.set_state(state)
        _LENT.pop()
        _LENDING.release()
