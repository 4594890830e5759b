"""Stable-Baselines3's SAC on HalfCheetah-v4, with the settings of `sac_halfcheetah.py`."""

import argparse

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--episodes", type=int, default=10)
args = parser.parse_args()
torch.set_num_threads(1)
torch.set_flush_denormal(True)  # as in our script

env = make_vec_env("HalfCheetah-v4", 1, seed=args.seed)
agent = SAC("MlpPolicy", env, learning_starts=10_000, seed=args.seed, device="cpu")


def mean_return(seed):
    test_envs = make_vec_env("HalfCheetah-v4", args.episodes, seed=seed)
    return float(evaluate_policy(agent, test_envs, n_eval_episodes=args.episodes)[0])


curve = {}
while agent.num_timesteps < args.steps:
    agent.learn(min(5_000, args.steps - agent.num_timesteps), reset_num_timesteps=False)
    curve[agent.num_timesteps] = mean_return(args.seed + 1_000)

score = mean_return(args.seed + 2_000)
print(f"Mean return: {score:.1f}")
