"""
Offline learning from a Minari dataset
======================================

A log of past behaviour is seldom an expert's. Here one episode in four is of a controller that swings
a pendulum up, and the rest are random. Behaviour cloning imitates the mixture. IQL (Kostrikov et al.,
2022) and TD3+BC (Fujimoto and Gu, 2021) read the rewards too, and neither ever touches the pendulum.
It needs the extra ``minari``. ``--dataset mujoco/hopper/medium-v0`` trains on a public dataset, or on
any other whose observations and actions are vectors.
"""

import argparse
import os
import sys

import gymnasium
import matplotlib.pyplot as plt
import minari
import numpy as np
import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule, TensorDictSequential
from tqdm import tqdm

from torchrl_modules_ref.collectors import Evaluator
from torchrl_modules_ref.data import TensorDictReplayBuffer, TensorStorage
from torchrl_modules_ref.data.datasets import MinariExperienceReplay
from torchrl_modules_ref.envs import (
    Compose,
    DoubleToFloat,
    GymWrapper,
    ObservationNorm,
    SerialEnv,
)
from torchrl_modules_ref.modules import (
    MLP,
    IndependentNormal,
    ProbabilisticActor,
    TanhModule,
    ValueOperator,
)
from torchrl_modules_ref.objectives import BCLoss, IQLLoss, SoftUpdate, TD3BCLoss, Update
from torchrl_modules_ref.record import Checkpointer, CSVLogger
from torchrl_modules_ref.record.loggers import generate_exp_name

parser = argparse.ArgumentParser()
parser.add_argument("--algorithm", choices=["iql", "td3_bc", "bc"], default="iql")
parser.add_argument("--dataset", help="a name of Minari's; without one, the script records its own")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--steps", type=int, default=20_000, help="updates to train for")
parser.add_argument("--episodes", type=int, default=100, help="episodes to evaluate on")
parser.add_argument("--folder", help="for the log and the checkpoint; an earlier run's resumes it")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)
folder = args.folder or f"runs/{generate_exp_name(args.algorithm, 'minari')}"
torch.manual_seed(args.seed)
torch.set_num_threads(1)

# %%
# Recording a dataset
# -------------------
# The controller pumps energy into the swing, and catches the pendulum near the top. The dataset goes
# into the run's folder, in Minari's format.


def controller(observation):
    cos, sin, speed = observation
    if cos > 0.85:
        return -10 * sin - 2 * speed
    return speed * (15 * (1 - cos) - speed**2 / 2)


def episode(env, rng, is_skilled):
    seen, actions, rewards = [env.reset(seed=int(rng.integers(2**31)))[0]], [], []
    for _ in range(200):
        torque = np.clip(controller(seen[-1]), -2, 2) + rng.normal(0, 0.3)
        actions.append(np.float32([torque if is_skilled else rng.uniform(-2, 2)]).clip(-2, 2))
        observation, reward, *_ = env.step(actions[-1])
        seen.append(observation)
        rewards.append(reward)
    ends = {"terminations": [False] * 200, "truncations": [False] * 199 + [True]}
    steps = {"observations": np.stack(seen), "actions": np.stack(actions), "rewards": rewards}
    return minari.data_collector.EpisodeBuffer(**steps, **ends)


name = args.dataset or "pendulum/mixed-v0"
if not args.dataset:
    os.environ["MINARI_DATASETS_PATH"] = os.path.abspath(f"{folder}/datasets")
    if name not in minari.list_local_datasets():
        env, rng = gymnasium.make("Pendulum-v1"), np.random.default_rng(args.seed)
        episodes = [episode(env, rng, is_skilled=number % 4 == 0) for number in range(200)]
        about = dict.fromkeys(["author", "author_email", "code_permalink", "description"], "")
        minari.create_dataset_from_buffers(name, episodes, env, env, "mixed", **about)

# %%
# Loading it
# ----------
# Observations are standardised, as for TD3+BC. Rewards are scaled so that the best and the worst episode
# differ by 1,000, as for IQL. The dataset says which environment it came from.

steps = DoubleToFloat()(MinariExperienceReplay(name, batch_size=256)[:]).to(args.device)
rewards = steps["next", "reward"]
returns = torch.bincount(steps["episode"].cpu(), rewards.flatten().cpu())
print(f"Mean return, behaviour: {returns.mean():.1f}")
rewards *= 1_000 / (returns.max() - returns.min())

