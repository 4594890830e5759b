"""
DQN plays Pong, with each frame stored once
===========================================

DQN replays its last million steps. A step has two stacks of four frames, so a plain buffer would take
56 GB. This one keeps each frame once, in 7 GB if no frame repeats. The network has the small size
of Mnih et al. (2013), which a CPU can train, and the targets are double DQN's, over three steps. In a
million steps it starts to win games, but not steadily: for a stronger player in as many steps, see
:doc:`ppo_pong`. It needs the extra ``atari``, and ``--env`` takes any other game.
"""

import argparse
import sys
from statistics import mean

import matplotlib.pyplot as plt
import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from tqdm import tqdm

from torchrl_modules_ref.collectors import Collector, Evaluator
from torchrl_modules_ref.data import LazyFrameStorage, TensorDictReplayBuffer
from torchrl_modules_ref.envs import MultiStepTransform, SerialEnv, atari_env
from torchrl_modules_ref.modules import MLP, ConvNet, EGreedyModule, QValueActor, ScalePixels
from torchrl_modules_ref.objectives import DQNLoss, HardUpdate, Update
from torchrl_modules_ref.record import Checkpointer, CSVLogger
from torchrl_modules_ref.record.loggers import generate_exp_name

parser = argparse.ArgumentParser()
parser.add_argument("--env", default="PongNoFrameskip-v4")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--steps", type=int, default=1_000_000, help="environment steps to train for")
parser.add_argument("--warmup", type=int, default=10_000, help="steps before the first update")
parser.add_argument("--episodes", type=int, default=10, help="episodes to evaluate on")
parser.add_argument("--folder", help="for the log and the checkpoint; an earlier run's resumes it")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)
folder = args.folder or f"runs/{generate_exp_name('dqn', 'atari')}"
torch.manual_seed(args.seed)
torch.set_num_threads(1)
torch.set_flush_denormal(True)  # idle units leave tiny numbers in Adam, which slow a CPU down

# %%
# The environments
# ----------------
# Eight games run side by side, so that the network chooses eight actions in one call.


def make_envs(count, seed):
    envs = SerialEnv(count, lambda: atari_env(args.env))
    envs.set_seed(seed)
    return envs.to(args.device)


envs = make_envs(8, args.seed)
action_spec = envs.action_spec_unbatched

# %%
# The agent
# ---------
# Frames stay bytes until the network reads them. ε falls from 1 to 0.01 in the first 100,000 steps.
# The activations are ELUs, where the paper has ReLUs. Most of Pong's screen is one gray, so a filter
# that turns negative does so everywhere, and all sixteen ReLUs of the first layer can die.

layers = {"num_cells": [16, 32], "kernel_sizes": [8, 4], "strides": [4, 2]}
network = nn.Sequential(
    ScalePixels(),
    ConvNet(4, **layers, activation_class=nn.ELU),
    MLP(32 * 9 * 9, action_spec.n, num_cells=[256], activation_class=nn.ELU),
)
actor = QValueActor(network, in_keys=["pixels"], spec=action_spec)
exploration = EGreedyModule(action_spec, eps_init=1.0, eps_end=0.01, annealing_num_steps=100_000)
explorer = TensorDictSequential(actor, exploration)
explorer.to(args.device, memory_format=torch.channels_last)

loss = DQNLoss(actor, double_dqn=True, loss_function="smooth_l1")
loss.make_value_estimator(gamma=0.99)
updater = HardUpdate(loss, value_network_update_interval=500)
optimizer = torch.optim.Adam(loss.parameters(), 2.5e-4, eps=1.5e-4, fused=True)
update = Update(loss, optimizer, updater, max_grad_norm=10, mode="replay")

# %%
# The buffer
# ----------
# It is given whole stacks, and gives the same stacks back. ``MultiStepTransform`` makes each written
# step reach three steps ahead, and ``ndim=2`` says that they come as ``[games, time]``.

buffer = TensorDictReplayBuffer(
    storage=LazyFrameStorage(1_000_000, ndim=2),
    transform=MultiStepTransform(n_steps=3, gamma=0.99),
    batch_size=32,
)

# %%
# Training
# --------
# There is one update for every eight steps. The curve is the mean score of the last 20 games. A
# checkpoint has the buffer in it, so the disk needs room for two buffers while it is replaced.

ROUND = 8 * 25

collector = Collector(envs, explorer, frames_per_batch=ROUND, total_frames=args.steps)
logger, returns, curve = CSVLogger("log", folder), [], {}
parts = {"loss": loss, "optimizer": optimizer, "updater": updater, "collector": collector}
run = {"env": args.env, "seed": args.seed}
checkpointer = Checkpointer(folder, run, **parts, buffer=buffer, returns=returns, curve=curve)
frames = checkpointer.load()
progress = tqdm(desc=folder, initial=frames, total=args.steps, unit="step")

for steps in collector:
    frames += steps.numel()
    buffer.extend(steps)
    exploration.step(steps.numel())
    for _ in range(ROUND // 8 if frames > args.warmup else 0):
        metrics = update(buffer.sample().to(args.device))

    returns += steps["next", "episode_reward"][steps["next", "done"]].tolist()
    progress.update(steps.numel())
    if frames % 10_000 == 0 and frames > args.warmup and returns:
        curve[frames] = mean(returns[-20:])
        logger.log_metrics({**metrics, "return": curve[frames]}, step=frames)
        progress.set_postfix({"return": curve[frames]})
    if frames % 100_000 == 0 or frames >= args.steps:
        checkpointer.save(frames)

progress.close()
collector.shutdown()
print(f"Frames stored for each step: {buffer.storage.frame_count / len(buffer):.2f}")

# %%
# The result
# ----------
# One action in a hundred stays random, or the agent would play the same game each time.

noise = EGreedyModule(action_spec, eps_init=0.01, eps_end=0.01)
player = TensorDictSequential(actor, noise).to(args.device)
test_envs = make_envs(args.episodes, args.seed + 1_000)
with Evaluator(
    test_envs, player, num_trajectories=args.episodes, exploration_type="random"
) as test:
    score = test.evaluate()["eval/reward"]
print(f"Mean return: {score:.1f}")

_, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
axes.plot(curve.keys(), curve.values(), ".-", label="the last 20 games of training")
axes.axhline(score, color="C1", linestyle="--", label="the evaluation")
axes.set(xlabel="environment steps", ylabel="score")
axes.legend()
plt.show()
