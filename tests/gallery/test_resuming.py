"""The scripts that keep a log and a checkpoint, on runs that are too short to learn."""

import runpy
import sys

import matplotlib.pyplot as plt
import pytest
import torch

from docs import learning
from tools.scores.runs import script
from torchrl_modules_ref.collectors import Evaluator

# The steps after which a run stops, and its other options. It is resumed to twice as many.
RESUMABLE = {
    "ppo_mujoco": (2048, "--env=Hopper-v5"),
    "sac_halfcheetah": (20, "--env=InvertedPendulum-v5 --warmup=10"),
    "rainbow_acrobot": (1000, ""),
    "ppo_pong": (1024, ""),
    "dqn_pong": (200, "--warmup=0"),
    "ppo_text": (32, "--episodes=256"),
    "mappo_navigation": (4096, ""),
    "offline_minari": (4, ""),
}
pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, *options):
        steps, own = RESUMABLE[name]
        scratch = learning.scratch_arguments(script(name), tmp_path)
        defaults = [f"--steps={steps}", "--episodes=1", *own.split(), *scratch]
        monkeypatch.setattr(sys, "argv", [name, *defaults, *options])
        return runpy.run_path(str(script(name))), capsys.readouterr()

    def briefly(evaluator, *args, init=Evaluator.__init__, **options):
        init(evaluator, *args, **options, max_steps=200)

    monkeypatch.setattr(Evaluator, "__init__", briefly)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "public"))
    monkeypatch.setattr(plt, "show", lambda: None)
    plt.switch_backend("agg")
    yield run
    plt.close("all")
    torch.set_flush_denormal(False)


def updates(names):
    return max(state["step"].item() for state in names["optimizer"].state.values())


@pytest.mark.parametrize("name", RESUMABLE)
def test_a_run_goes_on_from_its_folder_and_too_short_a_one_would_fail_the_build(run, name):
    steps, _ = RESUMABLE[name]
    first, (out, _) = run(name)
    faults = learning.faults(name, out)
    assert not any("missing" in fault for fault in faults)
    assert faults or name in learning.ONLY_RUN

    second, (_, progress) = run(name, f"--steps={2 * steps}")
    assert f" {steps}/{2 * steps} [" in progress.split("\r" + second["folder"])[1]
    assert updates(second) >= 2 * updates(first) > 0
    assert second["curve"].keys() >= first["curve"].keys()
    assert name == "ppo_text" or second["update"].replays


def test_a_pettingzoo_task_needs_only_its_constructor(run):
    names, (out, _) = run("mappo_navigation", "--task=simple_spread", "--algorithm=ippo")
    assert names["batch"][names["ACTION"]].shape == (4096, 3, 5)
    assert updates(names) == 8 * 8
    assert "Mean return: -" in out


def test_a_dataset_is_taken_by_its_name_for_each_algorithm(run, tmp_path, monkeypatch):
    recorded, _ = run("offline_minari", "--algorithm=bc")
    monkeypatch.setenv("MINARI_DATASETS_PATH", f"{recorded['folder']}/datasets")
    options = "--dataset=pendulum/mixed-v0", "--algorithm=td3_bc", "--seed=1", "--folder=other"
    named, _ = run("offline_minari", *options)
    assert torch.equal(named["returns"], recorded["returns"])
    assert not (tmp_path / "other" / "datasets").exists()
