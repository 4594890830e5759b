"""
PPO on MuJoCo
=============

This is PPO (Schulman et al., 2017) with the settings of CleanRL's ``ppo_continuous_action.py``, whose
scores are a common baseline. Most of what decides those scores is outside the loss: how observations
and rewards are scaled, how the networks start, and how the rate falls. It needs the extra ``mujoco``,
and ``--env`` takes any Gymnasium task with continuous actions.
"""

import argparse
import sys
from statistics import mean

import matplotlib.pyplot as plt
import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from tqdm import tqdm

from torchrl_modules_ref.collectors import Collector, Evaluator
from torchrl_modules_ref.envs import (
    ClipTransform,
    Compose,
    DoubleToFloat,
    GymEnv,
    RewardNorm,
    RewardSum,
    SerialEnv,
    TransformedEnv,
    VecNorm,
)
from torchrl_modules_ref.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl_modules_ref.objectives import ClipPPOLoss, Update
from torchrl_modules_ref.objectives.value import GAE
from torchrl_modules_ref.record import Checkpointer, CSVLogger
from torchrl_modules_ref.record.loggers import generate_exp_name

parser = argparse.ArgumentParser()
parser.add_argument("--env", default="Hopper-v4")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--steps", type=int, default=1_000_000, help="environment steps to train for")
parser.add_argument("--episodes", type=int, default=20, help="episodes to evaluate on")
parser.add_argument("--folder", help="for the log and the checkpoint; an earlier run's resumes it")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)
folder = args.folder or f"runs/{generate_exp_name('ppo', 'mujoco')}"
torch.manual_seed(args.seed)
torch.set_num_threads(1)

# %%
# The environment
# ---------------
# ``RewardSum`` comes first, so it adds up the true rewards. Observations are standardised, and
# :class:`~torchrl_modules_ref.envs.RewardNorm` keeps the values near 1. The motors get clipped actions,
# and the batch keeps those that were drawn, whose probabilities the loss needs.

GAMMA = 0.99


def make_env():
    return GymEnv(args.env, device=args.device)


def transformed(env, *normalisers):
    motors = env.action_spec_unbatched.space
    transforms = Compose(
        RewardSum(),
        DoubleToFloat(),
        *normalisers,
        ClipTransform(["observation"], low=-10, high=10),
        ClipTransform(in_keys_inv=["action"], low=motors.low, high=motors.high),
    )
    return TransformedEnv(env, transforms)


normaliser = VecNorm(["observation"], decay=1.0, eps=1e-8)
env = transformed(make_env(), normaliser, RewardNorm(GAMMA))
env.set_seed(args.seed)
(senses,), (motors,) = env.observation_spec["observation"].shape, env.action_spec.shape

# %%
# The agent
# ---------
# Actions are normal, with a deviation that is learnt and is the same in every state. Their mean starts
# near 0. The critic's loss is clipped as the actor's is.

RATE = 3e-4


def network(outputs, last_gain):
    mlp = MLP(senses, outputs, num_cells=[64, 64], activation_class=torch.nn.Tanh)
    for layer, gain in zip(list(mlp)[::2], [2**0.5, 2**0.5, last_gain], strict=True):
        torch.nn.init.orthogonal_(layer.weight, gain)
        torch.nn.init.zeros_(layer.bias)
    return mlp


head = torch.nn.Sequential(network(motors, 0.01), AddStateIndependentNormalScale(motors))
actor = ProbabilisticActor(
    TensorDictModule(head, ["observation"], ["loc", "scale"]),
    in_keys=["loc", "scale"],
    distribution_class=IndependentNormal,
    return_log_prob=True,
).to(args.device)
critic = ValueOperator(network(1, 1.0)).to(args.device)
advantage = GAE(gamma=GAMMA, lmbda=0.95, value_network=critic, device=args.device)
loss = ClipPPOLoss(
    actor,
    critic,
    clip_epsilon=0.2,
    clip_value=0.2,
    entropy_bonus=False,
    critic_coeff=0.25,
    loss_critic_type="l2",
    normalize_advantage=True,
    log_explained_variance=False,
)
optimizer = torch.optim.Adam(loss.parameters(), RATE, eps=1e-5, fused=True)
update = Update(loss, optimizer, max_grad_norm=0.5, mode="replay")

# %%
# Training
# --------
# The curve is the mean return of the last 100 episodes. The collector's state has the normalisers'
# statistics in it, so a resumed run goes on with those.

BATCH, MINIBATCH, EPOCHS = 2048, 64, 10
NEEDED = "observation", "action", "action_log_prob", "state_value", "advantage", "value_target"

collector = Collector(env, actor, frames_per_batch=BATCH, total_frames=args.steps)
logger, returns, curve = CSVLogger("log", folder), [], {}
parts = {"loss": loss, "optimizer": optimizer, "collector": collector}
run = {"env": args.env, "seed": args.seed}
checkpointer = Checkpointer(folder, run, **parts, returns=returns, curve=curve)
frames = checkpointer.load()
progress = tqdm(desc=folder, initial=frames, total=args.steps, unit="step")

for steps in collector:
    optimizer.param_groups[0]["lr"] = RATE * (1 - frames / args.steps)
    frames += steps.numel()
    with torch.no_grad():
        batch = advantage(steps).select(*NEEDED)
    for _ in range(EPOCHS):
        for minibatch in batch[torch.randperm(len(batch), device=args.device)].split(MINIBATCH):
            metrics = update(minibatch)

    returns += steps["next", "episode_reward"][steps["next", "done"]].tolist()
    progress.update(steps.numel())
    if frames % (5 * BATCH) == 0 or frames >= args.steps:
        curve[frames] = mean(returns[-100:] or [torch.nan])
        logger.log_metrics({**metrics, "return": curve[frames]}, step=frames)
        progress.set_postfix({"return": curve[frames]})
        checkpointer.save(frames)

progress.close()
collector.shutdown()

# %%
# The result
# ----------
# CleanRL scores the last episodes of training, with their noise, and so do we. In the evaluation the
# actor takes its mean action, and sees through the statistics that it trained with.

test_envs = transformed(SerialEnv(args.episodes, make_env), normaliser.frozen_copy())
test_envs.set_seed(args.seed + 1_000)
with Evaluator(test_envs, actor, num_trajectories=args.episodes) as test:
    figures = {"Mean return": test.evaluate()["eval/reward"]}
score = curve[frames]
print(f"Last 100 episodes: {score:.1f}\nMean return: {figures['Mean return']:.1f}")

_, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
axes.plot(curve.keys(), curve.values(), ".-")
axes.set(xlabel="environment steps", ylabel="return of the last 100 episodes")
plt.show()
