"""
DQN learns CartPole
===================

Can a pole be kept upright for 500 steps, from rewards alone? This script trains double DQN on
Gymnasium's CartPole-v1, which counts as solved at a mean return of 475 over 100 episodes.
"""

import argparse
import copy

import matplotlib.pyplot as plt
import torch
from tensordict.nn import TensorDictSequential
from tqdm import tqdm

from torchrl_modules_ref.envs import GymEnv, SerialEnv
from torchrl_modules_ref.modules import MLP, EGreedyModule, QValueActor
from torchrl_modules_ref.objectives import DQNLoss, HardUpdate

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=100_000, help="the most steps to train for")
args, _ = parser.parse_known_args()
torch.set_num_threads(1)

# %%
# The environments
# ----------------
# One collects experience. Twenty more play greedy episodes side by side, for evaluation.


def make_env():
    return GymEnv("CartPole-v1", categorical_action_encoding=True)


env, test_envs = make_env(), SerialEnv(20, make_env)


@torch.no_grad()
def evaluate(policy, seed):
    with torch.random.fork_rng():
        test_envs.set_seed(seed)
        episodes = test_envs.rollout(500, policy, break_when_all_done=True)
    return episodes["next", "reward"].sum().item() / 20


env.set_seed(args.seed)

# %%
# The agent
# ---------
# The actor takes the action with the greatest Q-value. While collecting, an ε-greedy module
# follows it. The loss keeps the target network, and the updater refreshes it once a round.

ROUND, UPDATES, BATCH = 256, 128, 64

spec = env.action_spec
actor = QValueActor(MLP(4, 2, num_cells=[256, 256], activation_class=torch.nn.ReLU), spec=spec)
exploration = EGreedyModule(spec, eps_init=1.0, eps_end=0.04, annealing_num_steps=8_000)
explorer = TensorDictSequential(actor, exploration)

loss = DQNLoss(actor, loss_function="smooth_l1", double_dqn=True)
loss.make_value_estimator(gamma=0.99)
updater = HardUpdate(loss, value_network_update_interval=UPDATES)
optimizer = torch.optim.Adam(loss.parameters(), lr=2.3e-3, fused=True)

# %%
# Training
# --------
# A plain tensordict serves as the replay buffer. The time limit sets ``done`` and not ``terminated``, so
# the loss still bootstraps there. DQN's score swings from round to round, so we keep the best
# weights, and stop once they play 100 perfect episodes.

buffer, state = env.fake_tensordict().expand(args.steps).clone(), env.reset()
curve, best = {}, None

for stored in tqdm(range(ROUND, args.steps + 1, ROUND), unit="round"):
    with torch.no_grad():
        steps = env.rollout(
            ROUND, explorer, auto_reset=False, tensordict=state, break_when_any_done=False
        )
    buffer[stored - ROUND : stored] = steps.select(*buffer.keys(True, True))
    state = env.step_mdp(steps[-1])
    exploration.step(ROUND)
    if stored < 1000:
        continue

    for _ in range(UPDATES):
        loss(buffer[torch.randint(stored, (BATCH,))])["loss"].backward()
        torch.nn.utils.clip_grad_norm_(loss.parameters(), 10)
        optimizer.step()
        optimizer.zero_grad()
        updater.step()
    curve[stored] = evaluate(actor, seed=1_000)
    if curve[stored] == max(curve.values()):
        best = copy.deepcopy(actor.state_dict())
    if curve[stored] == 500 and all(evaluate(actor, seed) == 500 for seed in range(1_001, 1_005)):
        break

# %%
# The result
# ----------
# The final score comes from 100 episodes that played no part in choosing the weights.

actor.load_state_dict(best)
score = sum(evaluate(actor, seed) for seed in range(2_000, 2_005)) / 5
print(f"Mean return over 100 new episodes: {score:.1f}, after {stored:,} steps")

_, axes = plt.subplots(figsize=(7, 4), layout="constrained")
axes.plot(curve.keys(), curve.values(), label="greedy policy, mean of 20 episodes")
axes.axhline(475, color="gray", linestyle="--", label="solved")
axes.set(xlabel="environment steps", ylabel="return")
axes.legend(loc="center left")
plt.show()

assert score >= 475, "The agent has not solved CartPole. Give it more steps."
