import inspect

import pytest
import torch
from torch import nn

from tests.parity.packages import BOTH, TOLERANCE
from tests.steps import assert_same, random_steps
from torchrl_modules_ref.objectives.value import functional


@pytest.mark.parametrize("name", functional.__all__)
@pytest.mark.parametrize("gamma_per_step", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
def test_functions(name, gamma_per_step, gradients):
    floats = ["state_value", "next_state_value", "reward", "log_pi", "log_mu"]
    inputs = {key: torch.randn(3, 11, 1).requires_grad_(gradients) for key in floats}
    done = torch.rand(3, 11, 1) < 0.2
    per_step = gamma_per_step and name != "reward2go"  # TorchRL's takes one number
    inputs |= {
        "gamma": torch.rand(3, 11, 1) if per_step else 0.9,
        "lmbda": 0.8,
        "done": done,
        "terminated": done & (torch.rand(3, 11, 1) < 0.5),
        "rho_thresh": 1.2,
        "c_thresh": 0.9,
    }
    inputs = {
        k: x
        for k, x in inputs.items()
        if k in inspect.signature(getattr(functional, name)).parameters
    }

    def run(package):
        out = getattr(package, name)(**inputs)
        out = torch.stack(out) if isinstance(out, tuple) else out
        leaves = [inputs[key] for key in floats if key in inputs]
        return out, torch.autograd.grad(out.sin().sum(), leaves) if gradients else ()

    torch.testing.assert_close(*map(run, BOTH), **TOLERANCE)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GAE", {"lmbda": 0.8}),
        ("GAE", {"lmbda": 0.8, "average_gae": True}),
        ("GAE", {"lmbda": 0.8, "average_gae": True, "group_key": "action"}),
        ("GAE", {"lmbda": 0.8, "auto_reset_env": True}),
        ("GAE", {"lmbda": 0.8, "time_dim": 0}),
        ("TD0Estimator", {}),
        ("TD0Estimator", {"average_rewards": True}),
        ("TD1Estimator", {"average_rewards": True, "group_key": "action"}),
        ("TDLambdaEstimator", {"lmbda": 0.8}),
    ],
)
@pytest.mark.parametrize("multi_step", [False, True])
def test_estimators(name, options, multi_step):
    data, network = random_steps(4, 9), nn.Linear(3, 1)
    data["next", "truncated"] = data["next", "done"] & ~data["next", "terminated"]
    if multi_step:
        data["steps_to_next_obs"] = torch.randint(1, 4, (4, 9))

    def run(package):
        steps = data.clone()
        observation = steps["observation"].requires_grad_()
        critic = package.ValueOperator(network)
        getattr(package, name)(gamma=0.9, value_network=critic, differentiable=True, **options)(
            steps
        )
        (steps["gradient"],) = torch.autograd.grad(steps["advantage"].sin().sum(), observation)
        return steps.select("advantage", "value_target", "state_value", "gradient")

    assert_same(*map(run, BOTH), **TOLERANCE)


def test_gae_with_invalid_steps():
    data, network = random_steps(4, 9).set("ok", torch.rand(4, 9, 1) < 0.7), nn.Linear(3, 1)

    def run(package):
        gae = package.GAE(
            gamma=0.9, lmbda=0.8, value_network=package.ValueOperator(network), average_gae=True
        )
        gae.set_keys(valid="ok")
        return gae(data.clone())

    assert_same(*map(run, BOTH), **TOLERANCE)
