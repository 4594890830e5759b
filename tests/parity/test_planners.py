"""The two searches draw different plans, so they are compared on many of them."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from tests.parity.packages import BOTH


def planner(p, name):
    class Imagined(p.ModelBasedEnvBase):
        def _reset(self, tensordict, **kwargs):
            return TensorDict(x=torch.zeros(1))

    env = Imagined(TensorDictModule(torch.nn.Linear(1, 1), ["action"], ["reward"]))
    env.observation_spec, env.state_spec = (p.Composite(x=p.Unbounded(1)) for _ in range(2))
    env.action_spec, env.reward_spec = p.Unbounded(1), p.Unbounded(1)
    if name == "CEM":
        return p.CEMPlanner(env, 1, 2, 20000, 10000)
    critic = p.ValueOperator(torch.zeros_like, in_keys=["x"])
    advantage = p.TDLambdaEstimator(gamma=0.9, lmbda=0.9, value_network=critic)
    return p.MPPIPlanner(env, advantage, 0.25, 1, 1, 20000, 15000)


@pytest.mark.parametrize("name", ["CEM", "MPPI"])
def test_same_action_from_torchrls_state(name):
    ours, theirs = (planner(p, name) for p in BOTH)
    ours.env.world_model.module.weight.data.fill_(-1)
    theirs.env.world_model.module.weight.data.fill_(2)
    ours.load_state_dict(theirs.state_dict())
    actions = [one(one.env.reset())["action"].item() for one in (ours, theirs)]
    assert actions[0] == pytest.approx(actions[1], abs=0.04)
