"""
Learning offline from random play
=================================

Can an agent that never touches the pendulum do better than the behaviour in its data? Here that
behaviour is random. Implicit Q-learning (Kostrikov et al., 2022) finds the steps that turned out well,
joins them across episodes, and imitates only those. The control clones every step.
"""

import argparse
import copy
import sys

import matplotlib.pyplot as plt
import torch
from tensordict.nn import TensorDictModule
from tqdm import trange

from torchrl_modules_ref.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl_modules_ref.envs import GymEnv, SerialEnv, set_exploration_type
from torchrl_modules_ref.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl_modules_ref.objectives import BCLoss, IQLLoss, SoftUpdate

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--steps", type=int, default=2_400, help="updates to train for")
parser.add_argument("--episodes", type=int, default=50, help="episodes to evaluate on")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)
torch.manual_seed(args.seed)
torch.set_num_threads(1)

# %%
# The data
# --------
# These 200 episodes of random torques are all that the agents will ever see. Their rewards are scaled
# down, so that the values stay near 1.


def make_envs(count, seed):
    envs = SerialEnv(count, lambda: GymEnv("Pendulum-v1", device=args.device))
    envs.set_seed(seed)
    return envs


played = make_envs(200, args.seed).rollout(200)
behaviour = played["next", "reward"].sum().item() / len(played)
played["next", "reward"] = played["next", "reward"] / 10

storage = LazyTensorStorage(played.numel(), device=args.device)
buffer = TensorDictReplayBuffer(storage=storage, batch_size=256)
buffer.extend(played.reshape(-1))

# %%
# The agents
# ----------
# With an expectile of 0.9, :math:`V(s)` is the value of the better stored actions, and not their mean.
# The temperature says how much more the actor imitates those. The clone starts as its copy.


def network(inputs):
    return MLP(inputs, 1, num_cells=[64, 64], activation_class=torch.nn.ReLU, device=args.device)


actor = ProbabilisticActor(
    TensorDictModule(network(3), ["observation"], ["loc"]),
    in_keys=["loc"],
    distribution_class=IndependentNormal,
    distribution_kwargs={"scale": 1.0},
)
clone = copy.deepcopy(actor)
critic, value = ValueOperator(network(4), ["observation", "action"]), ValueOperator(network(3))

loss = IQLLoss(actor, critic, value, loss_function="l2", expectile=0.9, temperature=30.0)
loss.make_value_estimator(gamma=0.97)
cloning, updater = BCLoss(clone), SoftUpdate(loss, tau=0.1)
optimizer = torch.optim.Adam([*loss.parameters(), *cloning.parameters()], 3e-3, fused=True)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

# %%
# Training
# --------
# The episodes for the curve are only watched. Nothing from them enters the buffer.

test_envs = make_envs(args.episodes, args.seed)
policies = {"IQL": actor, "cloning": clone}
curves = {name: {} for name in policies}


def mean_return(policy, seed):
    # Seeding an environment seeds torch too, and training must not notice.
    with torch.no_grad(), torch.random.fork_rng(), set_exploration_type("deterministic"):
        test_envs.set_seed(seed)
        return test_envs.rollout(200, policy)["next", "reward"].sum().item() / args.episodes


for update in trange(1, args.steps + 1, unit="update"):
    batch = buffer.sample()
    terms = loss(batch).update(cloning(batch))
    sum(term for name, term in terms.items() if name.startswith("loss")).backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    updater.step()
    if update % max(args.steps // 6, 1) == 0:
        for name, policy in policies.items():
            curves[name][update] = mean_return(policy, args.seed + 1_000)

# %%
# The result
# ----------
# Cloning random torques gives their mean, which is no torque at all.

print(f"Mean return, behaviour: {behaviour:.1f}")
_, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
for name, policy in policies.items():
    print(f"Mean return, {name}: {mean_return(policy, args.seed + 2_000):.1f}")
    axes.plot(curves[name].keys(), curves[name].values(), "o-", label=name)
axes.axhline(behaviour, color="gray", linestyle="--", label="the behaviour in the data")
axes.set(xlabel="updates", ylabel="return")
axes.legend()
plt.show()
