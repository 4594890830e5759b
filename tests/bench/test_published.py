"""The published run is whole, and the README and the Performance page say what it shows."""

import json
import re
from pathlib import Path
from statistics import median

import pytest

from docs.performance_tables import newest_runs, on_gpus, on_the_cpu
from tools.scores.studies import SMALL
from torchrl_modules_ref.bench.reporting import report
from torchrl_modules_ref.bench.workloads import families

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "docs/results"
HEADLINES = {
    "training runs": "training",
    "advantages run": "values",
    "hashing": "hashing",
    "replay buffers": "replay",
    "rollouts": "envs",
    "collectors": "collectors",
    "policies": "policies",
    "losses": "losses",
}
LSTM = "LSTM actor, 8 sequences of 64"


def prose(file):
    return " ".join((ROOT / file).read_text("utf-8").split())


@pytest.fixture(scope="module")
def published():
    return report.families_of(on_the_cpu(newest_runs(RESULTS)))


@pytest.fixture(scope="module")
def compared(published):
    return {row.name: row for rows in published.values() for row in rows if row.peer}


def test_every_row_that_a_cpu_can_run_was_timed(published):
    timed = {(family, row.name) for family, rows in published.items() for row in rows if row.ours}
    assert timed == {(f, w.name) for f, w in families.select([], [], False) if not w.needs_cuda}


@pytest.mark.parametrize("words", HEADLINES)
def test_the_readme_agrees(published, words):
    claim = re.search(rf"{words} ([\d.]+) times", prose("README.md"))
    assert claim[1] == f"{report.mean_speedup(published[HEADLINES[words]]):.2g}"


def test_the_agents_reach_the_zoos_scores_as_the_readme_says():
    assert "reach the RL Baselines3 Zoo's scores" in prose("README.md")
    for key, study in SMALL.items():
        runs = json.loads((RESULTS / f"training/{key}.json").read_bytes())["runs"]
        assert median(run["score"] for run in runs) >= study.reference.score


@pytest.mark.parametrize("file", ["README.md", "docs/performance.md"])
def test_the_slowest_row_is_named(compared, file):
    slowest = min(compared.values(), key=lambda row: row.speedup)
    assert slowest.name == LSTM
    assert f"LSTM over sequences takes {1 / slowest.speedup:.1f} times as long" in prose(file)


def test_the_page_accounts_for_every_row_that_is_slower(published, compared):
    page = prose("docs/performance.md")
    assert "Two synchronous workers on Pong may be no faster" in page
    pong = compared["Pong, 2 sync"]
    assert pong.interval[0] < 1 < pong.interval[1]
    assert compared["Pong, 2 async"].interval[0] > 1

    compiled = [row for row in published["losses"] if "compiled" in row.name]
    assert f"up to {1 / min(row.speedup for row in compiled) - 1:.0%} slower" in page
    step = compared["LSTM actor, batch 256"]
    assert f"A single step of 256 rows takes {1 / step.speedup - 1:.0%} longer" in page

    pattern = r"(REINFORCE|A2C|PPO|DQN)\b.*eager,|(Actor|ε-greedy Q-values), batch 256"
    level = [row for name, row in compared.items() if re.match(pattern, name)]
    assert all(0.95 < row.speedup < 1.15 for row in level)
    ppo = compared["PPO separate, eager, with backward"]
    assert f"PPO takes {median(ppo.ours) / median(ppo.floor):.2f} times as long" in page

    slower = {name for name, row in compared.items() if row.speedup < 1}
    assert slower <= {LSTM, step.name, *(row.name for row in compiled + level)}


def test_the_docs_say_whether_a_gpu_has_run_the_package():
    simulated = not on_gpus(newest_runs(RESULTS))
    row = "| NVIDIA GPUs (CUDA) | Only on a simulated device |"
    assert (row in prose("docs/guides/devices.md")) == simulated
    assert ("run only on Linux x86-64, on a CPU" in prose("README.md")) == simulated
