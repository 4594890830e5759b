"""The training scripts, on runs that are too short to learn. `make docs` checks that they learn."""

import runpy
import sys
from pathlib import Path
from statistics import mean, median
from unittest import mock

import matplotlib.pyplot as plt
import pytest
import torch

from docs import full_runs, learning
from tests.gallery.test_resuming import RESUMABLE
from tools.scores.races import RACES
from tools.scores.runs import digest, script
from tools.scores.studies import SMALL, STUDIES
from torchrl_modules_ref.modules import GPWorldModel
from torchrl_modules_ref.objectives import Update

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "gallery" / "training"
# Enough steps for some updates. Ray's script is too slow to start, and runs only in the build.
BRIEF = {
    "ppo_cartpole": 256,
    "dqn_cartpole": 1024,
    "sac_pendulum": 150,
    "td3_pendulum": 1000,
    "recurrent_memory": 1280,
    "iql_offline": 1,
    "qmix_plates": 1536,
    "mppi_pendulum": 0,  # one round is enough for it to learn
    "dreamer_v3_cartpole": 64,
    "td_mpc2_pendulum": 40,
    "pilco_swing_up": 40,
    "resume": 300,
    "export_onnx": 256,
}
# In two episodes, a guess can be right both times.
GUESSES = {"recurrent_memory": ["--episodes=100"]}
RACED, PUBLISHED = full_runs.races(), full_runs.published()


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a script's text in an empty folder, and returns its names and its output."""

    def run(name, *options, package="torchrl_modules_ref"):
        text = (SCRIPTS / f"{name}.py").read_text(encoding="utf-8")
        text = text.replace("from torchrl_modules_ref.", f"from {package}.")
        monkeypatch.setattr(sys, "argv", [name, f"--steps={BRIEF[name]}", "--episodes=2", *options])
        exec(compile(text, name, "exec"), names := {"__name__": "__main__"})
        return names, capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    monkeypatch.setattr(plt, "show", lambda: None)
    plt.switch_backend("agg")
    yield run
    plt.close("all")
    torch.set_flush_denormal(False)


def keep_pilco_untrained(monkeypatch):
    """One episode may be enough for a Gaussian process, so it sees steps that hardly move."""

    def fit(model, steps, real=GPWorldModel.fit):
        now = steps["observation", "mean"]
        later = now + 1e-3 * torch.randn_like(now)
        real(model, steps.clone().set(("next", "observation", "mean"), later))

    monkeypatch.setattr(GPWorldModel, "fit", fit)


def test_the_build_checks_every_script():
    assert (
        {file.stem for file in SCRIPTS.glob("*.py")}
        == set(learning.RUNS)
        == {*BRIEF, *RESUMABLE, "ray_ppo"}
    )


@pytest.mark.parametrize("name", BRIEF)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_script_runs_alone_and_too_short_a_run_would_fail_the_build(
    run, name, device, monkeypatch
):
    if name == "pilco_swing_up":
        keep_pilco_untrained(monkeypatch)
    if name == "export_onnx" and device == "cuda":
        pytest.importorskip("onnxruntime")
    with mock.patch.object(Update, "__call__", autospec=True, side_effect=Update.__call__) as calls:
        _, (out, progress) = run(name, f"--device={device}", "--seed=3", *GUESSES.get(name, []))
    if 'mode="replay")' in script(name).read_text(encoding="utf-8"):
        updates = [call.args[0] for call in calls.call_args_list if call.args[0]._mode == "replay"]
        assert updates
        assert all(update.replays for update in updates)
    assert "[00:0" in progress
    assert plt.gca().lines
    faults = learning.faults(name, out)
    assert faults
    assert not any("missing" in fault or "differ" in fault for fault in faults)


def test_only_one_page_trains_a_loss_by_hand():
    texts = {file.stem: file.read_text(encoding="utf-8") for file in SCRIPTS.glob("*.py")}
    by_hand = [name for name, text in texts.items() if "Loss(" in text and ".backward()" in text]
    assert by_hand == ["iql_offline"]


def plain_update(loss, optimizer, target_updater=None, *, max_grad_norm=None, mode):
    """Stands in for `Update`, which TorchRL lacks."""

    def update(batch, terms=None, *, step_targets=True):
        optimizer.zero_grad()
        out = loss(batch)
        sum(out[key] for key in terms or out.keys() if key.startswith("loss")).backward()
        torch.nn.utils.clip_grad_norm_(loss.parameters(), max_grad_norm or torch.inf)
        optimizer.step()
        if target_updater and step_targets:
            target_updater.step()
        return out.detach()

    return update


