"""The workloads of the environments, and of ``step_mdp``."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict

from torchrl_modules_ref.bench.workload import Side, Workload

STEPS = 1000
SIMULATORS = {
    "CartPole": ("GymEnv", "CartPole-v1"),
    "cheetah-run": ("DMControlEnv", "cheetah", "run"),
    "Pong": ("GymEnv", "ALE/Pong-v5"),
}


def workloads() -> Iterator[Workload]:
    for simulator, kind in itertools.product(
        ("CartPole", "cheetah-run"), ("plain", "transformed", "serial", "parallel")
    ):
        yield Workload(f"{simulator}, {kind}", partial(_rollout, simulator, kind), _outline)


def make_env(side: Side, simulator: str) -> Any:
    name, *arguments = SIMULATORS[simulator]
    return getattr(side.module("envs"), name)(*arguments)


def _rollout(simulator: str, kind: str, side: Side) -> dict[str, Callable[[], Any]]:
    envs, make = side.module("envs"), partial(make_env, Side(side.package, side.device), simulator)
    if kind in ("serial", "parallel"):
        env = getattr(envs, f"{kind.title()}Env")(3, make)
    else:
        env = make() if kind == "plain" else envs.TransformedEnv(make(), envs.StepCounter(50))
    if side.device.type != "cpu":
        env = env.to(side.device)
    side.cleanup.callback(env.close)
    env.set_seed(0)
    return {"plain": partial(env.rollout, STEPS, break_when_any_done=False)}


def _outline(rollout: Any) -> dict[Any, Any]:
    """The packages draw different random actions, so only the first state and the shapes agree."""
    first = rollout[..., 0].exclude("action", "next")
    shapes = {
        (*key, "shape") if isinstance(key, tuple) else (key, "shape"): list(x.shape)
        for key, x in rollout.items(True, True)
    }
    return dict(first.items()) | shapes


def step_mdp_workloads() -> Iterator[Workload]:
    names = ("nested", "keep_other", "exclude_reward", "exclude_done", "exclude_action")
    for flags in itertools.product((False, True), repeat=len(names)):
        options = dict(zip(names, flags, strict=True))
        label = ", ".join(name for name in names if options[name]) or "no option"
        yield Workload(
            label,
            partial(_step_mdp, flags[0], dict(list(options.items())[1:])),
            lambda out: dict(out.items(True, True)),
        )


def _step_mdp(nested: bool, options: dict[str, bool], side: Side) -> dict[str, Callable[[], Any]]:
    group = ("agents",) if nested else ()
    step = TensorDict(batch_size=[], device=side.device)
    for name in ("observation", "action", "done", "other"):
        step[(*group, name)] = torch.randn(3)
    for name in ("observation", "reward", "done"):
        step[("next", *group, name)] = torch.randn(3)
    keys = {
        f"{name}_keys": (*group, name) if nested else name for name in ("reward", "done", "action")
    }
    return {"plain": partial(side.module("envs.utils").step_mdp, step, **options, **keys)}
