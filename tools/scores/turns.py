"""Lets processes run one at a time, in short turns, and counts the wall time that each has had."""

import contextlib
import signal
import subprocess
import time

TURN_SECONDS = 0.5


def take_turns(processes, seconds=TURN_SECONDS):
    """Returns each process's turns once all have ended, by `perf_counter`, which processes share."""
    turns = {process: [] for process in processes}
    try:
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        while living := [process for process in processes if process.poll() is None]:
            for process in living:
                start = time.perf_counter()
                process.send_signal(signal.SIGCONT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(seconds)
                process.send_signal(signal.SIGSTOP)
                turns[process].append((start, time.perf_counter()))
    finally:
        for process in processes:
            process.kill()  # a stopped process would outlast Ctrl-C
    return list(turns.values())


def time_within(turns, start, end):
    return sum(max(min(last, end) - max(first, start), 0) for first, last in turns)
