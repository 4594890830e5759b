"""
MAPPO and IPPO steer a team to its goals
========================================

Each of three robots must reach its own goal without hitting the others, which it senses by lidar.
All share one actor, and each acts on what it sees itself. The two algorithms differ in the critic:
MAPPO's (Yu et al., 2022) sees what all the robots see, and IPPO's (de Witt et al., 2020) only one
robot's view. It needs the extra ``vmas``, or ``pettingzoo`` for ``--task simple_spread``.
"""

import argparse
import sys

import matplotlib.pyplot as plt
import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from tqdm import tqdm

from torchrl_modules_ref.collectors import Collector, Evaluator
from torchrl_modules_ref.envs import PettingZooEnv, SerialEnv, VmasEnv
from torchrl_modules_ref.modules import MultiAgentMLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl_modules_ref.objectives import IPPOLoss, MAPPOLoss, Update
from torchrl_modules_ref.record import Checkpointer, CSVLogger
from torchrl_modules_ref.record.loggers import generate_exp_name

parser = argparse.ArgumentParser()
parser.add_argument("--algorithm", choices=["mappo", "ippo"], default="mappo")
parser.add_argument("--task", choices=["navigation", "simple_spread"], default="navigation")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--steps", type=int, default=204_800, help="environment steps to train for")
parser.add_argument("--episodes", type=int, default=200, help="episodes to evaluate on")
parser.add_argument("--folder", help="for the log and the checkpoint; an earlier run's resumes it")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)
folder = args.folder or f"runs/{generate_exp_name(args.algorithm, args.task)}"
torch.manual_seed(args.seed)
torch.set_num_threads(1)

# %%
# The environments
# ----------------
# VMAS simulates all its worlds in one call. An episode ends once every robot is on its goal, or after
# 100 steps. A PettingZoo task needs another constructor, and nothing else: the rest of the script reads
# the keys and the sizes from the environment.


def make_envs(count):
    if args.task == "navigation":
        return VmasEnv("navigation", num_envs=count, max_steps=100, n_agents=3, device=args.device)
    options = {"parallel": True, "continuous_actions": True, "device": args.device}
    return SerialEnv(count, lambda: PettingZooEnv("mpe/simple_spread-v4", **options))


envs = make_envs(128)
envs.set_seed(args.seed)
group, _ = envs.action_key
SEEN, ACTION, REWARD = (group, "observation"), (group, "action"), (group, "reward")
agents, senses = envs.observation_spec_unbatched[SEEN].shape
motors = envs.full_action_spec_unbatched[ACTION]

# %%
# The team
# --------
# Each entry of the group has a dimension for the agents. ``centralized`` is the one switch between the
# two algorithms. Every robot has its own reward, so each gets its own advantage.
#
# A robot is paid for coming closer, and so a detour costs it only the discount. At 0.99 that is too
# little: IPPO's robots first learn to arrive, and then wander off.

RATE = 1e-3
is_mappo = args.algorithm == "mappo"


def network(outputs, centralized):
    sizes = {"n_agents": agents, "num_cells": [128, 128], "device": args.device}
    return MultiAgentMLP(senses, outputs, centralized=centralized, share_params=True, **sizes)


width = motors.shape[-1]
head = torch.nn.Sequential(network(width, False), AddStateIndependentNormalScale(width))
actor = ProbabilisticActor(
    TensorDictModule(head, [SEEN], [(group, "loc"), (group, "scale")]),
    in_keys=[(group, "loc"), (group, "scale")],
    out_keys=[ACTION],
    distribution_class=TanhNormal,
    distribution_kwargs={"low": motors.space.low, "high": motors.space.high},
    return_log_prob=True,
).to(args.device)
critic = ValueOperator(network(1, centralized=is_mappo), [SEEN])

loss = (MAPPOLoss if is_mappo else IPPOLoss)(actor, critic, clip_epsilon=0.2, entropy_bonus=False)
loss.make_value_estimator(gamma=0.9, lmbda=0.9)
loss.set_keys(reward=REWARD)
optimizer = torch.optim.Adam(loss.parameters(), RATE, fused=True)
update = Update(loss, optimizer, max_grad_norm=1.0, mode="replay")

# %%
# Training
# --------
# A trial counts the episodes that end before the time limit. In ``navigation``, those are the ones in
# which all the robots have arrived.

BATCH, MINIBATCH, EPOCHS = 128 * 32, 512, 8

collector = Collector(envs, actor, frames_per_batch=BATCH, total_frames=args.steps)
evaluator = Evaluator(make_envs(args.episodes), actor, num_trajectories=args.episodes)


def trial(seed):
    episodes = evaluator.evaluate_episodes(seed=seed)
    arrived = 100 * (~episodes["truncated"]).float().mean().item()
    return {"arrived": arrived, "return": episodes["episode_reward"].mean().item()}


logger, curve = CSVLogger("log", folder), {}
parts = {"loss": loss, "optimizer": optimizer, "collector": collector}
run = {"algorithm": args.algorithm, "task": args.task, "seed": args.seed}
checkpointer = Checkpointer(folder, run, **parts, curve=curve)
frames = checkpointer.load()
progress = tqdm(desc=folder, initial=frames, total=args.steps, unit="step")
SHOWN = "arrived" if args.task == "navigation" else "return"

for steps in collector:
    optimizer.param_groups[0]["lr"] = RATE * (1 - frames / args.steps)
    frames += steps.numel()
    with torch.no_grad():
        batch = loss.value_estimator(steps).reshape(-1)
    for _ in range(EPOCHS):
        for minibatch in batch[torch.randperm(len(batch), device=args.device)].split(MINIBATCH):
            metrics = update(minibatch)

    progress.update(steps.numel())
    if frames % (5 * BATCH) == 0 or frames >= args.steps:
        found = trial(args.seed + 1_000)
        curve[frames] = found[SHOWN]
        logger.log_metrics({**metrics, **found}, step=frames)
        progress.set_postfix(found)
        checkpointer.save(frames)

progress.close()
collector.shutdown()

# %%
# The result
# ----------
# The score is that of the last weights, on starts and goals that the curve has not used.

found = trial(args.seed + 2_000)
score = found[SHOWN]
evaluator.shutdown()
print(f"Ended in time, %: {found['arrived']:.1f}\nMean return: {found['return']:.2f}")

_, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
axes.plot(curve.keys(), curve.values(), "o-")
axes.set(xlabel="environment steps", ylabel=SHOWN)
plt.show()
