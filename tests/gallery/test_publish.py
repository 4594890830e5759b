"""The job behind `make scores`, on scripts that only say what they were given."""

import platform
import sys

import pytest

from docs import full_runs
from tools.scores import publish, races, runs
from tools.scores.studies import Reference, Study

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
SCRIPT = '''"""Logs its arguments, and scores its seed."""
import argparse, pathlib, sys, time
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
parser.add_argument("--steps", type=int, default=7)
args, _ = parser.parse_known_args()
script = pathlib.Path(sys.argv[0])
with open(script.with_name("log"), "a") as log:
    print(script.stem, *sys.argv[1:], file=log)
start = time.perf_counter()
time.sleep(0.02)
seconds, curve = time.perf_counter() - start, {1: 0.0}
score = args.seed + 100 * script.stem.startswith("sb3")
'''


STUDIES = {
    "a": Study(
        "ppo_cartpole", "Task", "A", 2, reference=Reference("Paper", 1443, 46), filmed=False
    ),
    "b": Study("long", "Task", "B", 3, options=("--env=b",), filmed=False, page="ppo_cartpole"),
}


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Runs the command, and returns the runs that it started."""
    scripts = ["long", *(race.script for race in races.RACES.values())]
    for name in scripts:
        for prefix in ("", "sb3_"):
            resumable = '# "--folder"' * (name == "long")
            (tmp_path / f"{prefix}{name}.py").write_text(SCRIPT + resumable)
    monkeypatch.setattr(runs, "script", lambda name: tmp_path / f"{name}.py")
    monkeypatch.setattr(runs, "KEPT", tmp_path / "kept")
    monkeypatch.setattr(races, "SEEDS", range(2))
    for name, value in {"STUDIES": STUDIES, "SCRIPTS": scripts, "version": lambda _: "2"}.items():
        monkeypatch.setattr(publish, name, value)
    for module in (publish, full_runs):
        monkeypatch.setattr(module, "RESULTS", tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def job(*options):
        (log := tmp_path / "log").write_text("")
        monkeypatch.setattr(sys, "argv", ["publish", *options])
        publish.main()
        return log.read_text().splitlines()

    return job


def test_a_study_is_run_once_and_published_with_its_versions(job):
    started = sorted(job("--part=untimed"))
    assert started[3:] == ["ppo_cartpole --seed=0", "ppo_cartpole --seed=1"]
    folders = [line.removeprefix(f"long --seed={i} --env=b ") for i, line in enumerate(started[:3])]
    assert len(set(folders)) == 3
    assert all(folder.startswith(f"--folder={runs.KEPT}") for folder in folders)
    assert job("--part=untimed") == []

    found = full_runs.published(STUDIES)
    assert found["b"][1]["runs"][2]["versions"] == {"Python": platform.python_version()}
    table = full_runs._scores(found.values())
    assert "`A, Task <gallery/training/ppo_cartpole>` | 1 | 1,443 ± 46 (Paper) |" in table
    assert "<../tools/scores/long.py>` | 1 |  | **1** | 0 · 1 · 2 |" in table


def test_a_plot_has_the_seeds_mean_and_range_and_the_reference():
    curves = [[[10, 0], [20, 2], [30, 10]], [[10, 2], [20, 6]]]  # the second stops early
    figure = full_runs._plot([[(STUDIES["a"], [{"curve": curve} for curve in curves])]], 1)
    (axes,) = figure.axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[1, 4, 8], [1443, 1443]]
    corners = {tuple(point) for point in axes.collections[0].get_paths()[0].vertices}
    assert corners == {(10, 0), (20, 2), (30, 6), (10, 2), (20, 6), (30, 10)}


def test_the_races_run_apart_and_one_can_be_renewed_alone(job, tmp_path):
    timed = job("--part=timed")
    assert len(timed) == 3 * 2 * 2
    assert "sac_pendulum --seed=1 --steps=2000 --trial-every=0" in timed
    assert "sb3_sac_pendulum --seed=1 --steps=2000" in timed
    assert not any("--steps" in line for line in job())
    assert not list(runs.KEPT.iterdir())

    first = full_runs.races()
    assert list(first["races"]) == ["PPO, CartPole", "PPO, Hopper", "SAC, Pendulum"]
    for label, seconds in first["races"].items():
        assert {side: len(each) for side, each in seconds.items()} == {"ours": 2, "sb3": 2}
        assert first["details"][label]["scores"] == {"ours": [0, 1], "sb3": [100, 101]}

    assert {x.split()[0] for x in job("--only=ppo_hopper")} == {"ppo_hopper", "sb3_ppo_hopper"}
    second = full_runs.races()
    assert second["details"] == first["details"]
    second["races"]["PPO, Hopper"] = {"ours": [2, 4], "sb3": [3, 10]}
    row = "| PPO, Hopper | 20,480 | 3.0 | 6.5 | **2.00×** (1.50 to 2.50) | 0.50 | 100 |"
    assert row in full_runs._races(second)
