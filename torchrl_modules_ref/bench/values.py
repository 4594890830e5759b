"""The workloads of the returns and advantages."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from torchrl_modules_ref.bench.workload import Side, Workload


def workloads() -> Iterator[Workload]:
    gae = "generalized_advantage_estimate"
    functions = {
        "GAE": gae,
        "TD(0)": "td0_return_estimate",
        "TD(1)": "td1_return_estimate",
        "TD(λ)": "td_lambda_return_estimate",
    }
    for label, function in functions.items():
        yield Workload(f"{label} 300×500", partial(_prepare, function, (300, 500, 1), 0.95, False))
    for rows in (1, 32):
        for as_tensor in (False, True):
            name = f"GAE {rows}×512, γ a {'tensor' if as_tensor else 'number'}"
            yield Workload(name, partial(_prepare, gae, (rows, 512, 1), 0.99, as_tensor))


def _prepare(
    function: str, shape: tuple[int, ...], gamma: float, as_tensor: bool, side: Side
) -> dict[str, Callable[[], Any]]:
    value, next_value, reward = torch.randn(3, *shape).to(side.device)
    done = (torch.rand(shape) < 0.1).to(side.device)
    inputs = {
        "gamma": torch.full(shape, gamma, device=side.device) if as_tensor else gamma,
        "lmbda": 0.95,
        "state_value": value,
        "next_state_value": next_value,
        "reward": reward,
        "done": done,
        "terminated": done.clone(),
    }
    module = side.module("objectives.value.functional")
    plain = getattr(module, function)
    kwargs = {name: x for name, x in inputs.items() if name in inspect.signature(plain).parameters}
    calls: dict[str, Callable[[], Any]] = {"plain": partial(plain, **kwargs)}
    if (vectorised := getattr(module, f"vec_{function}", plain)) is not plain:
        calls["vec"] = partial(vectorised, **kwargs)
    return calls
