"""
SAC makes a cheetah run
=======================

Soft actor-critic (Haarnoja et al., 2018) gets further in 100,000 steps than PPO does in a million,
because it learns from each step hundreds of times. The settings are the paper's, with the RL
Baselines3 Zoo's 10,000 random steps at the start. It needs the extra ``mujoco``, and ``--env`` takes
any Gymnasium task with continuous actions.
"""

import argparse
import sys

import matplotlib.pyplot as plt
import torch
from tensordict.nn import TensorDictModule
from tqdm import tqdm

from torchrl_modules_ref.collectors import Collector, Evaluator
from torchrl_modules_ref.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl_modules_ref.envs import DoubleToFloat, GymEnv, SerialEnv
from torchrl_modules_ref.modules import (
    MLP,
    NormalParamExtractor,
    ProbabilisticActor,
    TanhNormal,
    ValueOperator,
)
from torchrl_modules_ref.objectives import SACLoss, SoftUpdate, Update
from torchrl_modules_ref.record import Checkpointer, CSVLogger
from torchrl_modules_ref.record.loggers import generate_exp_name

parser = argparse.ArgumentParser()
parser.add_argument("--env", default="HalfCheetah-v4")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--steps", type=int, default=100_000, help="environment steps to train for")
parser.add_argument("--warmup", type=int, default=10_000, help="random steps at the start")
parser.add_argument("--episodes", type=int, default=10, help="episodes to evaluate on")
parser.add_argument("--folder", help="for the log and the checkpoint; an earlier run's resumes it")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)
folder = args.folder or f"runs/{generate_exp_name('sac', 'mujoco')}"
torch.manual_seed(args.seed)
torch.set_num_threads(1)
torch.set_flush_denormal(True)  # idle units leave tiny numbers in Adam, which slow a CPU down

# %%
# The environment
# ---------------
# MuJoCo's observations are float64, and the networks' weights float32.


def make_env():
    return GymEnv(args.env, device=args.device).append_transform(DoubleToFloat())


env = make_env()
env.set_seed(args.seed)
(senses,), (motors,) = env.observation_spec["observation"].shape, env.action_spec.shape

# %%
# The agent
# ---------
# The actor writes a normal's mean and the logarithm of its deviation, and a tanh squashes the draw into
# the motors' range. The loss adds a second critic, a target for each, and the temperature α, which it
# tunes towards an entropy of −1 for each motor.


def network(inputs, outputs):
    return MLP(inputs, outputs, num_cells=[256, 256], activation_class=torch.nn.ReLU)


head = torch.nn.Sequential(network(senses, 2 * motors), NormalParamExtractor("exp"))
actor = ProbabilisticActor(
    TensorDictModule(head, ["observation"], ["loc", "scale"]),
    in_keys=["loc", "scale"],
    spec=env.action_spec,
    distribution_class=TanhNormal,
    distribution_kwargs={"low": env.action_spec.space.low, "high": env.action_spec.space.high},
).to(args.device)
critic = ValueOperator(network(senses + motors, 1), ["observation", "action"]).to(args.device)

loss = SACLoss(actor, critic, loss_function="l2")
loss.make_value_estimator(gamma=0.99)
optimizer = torch.optim.Adam(loss.parameters(), 3e-4, fused=True)
updater = SoftUpdate(loss, tau=0.005)
update = Update(loss, optimizer, updater, mode="replay")

# %%
# Training
# --------
# There is one update for each step. An :class:`~torchrl_modules_ref.collectors.Evaluator` plays the
# trials with the actor's mean action, in environments of its own, and always from the same starts.

ROUND = 10

storage = LazyTensorStorage(1_000_000, device=args.device)
buffer = TensorDictReplayBuffer(storage=storage, batch_size=256)
collector = Collector(
    env, actor, frames_per_batch=ROUND, total_frames=args.steps, init_random_frames=args.warmup
)
evaluator = Evaluator(SerialEnv(args.episodes, make_env), actor, num_trajectories=args.episodes)


def mean_return(seed):
    return evaluator.evaluate_episodes(seed=seed)["episode_reward"].mean().item()


logger, curve, metrics = CSVLogger("log", folder), {}, {}
parts = {"loss": loss, "optimizer": optimizer, "updater": updater, "collector": collector}
run = {"env": args.env, "seed": args.seed}
checkpointer = Checkpointer(folder, run, **parts, buffer=buffer, curve=curve)
frames = checkpointer.load()
progress = tqdm(desc=folder, initial=frames, total=args.steps, unit="step")

for steps in collector:
    frames += steps.numel()
    buffer.extend(steps)
    for _ in range(ROUND if frames > args.warmup else 0):
        metrics = update(buffer.sample())

    progress.update(steps.numel())
    if frames % 5_000 == 0 or frames >= args.steps:
        curve[frames] = mean_return(args.seed + 1_000)
        logger.log_metrics({**metrics, "return": curve[frames]}, step=frames)
        progress.set_postfix({"return": curve[frames]})
        checkpointer.save(frames)

progress.close()
collector.shutdown()

# %%
# The result
# ----------
# The score is that of the last weights, on starting states that the curve has not used.

score = mean_return(args.seed + 2_000)
evaluator.shutdown()
print(f"Mean return: {score:.1f}")

_, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
axes.plot(curve.keys(), curve.values(), "o-")
axes.set(xlabel="environment steps", ylabel="return")
plt.show()
