"""Times several functions in turns, so that a slow spell of the machine hits them all."""

import itertools
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def thread_count(threads: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def seconds_per_call(call: Callable[[], object], count: int, device: torch.device) -> float:
    """Times ``count`` calls, and waits for the device on both sides of them."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return (time.perf_counter() - start) / count


def interleaved(
    calls: Mapping[str, Callable[[], object]], device: torch.device, rounds: int, seconds: float
) -> dict[str, list[float]]:
    """Returns each function's seconds per call, in each of ``rounds`` turns of about ``seconds``."""
    counts = {}
    for name, call in calls.items():  # finding how many calls fill a turn is also the warm-up
        count = 1
        while (each := seconds_per_call(call, count, device)) * count < seconds / 4:
            count *= 4
        counts[name] = max(1, round(seconds / each))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = list(calls)
    for _ in range(rounds):
        for name in order:
            samples[name].append(seconds_per_call(calls[name], counts[name], device))
        order.reverse()
    return samples


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """Returns the most memory that torch's allocator holds during a call, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    results: Any = profile.kineto_results
    events = sorted((x.start_ns(), x.nbytes()) for x in results.events() if x.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in events), default=0)