spread, middle = torch.std_mean(steps["observation"], 0)
keys = ["observation", ("next", "observation")]
steps = ObservationNorm(middle, spread + 1e-3, keys, standard_normal=True)(steps)
storage = TensorStorage(steps.select("observation", "action", "next"), device=args.device)
buffer = TensorDictReplayBuffer(storage=storage, batch_size=256)

dataset = minari.load_dataset(name)
test_envs = SerialEnv(args.episodes, lambda: GymWrapper(dataset.recover_environment(eval_env=True)))
norm = ObservationNorm(middle, spread + 1e-3, ["observation"], standard_normal=True)
test_envs = test_envs.to(args.device).append_transform(Compose(DoubleToFloat(), norm))
action_spec = test_envs.action_spec_unbatched
(senses,), (motors,) = middle.shape, action_spec.shape

# %%
# The agents
# ----------
# All three have the same network, whose output a tanh keeps in the motors' range. IQL puts a normal
# around that. The losses have the papers' settings for locomotion, but for one. TD3+BC divides the
# critic's pull by the size of the values, and one torque moves the pendulum's by only a hundredth of
# that. With the paper's α it would do little more than clone.


def network(inputs, outputs):
    return MLP(inputs, outputs, num_cells=[128, 128], activation_class=torch.nn.ReLU)


actor = TensorDictSequential(
    TensorDictModule(network(senses, motors), ["observation"], ["action"]),
    TanhModule(["action"], spec=action_spec),
)
critic = ValueOperator(network(senses + motors, 1), ["observation", "action"])

if args.algorithm == "iql":
    normal = TensorDictSequential(
        TensorDictModule(actor[0].module, ["observation"], ["loc"]),
        TanhModule(["loc"], low=action_spec.space.low, high=action_spec.space.high),
        TensorDictModule(AddStateIndependentNormalScale(motors), ["loc"], ["loc", "scale"]),
    )
    policy = ProbabilisticActor(normal, ["loc", "scale"], distribution_class=IndependentNormal)
    value = ValueOperator(network(senses, 1))
    loss = IQLLoss(policy, critic, value, expectile=0.7, temperature=3.0)
elif args.algorithm == "td3_bc":
    loss = TD3BCLoss(actor, critic, action_spec=action_spec, alpha=None if args.dataset else 400)
else:
    loss = BCLoss(actor)

loss.to(args.device)
actor.to(args.device)
optimizer = torch.optim.Adam(loss.parameters(), 3e-4, fused=True)
parts = {"loss": loss, "optimizer": optimizer}
if args.algorithm != "bc":
    parts["updater"] = SoftUpdate(loss, tau=0.005)
update = Update(loss, optimizer, parts.get("updater"), mode="replay")

# %%
# Training
# --------
# TD3+BC trains its actor at every other update. The trials are only watched: nothing from them enters
# the buffer, and the score is that of the last weights.
#
# Train for longer than the critics' loss suggests. What decides this task is the value of standing
# still at the top, which is rare in the data and is learnt last. Until then, IQL's actor pumps energy
# into the swing and never brakes, which is worse than doing nothing.

evaluator = Evaluator(test_envs, actor, num_trajectories=args.episodes)


def mean_return(seed):
    return evaluator.evaluate_episodes(seed=seed)["episode_reward"].mean().item()


logger, curve = CSVLogger("log", folder), {}
run = {"algorithm": args.algorithm, "dataset": name, "seed": args.seed}
checkpointer = Checkpointer(folder, run, **parts, curve=curve)
done = checkpointer.load()
progress = tqdm(range(done + 1, args.steps + 1), folder, args.steps, initial=done, unit="update")

for step in progress:
    if args.algorithm == "td3_bc" and step % 2:
        metrics = update(buffer.sample(), ["loss_qvalue"], step_targets=False)
    else:
        metrics = update(buffer.sample())

    if step % max(args.steps // 10, 1_000) == 0 or step == args.steps:
        curve[step] = mean_return(args.seed + 1_000)
        terms = {key: term for key, term in metrics.items() if key.startswith("loss")}
        logger.log_metrics({**terms, "return": curve[step]}, step=step)
        progress.set_postfix({"return": curve[step]})
        checkpointer.save(step)

# %%
# The result
# ----------

score = mean_return(args.seed + 2_000)
figures = {"Mean return, behaviour": returns.mean().item()}
evaluator.shutdown()
print(f"Mean return: {score:.1f}")

_, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
axes.plot(curve.keys(), curve.values(), "o-", label=args.algorithm)
axes.axhline(returns.mean(), color="gray", linestyle="--", label="the behaviour in the data")
axes.set(xlabel="updates", ylabel="return")
axes.legend()
plt.show()
