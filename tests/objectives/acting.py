"""Actors for Gymnasium's small tasks, and the steps that they take there."""

import torch
from tensordict.nn import TensorDictModule
from torch import nn

from torchrl_modules_ref import modules
from torchrl_modules_ref.collectors import Collector
from torchrl_modules_ref.envs import GymEnv, set_exploration_type


def gym(name="Pendulum-v1"):
    env = GymEnv(name)
    env.set_seed(0)
    return env


def gaussian(kind=modules.IndependentNormal, layer=None, **options):
    layers = nn.Sequential(layer or nn.Linear(3, 2), modules.NormalParamExtractor())
    network = TensorDictModule(layers, ["observation"], ["loc", "scale"])
    return modules.ProbabilisticActor(
        network, ["loc", "scale"], distribution_class=kind, return_log_prob=True, **options
    )


def categorical():
    network = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
    return modules.ProbabilisticActor(
        network, ["logits"], distribution_class=modules.OneHotCategorical, return_log_prob=True
    )


def scored(steps):
    return steps.update(
        {key: torch.randn(*steps.shape, 1) for key in ("advantage", "value_target")}
    )


def rollout(env, actor, count=32, mode=None):
    with torch.no_grad(), set_exploration_type(mode):
        return scored(env.rollout(count, actor, break_when_any_done=False))


def collected(env, policy, count=32, **options):
    with Collector(env, policy, frames_per_batch=count, **options) as collector:
        return scored(collector.next())


def train(loss, steps, optimizer, epochs=1, size=16):
    """Returns the output of each call."""
    outs = []
    for _ in range(epochs):
        for batch in steps[torch.randperm(len(steps))].split(size):
            outs.append(loss(batch))
            optimizer.zero_grad()
            loss.total(outs[-1]).backward()
            optimizer.step()
    return outs
