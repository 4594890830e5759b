"""
PPO plays Pong from pixels
==========================

The agent sees the last four frames, and is told only who has scored. The settings are those of
CleanRL's PPO for Atari. Its runs last ten million steps, over which the rate falls to zero, and this
script makes the first million at a constant rate. A game ends at 21 points, and random play loses it
by about 20. It needs the extra ``atari``, and ``--env`` takes any other game.
"""

import argparse
import sys
from statistics import mean

import matplotlib.pyplot as plt
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from tqdm import tqdm

from torchrl_modules_ref.collectors import Collector, Evaluator
from torchrl_modules_ref.envs import EndOfLifeTransform, SerialEnv, atari_env
from torchrl_modules_ref.modules import (
    ActorValueOperator,
    ConvNet,
    ProbabilisticActor,
    ScalePixels,
    ValueOperator,
)
from torchrl_modules_ref.objectives import ClipPPOLoss, Update
from torchrl_modules_ref.objectives.value import GAE
from torchrl_modules_ref.record import Checkpointer, CSVLogger
from torchrl_modules_ref.record.loggers import generate_exp_name

parser = argparse.ArgumentParser()
parser.add_argument("--env", default="PongNoFrameskip-v4")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--steps", type=int, default=1_000_000, help="environment steps to train for")
parser.add_argument("--episodes", type=int, default=10, help="episodes to evaluate on")
parser.add_argument("--folder", help="for the log and the checkpoint; an earlier run's resumes it")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)
folder = args.folder or f"runs/{generate_exp_name('ppo', 'atari')}"
torch.manual_seed(args.seed)
torch.set_num_threads(1)

# %%
# The environments
# ----------------
# Eight games run side by side. :func:`~torchrl_modules_ref.envs.atari_env` shrinks and stacks the
# frames, and clips the rewards. In a game with several lives, a return will end where a life does.


def make_envs(count, seed):
    envs = SerialEnv(count, lambda: atari_env(args.env).append_transform(EndOfLifeTransform()))
    envs.set_seed(seed)
    return envs.to(args.device)


envs = make_envs(8, args.seed)

# %%
# The agent
# ---------
# The actor and the critic are two heads on DQN's convolutions. Frames stay bytes until the network
# reads them. Its weights have their channels last in memory, which is faster.


def orthogonal(network, gain):
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
    return network


layers = {"num_cells": [32, 64, 64], "kernel_sizes": [8, 4, 3], "strides": [4, 2, 1]}
convolutions = ConvNet(4, **layers, activation_class=nn.ReLU)
trunk = nn.Sequential(ScalePixels(), convolutions, nn.Linear(64 * 7 * 7, 512), nn.ReLU())
policy_head = orthogonal(nn.Linear(512, envs.action_spec.n), 0.01)
agent = ActorValueOperator(
    TensorDictModule(orthogonal(trunk, 2**0.5), ["pixels"], ["features"]),
    ProbabilisticActor(
        TensorDictModule(policy_head, ["features"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    ),
    ValueOperator(orthogonal(nn.Linear(512, 1), 1.0), ["features"]),
).to(args.device, memory_format=torch.channels_last)
actor, critic = agent.get_policy_operator(), agent.get_value_operator()

advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, shifted=True, device=args.device)
advantage.set_keys(done="end-of-life", terminated="end-of-life")
loss = ClipPPOLoss(
    actor,
    critic,
    clip_epsilon=0.1,
    clip_value=0.1,
    entropy_coeff=0.01,
    critic_coeff=0.25,
    loss_critic_type="l2",
    normalize_advantage=True,
)
optimizer = torch.optim.Adam(loss.parameters(), 2.5e-4, eps=1e-5, fused=True)
update = Update(loss, optimizer, max_grad_norm=0.5, mode="replay")

# %%
# Training
# --------
# A replayed update runs the shared convolutions once for both heads. The curve is the mean score of the
# last 20 games. A resumed run starts new games.

BATCH, MINIBATCH, EPOCHS = 8 * 128, 256, 4
NEEDED = "pixels", "action", "action_log_prob", "state_value", "advantage", "value_target"

collector = Collector(envs, actor, frames_per_batch=BATCH, total_frames=args.steps)
logger, returns, curve = CSVLogger("log", folder), [], {}
parts = {"loss": loss, "optimizer": optimizer, "collector": collector}
run = {"env": args.env, "seed": args.seed}
checkpointer = Checkpointer(folder, run, **parts, returns=returns, curve=curve)
frames = checkpointer.load()
progress = tqdm(desc=folder, initial=frames, total=args.steps, unit="step")

for steps in collector:
    frames += steps.numel()
    with torch.no_grad():
        batch = advantage(steps).select(*NEEDED).reshape(-1)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(batch), device=args.device).split(MINIBATCH):
            metrics = update(batch[rows])

    returns += steps["next", "episode_reward"][steps["next", "done"]].tolist()
    progress.update(steps.numel())
    if frames % (10 * BATCH) == 0 or frames >= args.steps:
        logger.log_metrics(metrics, step=frames)
        if returns:
            curve[frames] = mean(returns[-20:])
            logger.log_scalar("return", curve[frames], step=frames)
            progress.set_postfix({"return": curve[frames]})
        checkpointer.save(frames)

progress.close()
collector.shutdown()

# %%
# The result
# ----------
# The actor samples its actions here too, since its likeliest ones would play the same game each time.

test_envs = make_envs(args.episodes, args.seed + 1_000)
with Evaluator(test_envs, actor, num_trajectories=args.episodes, exploration_type="random") as test:
    score = test.evaluate()["eval/reward"]
print(f"Mean return: {score:.1f}")

_, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
axes.plot(curve.keys(), curve.values(), ".-", label="the last 20 games of training")
axes.axhline(score, color="C1", linestyle="--", label="the evaluation")
axes.set(xlabel="environment steps", ylabel="score")
axes.legend()
plt.show()
