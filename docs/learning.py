"""How the build runs each training script, and what the script must have learnt."""

import functools
import re
import tempfile
from pathlib import Path

import torch

# A minute is too short to tell whether these learn, so they only have to run.
ONLY_RUN = "rainbow_acrobot", "sac_halfcheetah", "ppo_pong", "dqn_pong"
# In the gallery's order: the arguments, and the range that each printed result must lie in. Floats round
# differently on other CPUs, which is as good as another seed, so the ranges leave room for any.
# Random actions score 22 on CartPole, and about -1,200 on Pendulum.
RUNS = {
    "ppo_cartpole": ("--steps 40000", {"Mean return": (100, 500)}),
    "dqn_cartpole": ("--steps 10000 --episodes 50", {"Mean return": (90, 500)}),
    "sac_pendulum": ("--steps 5000 --episodes 20", {"Mean return": (-700, 0)}),
    "td3_pendulum": ("--steps 7000 --episodes 20", {"Mean return": (-700, 0)}),
    "ppo_mujoco": ("--env Hopper-v5 --steps 12288 --episodes 2", {"Last 100 episodes": (45, 1000)}),
    "rainbow_acrobot": ("--steps 1500 --episodes 2", {"Mean return": (-500, 0)}),
    "sac_halfcheetah": (
        "--env HalfCheetah-v5 --steps 600 --warmup 500 --episodes 1",
        {"Mean return": (-1000, 1000)},
    ),
    "ppo_pong": ("--steps 1024 --episodes 1", {"Mean return": (-21, 21)}),
    "dqn_pong": (
        "--steps 1000 --warmup 600 --episodes 1",
        {"Mean return": (-21, 21), "Frames stored for each step": (0, 1.05)},
    ),
    "ppo_text": (
        "--steps 3200 --rate 0.003 --episodes 1024",
        {"Reward, trained": (0.79, 1), "Reward, untrained": (0, 0.76)},
    ),
    "mappo_navigation": ("--steps 24576 --episodes 100", {"Mean return": (1.8, 4)}),
    "offline_minari": (
        "--steps 4000 --episodes 10",
        {"Mean return": (-800, 0), "Mean return, behaviour": (-1100, -850)},
    ),
    "recurrent_memory": (
        "",
        {
            "Mean return, GRU": (0.9, 1),
            "Mean return, transformer": (0.9, 1),
            "Mean return, feed-forward": (0, 0.6),
        },
    ),
    "iql_offline": ("", {"Mean return, IQL": (90, 500), "Mean return, behaviour": (15, 30)}),
    "qmix_plates": ("", {"Mean return, QMIX": (7, 12), "Mean return, random moves": (0, 2)}),
    "mppi_pendulum": ("", {"Mean return": (-600, 0)}),
    # A model that has learnt nothing leaves 100% of the variance unexplained, or more.
    "dreamer_v3_cartpole": (
        "--steps 2048",
        {"Mean return": (60, 500), "Unexplained variance, %": (0, 70)},
    ),
    "td_mpc2_pendulum": (
        "--steps 3200 --episodes 10",
        {"Mean return": (-900, 0), "Unexplained variance, %": (0, 20)},
    ),
    "pilco_swing_up": ("--steps 200", {"Unexplained variance, %": (0, 20)}),
    "resume": ("", {"Tensors that differ": (0, 0), "Mean return, resumed": (-800, 0)}),
    "export_onnx": ("", {"Mean return, ONNX": (100, 500), "Actions that differ, %": (0, 0.1)}),
    "ray_ppo": ("--steps 20480", {"Mean return": (100, 500)}),
}


def faults(script, output):
    """Lists the results that are missing from a script's output, or out of range."""
    found = []
    for label, (low, high) in RUNS[script][1].items():
        printed = re.search(rf"^ *{label}: (-?[\d.]+)$", output, re.MULTILINE)
        if not (printed and low <= float(printed[1]) <= high):
            value = printed[1] if printed else "missing"
            found.append(f"{label!r} is {value}, and must lie in [{low}, {high}]")
    return found


def check_page(app, name, source):
    """Stops the build if a script has not learnt."""
    if (script := script_of(name)) and (found := faults(script, source[0])):
        raise RuntimeError(f"{script}.py has not learnt: {'; '.join(found)}.")


def say_how_run(app, name, source):
    if (script := script_of(name)) and (shorter := RUNS[script][0]):
        note = f"The output below is from a shorter run: ``python {script}.py {shorter}``."
        if script == "ppo_text":
            note += " Its two models are tiny and random, and know thirty words."
        source[0] = after_introduction(source[0], note)


def script_of(page):
    """Names the training script that a page shows, if it shows one."""
    folder, _, script = page.rpartition("/")
    return script if folder == "gallery/training" and script != "index" else None


def after_introduction(page, text):
    return page.replace("\n.. GENERATED FROM", f"\n{text}\n\n.. GENERATED FROM", 1)


def arguments(settings, variables):
    script = Path(variables["src_file"])
    return RUNS.get(script.stem, [""])[0].split() + scratch_arguments(script, _scratch().name)


def scratch_arguments(script, folder):
    """Keeps a script's log and checkpoint in a folder, and gives it models that need no download."""
    options = []
    if '"--folder"' in script.read_text(encoding="utf-8"):
        options.append(f"--folder={Path(folder, script.stem)}")
    if script.stem == "ppo_text":
        from docs.tiny_models import save_tiny_models

        options += save_tiny_models(folder)
    return options


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


def reading_order(file):
    script = Path(file).stem
    return list(RUNS).index(script) if script in RUNS else len(RUNS), script


def reset_torch(settings, file):
    """Undoes a script's setting, which would reach the benchmarks."""
    torch.set_flush_denormal(False)