@pytest.mark.parametrize("name", SMALL)
def test_a_script_trains_on_torchrl_with_its_imports_changed(run, name, monkeypatch):
    monkeypatch.setattr("torchrl.objectives.Update", plain_update, raising=False)
    names, (out, _) = run(name, package="torchrl")
    assert type(names["loss"]).__module__.startswith("torchrl.")
    weights = list(names["loss"].parameters())
    assert all(weight in names["optimizer"].state for weight in weights)
    assert all(weight.isfinite().all() for weight in weights)
    assert "Mean return" in out


@pytest.mark.parametrize("key", PUBLISHED)
def test_the_published_scores_are_of_this_code_and_meet_their_goal(key):
    study, found = PUBLISHED[key]
    assert found["digest"] == digest(study.script), "The script has changed. Run `make scores`."
    assert (len(found["runs"]), found["options"]) == (study.seeds, list(study.options))
    assert all({"Python", "torch"} <= run["versions"].keys() for run in found["runs"])
    assert study.goal is None or median(run["score"] for run in found["runs"]) >= study.goal


def test_every_study_is_published_and_nothing_else():
    assert {file.stem for file in full_runs.RESULTS.iterdir()} == {*STUDIES, "races"}


@pytest.mark.parametrize("key", ["iql", "td3_bc"])
def test_offline_learning_beats_cloning_on_every_seed(key):
    ours, cloned = ([run["score"] for run in PUBLISHED[x][1]["runs"]] for x in (key, "cloning"))
    assert min(ours) > max(cloned)


@pytest.mark.parametrize("key", ["ppo_hopper_v4", "ppo_halfcheetah"])
def test_the_readme_has_the_published_scores_on_mujoco(key):
    study, found = PUBLISHED[key]
    claim = f"{mean(run['score'] for run in found['runs']):,.0f} on {study.task}"
    assert claim in (ROOT / "README.md").read_text("utf-8")


def test_dqn_held_a_million_steps_of_pong_in_the_memory_that_the_scores_page_says():
    (run,) = PUBLISHED["dqn_pong"][1]["runs"]
    gigabytes = run["cost"]["peak_bytes"] / 1e9
    assert run["curve"][-1][0] == 1_000_000
    assert gigabytes < 8
    assert f"was {gigabytes:.1f} GB" in (ROOT / "docs" / "scores.md").read_text("utf-8")


@pytest.mark.parametrize("label", RACES)
def test_the_published_races_are_of_this_code(label):
    race, details = RACES[label], RACED["details"][label]
    assert details["digests"] == race.digests, "A script has changed. Run `make scores`."
    assert details["steps"] == race.steps


@pytest.mark.parametrize(
    ("label", "claim"),
    [
        ("PPO, CartPole", "PPO trains {:.1f} times as fast"),
        ("PPO, Hopper", "{:.1f} times on Hopper"),
        ("SAC, Pendulum", "SAC {:.1f} times"),
    ],
)
def test_the_readme_has_the_published_lead_over_stable_baselines3(label, claim):
    seconds = RACED["races"][label]
    ratio = median(sb3 / ours for ours, sb3 in zip(seconds["ours"], seconds["sb3"], strict=True))
    assert claim.format(ratio) in " ".join((ROOT / "README.md").read_text("utf-8").split())


def test_sac_races_with_no_evaluation_in_its_clock(run, monkeypatch):
    monkeypatch.setattr("torchrl_modules_ref.objectives.Update.__call__", lambda *_: None)
    race = RACES["SAC, Pendulum"]
    names, _ = run(race.script, f"--steps={race.steps}", *race.options)
    assert len(names["buffer"]) == race.steps
    assert not names["curve"]


def test_hoppers_ppo_does_the_work_that_the_scores_page_says(monkeypatch):
    pytest.importorskip("imageio", reason="Gymnasium's MuJoCo tasks import it")
    monkeypatch.setattr(sys, "argv", ["ppo_hopper", "--steps=2048", "--episodes=2"])
    names = runpy.run_path(str(script("ppo_hopper")))
    optimizer, steps = names["optimizer"], names["steps"]
    assert {optimizer.state[x]["step"].item() for x in names["loss"].parameters()} == {10 * 32}
    assert names["update"].replays > 300
    assert steps["observation"].std(0).sub(1).abs().max() < 0.5
    assert steps["action"].abs().max() > 1  # stored as drawn, and clipped only for the motors
    assert names["score"] > names["curve"][2048] > 5


def test_a_page_without_its_figure_stops_the_build():
    with pytest.raises(RuntimeError, match="'Mean return' is missing"):
        learning.check_page(None, "gallery/training/ray_ppo", ['print(f"Mean return: {x}")'])
    page = ["Text\n\n.. GENERATED FROM\n\n    Mean return: 400.0\n"]
    learning.check_page(None, "gallery/training/ray_ppo", page)
    learning.say_how_run(None, "gallery/training/ray_ppo", page)
    assert "python ray_ppo.py --steps" in page[0]
