"""The scripts for research on a GPU, simulated and real, for a few updates each."""

import contextlib
import sys

import matplotlib.pyplot as plt
import pytest
import torch

from docs import learning
from tests.fake_cuda import CUDA, fake_cuda
from tools.scores.runs import script
from torchrl_modules_ref.collectors import Evaluator

# The package that each one needs, its options, and the edits that make its batches small.
BRIEF = {
    "ppo_mujoco": ("mujoco", "--env=Hopper-v5 --steps=16", {"2048, 64, 10": "16, 8, 1"}),
    "sac_halfcheetah": ("mujoco", "--env=InvertedPendulum-v5 --warmup=10 --steps=20", {}),
    "rainbow_acrobot": ("gymnasium", "--steps=8", {"ROUND = 100": "ROUND = 8", ">= 1_000": ">= 8"}),
    "ppo_pong": ("ale_py", "--steps=16", {"8 * 128, 256, 4": "16, 8, 1"}),
    "dqn_pong": ("ale_py", "--steps=40 --warmup=0", {"8 * 25": "8 * 5"}),
    "ppo_text": ("transformers", "--steps=32", {}),
    "mappo_navigation": ("vmas", "--steps=256", {"128 * 32, 512, 8": "256, 128, 1"}),
    "offline_minari": ("minari", "--steps=4", {"number in range(200)": "number in range(4)"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BRIEF)
@pytest.mark.parametrize("kind", ["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_a_script_trains_on_the_device_that_it_is_given(name, kind, tmp_path, monkeypatch):
    package, options, edits = BRIEF[name]
    text = script(name).read_text(encoding="utf-8")
    if kind == "real":
        pytest.importorskip(package)
    else:  # a recording is taken below the simulation
        text = text.replace('mode="replay"', 'mode="eager"')
    for large, small in edits.items():
        assert text.count(large) == 1
        text = text.replace(large, small)

    def briefly(evaluator, *args, init=Evaluator.__init__, **options):
        init(evaluator, *args, **options, max_steps=3)

    scratch = learning.scratch_arguments(script(name), tmp_path)
    arguments = [*options.split(), *scratch, "--episodes=2", "--device=cuda"]
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    monkeypatch.setattr(Evaluator, "__init__", briefly)
    monkeypatch.setattr(plt, "show", lambda: None)
    plt.switch_backend("agg")
    try:
        with fake_cuda() if kind == "simulated" else contextlib.nullcontext():
            exec(compile(text, name, "exec"), names := {"__name__": "__main__"})
            assert {weight.device for weight in names["optimizer"].state} == {CUDA}
    finally:
        plt.close("all")
        torch.set_flush_denormal(False)
