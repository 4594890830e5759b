"""The workloads of the returns and advantages."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial

import torch

from torchrl_modules_ref.bench.workloads.workload import Calls, Side, Workload

GAE = "generalized_advantage_estimate"
FUNCTIONS = {
    "GAE": GAE,
    "TD(0)": "td0_return_estimate",
    "TD(1)": "td1_return_estimate",
    "TD(λ)": "td_lambda_return_estimate",
}


def workloads() -> Iterator[Workload]:
    for label, function in FUNCTIONS.items():
        yield estimate(f"{label} 300×500", function, (300, 500, 1), 0.95)
    for rows in (1, 32):
        for as_tensor in (False, True):
            name = f"GAE {rows}×512, γ a {'tensor' if as_tensor else 'number'}"
            yield estimate(name, GAE, (rows, 512, 1), 0.99, as_tensor)


def estimate(
    name: str, function: str, shape: tuple[int, ...], gamma: float, as_tensor: bool = False
) -> Workload:
    prepare = partial(_prepare, function, shape, gamma, as_tensor)
    return Workload(name, prepare, floor=partial(_one_pass, shape), quick=not as_tensor)


def _prepare(
    function: str, shape: tuple[int, ...], gamma: float, as_tensor: bool, side: Side
) -> Calls:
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
    calls: Calls = {"plain": partial(plain, **kwargs)}
    if (vectorised := getattr(module, f"vec_{function}", plain)) is not plain:
        calls["vec"] = partial(vectorised, **kwargs)
    return calls


def _one_pass(shape: tuple[int, ...], side: Side) -> Callable[[], object]:
    """r + γV′: one pass over two of the inputs."""
    return partial(torch.add, *torch.randn(2, *shape).to(side.device), alpha=0.99)
