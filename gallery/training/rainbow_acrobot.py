"""
Rainbow swings up an acrobot
============================

Rainbow (Hessel et al., 2018) is DQN with six additions, and each is one part here: noisy layers, a
dueling head, a distribution of returns, double Q-learning, priorities, and returns over several steps.
The acrobot pays −1 for each step until its tip is above the line, and gives up at −500. The RL
Baselines3 Zoo's DQN scores −77 after as many steps.
"""

import argparse
import sys

import matplotlib.pyplot as plt
import torch
from tqdm import tqdm

from torchrl_modules_ref.collectors import Collector, Evaluator
from torchrl_modules_ref.data import (
    LazyTensorStorage,
    TensorDictPrioritizedReplayBuffer,
)
from torchrl_modules_ref.envs import GymEnv, MultiStepTransform, SerialEnv
from torchrl_modules_ref.modules import (
    DistributionalQValueActor,
    DuelingMlpDQNet,
    NoisyLinear,
)
from torchrl_modules_ref.objectives import DistributionalDQNLoss, HardUpdate, Update
from torchrl_modules_ref.record import Checkpointer, CSVLogger
from torchrl_modules_ref.record.loggers import generate_exp_name

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--steps", type=int, default=100_000, help="environment steps to train for")
parser.add_argument("--episodes", type=int, default=100, help="episodes to evaluate on")
parser.add_argument("--folder", help="for the log and the checkpoint; an earlier run's resumes it")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)
folder = args.folder or f"runs/{generate_exp_name('rainbow', 'acrobot')}"
torch.manual_seed(args.seed)
torch.set_num_threads(1)
torch.set_flush_denormal(True)  # idle units leave tiny numbers in Adam, which slow a CPU down

# %%
# The environment
# ---------------
# Every step pays the same until the goal, so there is nothing to learn before the first arrival. Random
# torques take thousands of steps to build up the swing, which the usual limit of 500 would throw away.
# So episodes may last longer in training. Trials and the score keep the limit.


def make_env(limit=500):
    options = {"categorical_action_encoding": True, "max_episode_steps": limit}
    return GymEnv("Acrobot-v1", **options, device=args.device)


env = make_env(limit=10_000)
env.set_seed(args.seed)

# %%
# The network: noisy, dueling and distributional
# ----------------------------------------------
# For each action it scores 51 returns, from the worst that the discount allows to the best. The noise in
# its heads is all the exploration that there is: it is on while collecting, and off in a trial.

GAMMA, ATOMS, WIDTH, RATE = 0.99, 51, 128, 1e-3

layers = {"num_cells": [WIDTH], "activation_class": torch.nn.ReLU}
network = DuelingMlpDQNet(
    out_features=(ATOMS, env.action_spec.n),
    out_features_value=(ATOMS, 1),
    mlp_kwargs_feature=layers | {"in_features": 6, "out_features": WIDTH},
    mlp_kwargs_output=layers | {"in_features": WIDTH, "layer_class": NoisyLinear},
)
support = torch.linspace(-1 / (1 - GAMMA), 0, ATOMS)
actor = DistributionalQValueActor(network, support, spec=env.action_spec).to(args.device)

# %%
# The loss: double Q-learning
# ---------------------------
# The network picks the next action, and its target says what that is worth.

loss = DistributionalDQNLoss(actor, gamma=GAMMA)
updater = HardUpdate(loss, value_network_update_interval=100)
optimizer = torch.optim.Adam(loss.parameters(), RATE, eps=1.5e-4, fused=True)
update = Update(loss, optimizer, updater, max_grad_norm=10, mode="replay")

# %%
# The buffer: priorities and three steps
# --------------------------------------
# Steps with a large loss are drawn more often, and weigh less to make up for it. The transform adds up
# the rewards of each written step and of the two that follow.

buffer = TensorDictPrioritizedReplayBuffer(
    alpha=0.5,
    beta=0.4,
    storage=LazyTensorStorage(100_000, device=args.device),
    transform=MultiStepTransform(n_steps=3, gamma=GAMMA),
    batch_size=128,
)

# %%
# Training
# --------
# There is one update for every four steps. Over the run the rate falls to 0, and β rises to 1, at which
# the weights undo the priorities' bias in full.

ROUND = 100

collector = Collector(env, actor, frames_per_batch=ROUND, total_frames=args.steps)
trials = max(args.episodes // 10, 1)
evaluator = Evaluator(SerialEnv(trials, make_env), actor, num_trajectories=trials)
logger, curve, metrics = CSVLogger("log", folder), {}, {}
parts = {"loss": loss, "optimizer": optimizer, "updater": updater, "collector": collector}
checkpointer = Checkpointer(folder, {"seed": args.seed}, **parts, buffer=buffer, curve=curve)
frames = checkpointer.load()
progress = tqdm(desc=folder, initial=frames, total=args.steps, unit="step")

for steps in collector:
    optimizer.param_groups[0]["lr"] = RATE * (1 - frames / args.steps)
    buffer.beta = 0.4 + 0.6 * frames / args.steps
    frames += steps.numel()
    buffer.extend(steps)
    for _ in range(ROUND // 4 if frames >= 1_000 else 0):
        metrics = update(batch := buffer.sample())
        buffer.update_tensordict_priority(batch)

    progress.update(steps.numel())
    if frames % 5_000 == 0 or frames >= args.steps:
        trial = evaluator.evaluate_episodes(seed=args.seed + 1_000)
        curve[frames] = trial["episode_reward"].mean().item()
        logger.log_metrics({**metrics, "return": curve[frames]}, step=frames)
        progress.set_postfix({"return": curve[frames]})
        checkpointer.save(frames)

progress.close()
collector.shutdown()
evaluator.shutdown()

# %%
# The result
# ----------
# The score is that of the last weights, on starting states that the curve has not used.

with Evaluator(SerialEnv(args.episodes, make_env), actor, num_trajectories=args.episodes) as test:
    score = test.evaluate_episodes(seed=args.seed + 2_000)["episode_reward"].mean().item()
print(f"Mean return: {score:.1f}")

_, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
axes.plot(curve.keys(), curve.values(), "o-")
axes.axhline(-77, color="gray", linestyle="--")
axes.set(xlabel="environment steps", ylabel="return")
plt.show()
