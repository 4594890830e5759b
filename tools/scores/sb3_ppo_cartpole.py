"""Stable-Baselines3's PPO on CartPole-v1, with the RL Baselines3 Zoo's settings."""

import argparse
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=100_000)
args = parser.parse_args()
torch.set_num_threads(1)

agent = PPO(
    "MlpPolicy",
    make_vec_env("CartPole-v1", 8, seed=args.seed),
    n_steps=32,
    batch_size=256,
    n_epochs=20,
    gamma=0.98,
    gae_lambda=0.8,
    ent_coef=0.0,
    learning_rate=lambda left: 1e-3 * max(left, 0),
    clip_range=lambda left: 0.2 * max(left, 0),
    seed=args.seed,
    device="cpu",
)
start = time.perf_counter()
agent.learn(args.steps)
seconds = time.perf_counter() - start
test_envs = make_vec_env("CartPole-v1", 100, seed=args.seed + 1_000)
score = float(evaluate_policy(agent, test_envs, n_eval_episodes=100)[0])
print(f"Mean return: {score:.1f}, after {seconds:.0f} s")
