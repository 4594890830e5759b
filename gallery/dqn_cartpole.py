"""
DQN learns CartPole
===================

Can a pole be kept upright for 500 steps, from rewards alone? This script trains double DQN on
Gymnasium's CartPole-v1, which counts as solved at a mean return of 475 over 100 episodes.
"""

import argparse
import copy

import gymnasium
import matplotlib.pyplot as plt
import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from tqdm import trange

from torchrl_modules_ref.data import Categorical
from torchrl_modules_ref.modules import MLP, EGreedyModule, QValueActor
from torchrl_modules_ref.objectives import DQNLoss, HardUpdate

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=100_000, help="the most steps to train for")
args, _ = parser.parse_known_args()
torch.manual_seed(args.seed)
torch.set_num_threads(1)

# %%
# The agent
# ---------
# The actor takes the action with the greatest Q-value. While collecting, an ε-greedy module
# follows it. The loss keeps the target network, and the updater refreshes it once a round.

ROUND, UPDATES, BATCH = 256, 128, 64

spec = Categorical(2)
actor = QValueActor(MLP(4, 2, num_cells=[256, 256], activation_class=torch.nn.ReLU), spec=spec)
exploration = EGreedyModule(spec, eps_init=1.0, eps_end=0.04, annealing_num_steps=8_000)
explorer = TensorDictSequential(actor, exploration)

loss = DQNLoss(actor, loss_function="smooth_l1", double_dqn=True)
loss.make_value_estimator(gamma=0.99)
updater = HardUpdate(loss, value_network_update_interval=UPDATES)
optimizer = torch.optim.Adam(loss.parameters(), lr=2.3e-3, fused=True)

# %%
# Evaluation plays greedy episodes side by side.


@torch.no_grad()
def evaluate(episodes, seed):
    envs = gymnasium.make_vec("CartPole-v1", episodes, vectorization_mode="sync")
    observation, _ = envs.reset(seed=seed)
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        action = actor(TensorDict(observation=observation, batch_size=[episodes]))["action"]
        observation, reward, terminated, truncated, _ = envs.step(action.numpy())
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


# %%
# Training
# --------
# The replay buffer is a plain tensordict. The time limit sets ``done`` and not ``terminated``, so
# the loss still bootstraps there. DQN's score swings from round to round, so we keep the best
# weights, and stop once they play 20 perfect episodes.

env = gymnasium.make("CartPole-v1")
observation, _ = env.reset(seed=args.seed)
later = {"observation": observation, "reward": [0.0], "done": [False], "terminated": [False]}
buffer = TensorDict(observation=observation, action=0, next=later).expand(args.steps).clone()
curve, best = {}, None

for step in trange(args.steps):
    with torch.no_grad():
        action = explorer(TensorDict(observation=observation))["action"]
    after, reward, terminated, truncated, _ = env.step(action.item())
    done = terminated or truncated
    later = {"observation": after, "reward": [reward], "done": [done], "terminated": [terminated]}
    buffer[step] = TensorDict(observation=observation, action=action, next=later)
    observation = env.reset()[0] if done else after
    exploration.step()

    if step >= 1000 and step % ROUND == 0:
        for _ in range(UPDATES):
            loss(buffer[torch.randint(step + 1, (BATCH,))])["loss"].backward()
            torch.nn.utils.clip_grad_norm_(loss.parameters(), 10)
            optimizer.step()
            optimizer.zero_grad()
            updater.step()
        curve[step] = evaluate(20, seed=1_000)
        if curve[step] == max(curve.values()):
            best = copy.deepcopy(actor.state_dict())
        if curve[step] == 500:
            break

# %%
# The result
# ----------
# The final score comes from 100 episodes that played no part in choosing the weights.

actor.load_state_dict(best)
score = evaluate(100, seed=2_000)
print(f"Mean return over 100 new episodes: {score:.1f}, after {step:,} steps")

_, axes = plt.subplots(figsize=(7, 4), layout="constrained")
axes.plot(curve.keys(), curve.values(), label="greedy policy, mean of 20 episodes")
axes.axhline(475, color="gray", linestyle="--", label="solved")
axes.set(xlabel="environment steps", ylabel="return")
axes.legend(loc="center left")
plt.show()

assert score >= 475, "The agent has not solved CartPole. Give it more steps."
