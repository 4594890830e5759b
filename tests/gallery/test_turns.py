"""The turn-taking by which `make scores` times two scripts."""

import itertools
import subprocess
import sys

import pytest

from tools.scores.turns import take_turns, time_within

BUSY = """
import signal, time
signal.raise_signal(signal.SIGSTOP)
end = time.process_time() + 0.2
while time.process_time() < end: pass
"""


def test_only_the_turns_inside_the_timed_part_count():
    assert time_within([(0, 1), (2, 3), (4, 5), (6, 7)], 2.5, 6.25) == 0.5 + 1 + 0.25


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_processes_alternate_and_work_only_in_their_turns():
    processes = [subprocess.Popen([sys.executable, "-c", BUSY]) for _ in range(2)]
    turns = take_turns(processes, 0.01)
    assert [process.returncode for process in processes] == [0, 0]
    assert all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(turns[0] + turns[1])))
    assert turns[0][0] < turns[1][0] < turns[0][1] < turns[1][1]
    # A process that ran on through the other's turns would end after about half as much of its own.
    assert all(time_within(own, 0, float("inf")) > 0.15 for own in turns)
