"""Trains the four agents on five seeds, and writes the file that the Scores page shows."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

from runs import KEPT, ROOT, digest, run

from torchrl_modules_ref.bench import describe_machine

OUTPUT = ROOT / "docs" / "results" / "training" / "scores.json"
SEEDS = range(5)
# The RL Baselines3 Zoo's published score, and our goal.
TARGETS = {
    "ppo_cartpole": (500, 475),
    "dqn_cartpole": (500, 475),
    "sac_pendulum": (-157, -157 - 15),
    "td3_pendulum": (-152, -152 - 15),
}


def until_the_goal(seed, whole):
    """Runs SAC again, as far as the first evaluation that met the goal. A seed fixes the course."""
    goal = TARGETS["sac_pendulum"][1]
    steps = next((step for step, value in whole["curve"] if value >= goal), None)
    if steps is None:
        raise SystemExit(f"SAC never reached {goal} on seed {seed}. Its runs are in {KEPT}.")
    part = run("sac_pendulum", seed, steps)
    if part["curve"][-1][1] < goal:
        raise SystemExit(f"SAC took another course on its second run of seed {seed}.")
    return part


def main():
    untimed = [(name, seed) for name in TARGETS if name != "ppo_cartpole" for seed in SEEDS]
    with ThreadPoolExecutor(2) as pool:
        runs = dict(zip(untimed, pool.map(lambda job: run(*job), untimed), strict=True))
    # The timed runs have the machine to themselves, and the two PPOs take turns at going first.
    for seed in SEEDS:
        for name in ("ppo_cartpole", "sb3_ppo_cartpole")[:: -1 if seed % 2 else 1]:
            runs[name, seed] = run(name, seed)
    results = {
        "format": "training scores",
        "version": 1,
        "machine": f"{describe_machine()}, Stable-Baselines3 {version('stable-baselines3')}",
        "scripts": {
            name: {
                "digest": digest(name),
                "zoo": zoo,
                "goal": goal,
                "runs": [runs[name, seed] for seed in SEEDS],
            }
            for name, (zoo, goal) in TARGETS.items()
        },
        "timed": {
            "sb3": [runs["sb3_ppo_cartpole", seed] for seed in SEEDS],
            "sac": [until_the_goal(seed, runs["sac_pendulum", seed]) for seed in SEEDS],
        },
    }
    OUTPUT.parent.mkdir(exist_ok=True)
    OUTPUT.write_text(json.dumps(results, separators=(",", ":")) + "\n")
    shutil.rmtree(KEPT)
    print(f"Wrote {OUTPUT}")


if __name__ == "__main__":
    main()
