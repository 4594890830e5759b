"""The published run is whole, and the README repeats its figures."""

import re
from pathlib import Path

import pytest

from docs.performance_tables import newest_runs, on_the_cpu
from torchrl_modules_ref.bench.reporting import goals, report
from torchrl_modules_ref.bench.workloads import families

ROOT = Path(__file__).parents[2]
HEADLINES = {
    "advantages run": ("values", "all but TD(0)"),
    "hashing": ("hashing", "all"),
    "CartPole rollouts": ("envs", "CartPole"),
    "replay buffers": ("replay", "all"),
    "losses": ("losses", "eager, with backward"),
}


@pytest.fixture(scope="module")
def published():
    return report.families_of(on_the_cpu(newest_runs(ROOT / "docs/results")))


def test_every_row_that_a_cpu_can_run_was_timed(published):
    timed = {(family, row.name) for family, rows in published.items() for row in rows if row.ours}
    assert timed == {(f, w.name) for f, w in families.select([], [], False) if not w.needs_cuda}


@pytest.mark.parametrize("words", HEADLINES)
def test_the_readme_agrees(published, words):
    (goal,) = (goal for goal in goals.GOALS if (goal.family, goal.label) == HEADLINES[words])
    claim = re.search(
        rf"{words} ([\d.]+) times", " ".join((ROOT / "README.md").read_text("utf-8").split())
    )
    assert claim[1] == f"{goals.mean_speedup(goal.rows(published[goal.family])):.2g}"
