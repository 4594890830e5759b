"""
Planning in a learnt model with MPPI
====================================

SAC needs thousands of steps to swing this pendulum up. Can a model do with fewer? This agent has no
policy to train. It learns what a torque does, and at each step it tries out plans in that model, by
model-predictive path integral control.
"""

import argparse
import sys

import matplotlib.pyplot as plt
import torch
from tensordict.nn import TensorDictModule
from tqdm import trange

from torchrl_modules_ref.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl_modules_ref.envs import GymEnv, ModelBasedEnvBase, SerialEnv
from torchrl_modules_ref.modules import MLP, MPPIPlanner, ValueOperator
from torchrl_modules_ref.objectives.value import TD1Estimator

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--steps", type=int, default=2_000, help="environment steps to train for")
parser.add_argument("--episodes", type=int, default=20, help="episodes to evaluate on")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)
torch.manual_seed(args.seed)
torch.set_num_threads(1)

# %%
# The model
# ---------
# From an observation and an action, it predicts the change in the observation, and the reward.
# Dividing each by its rough size lets the network work with numbers near 1.

IN_SIZES = torch.tensor([1.0, 1, 4, 1], device=args.device)
OUT_SIZES = torch.tensor([0.2, 0.2, 0.5, 4], device=args.device)


class Dynamics(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = MLP(4, 4, num_cells=[48, 48], activation_class=torch.nn.SiLU)

    def forward(self, observation, action):
        outputs = self.network(torch.cat([observation, action], -1) / IN_SIZES) * OUT_SIZES
        return observation + outputs[..., :3], outputs[..., 3:]


class Imagined(ModelBasedEnvBase):
    def _reset(self, tensordict):
        return self.observation_spec.zero()


def make_env():
    return GymEnv("Pendulum-v1", device=args.device)


dynamics = Dynamics()
world = TensorDictModule(dynamics, ["observation", "action"], ["observation", "reward"])
imagined = Imagined(world, device=args.device)
imagined.set_specs_from_env(make_env())
optimizer = torch.optim.Adam(dynamics.parameters(), 1e-2, fused=True)

# %%
# The planner
# -----------
# A plan's score is its advantage. With a critic that says 0, that is the sum of its rewards. A learnt
# critic would let the planner see past its horizon.

nothing = ValueOperator(lambda observation: 0 * observation[..., :1])
planner = MPPIPlanner(
    imagined,
    TD1Estimator(gamma=1.0, value_network=nothing, device=args.device),
    temperature=1.0,
    planning_horizon=12,
    optim_steps=2,
    num_candidates=64,
    top_k=8,
)

# %%
# Training
# --------
# Each round plays two episodes, and then fits the model to all the steps so far. The first round is
# random, and the planner plays the others.

envs = SerialEnv(2, make_env)
envs.set_seed(args.seed)
storage = LazyTensorStorage(args.steps + 400, device=args.device)
buffer, curve = TensorDictReplayBuffer(storage=storage, batch_size=256), {}

for frames in trange(0, args.steps, 400, unit="round"):
    episodes = envs.rollout(200, planner if frames else None)
    curve[frames] = episodes["next", "reward"].sum().item() / 2
    buffer.extend(episodes.reshape(-1))
    for _ in range(500):
        batch = buffer.sample()
        predicted = torch.cat(dynamics(batch["observation"], batch["action"]), -1)
        actual = torch.cat([batch["next", "observation"], batch["next", "reward"]], -1)
        ((predicted - actual) / OUT_SIZES).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

# %%
# The result
# ----------
# The planner takes the mean of its best plans, with no noise added. The seed fixes the starting
# states and the plans that it draws.

test_envs = SerialEnv(args.episodes, make_env)
test_envs.set_seed(args.seed + 1_000)
score = test_envs.rollout(200, planner)["next", "reward"].sum().item() / args.episodes
print(f"Mean return: {score:.1f}")

_, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
axes.plot(curve.keys(), curve.values(), "o-", label="each round's two episodes")
axes.plot(len(buffer), score, "*", markersize=14, label="the final score")
axes.set(xlabel="environment steps that the model has seen", ylabel="return")
axes.legend(loc="lower right")
plt.show()
