import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from tests.modules.cases import Case, data
from torchrl_modules_ref.envs import PendulumEnv

SMALL = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_inner": 16, "n_positions": 12}
OWN_LAYERS = "Built from torch's layers. tests/parity/test_transformers.py renames the weights."
RANDOM_SEARCH = "The search draws other plans. tests/parity/test_planners.py compares the answers."


def randn(*shapes):
    return lambda: tuple(torch.randn(shape) for shape in shapes)


WINDOWS = randn((5, 4, 3), (5, 4, 2), (5, 4, 1))


class WindowPolicy(nn.Linear):
    def forward(self, *windows):
        return super().forward(torch.cat(windows, -1)).cumsum(-2)


def wrapped(p, context):
    keys = ["observation", "action", "return_to_go"], ["action"]
    policy = TensorDictModule(WindowPolicy(6, 2), *keys)
    return p.DecisionTransformerInferenceWrapper(policy, inference_context=context)


def windows():
    names = "observation", "action", "return_to_go"
    return TensorDict(dict(zip(names, WINDOWS(), strict=True)), [5])


def prior(p, **options):
    return p.RSSMPrior(p.Bounded(-1, 1, (2,)), 4, 4, 3, **options)


def rollout(p, **options):
    drawn = [("next", name) for name in ("prior_mean", "prior_std", "state", "belief")]
    inferred = [("next", name) for name in ("posterior_mean", "posterior_std", "state")]
    seen = [("next", "belief"), ("next", "encoded_latents")]
    return p.RSSMRollout(
        TensorDictModule(prior(p, action_dim=2), ["state", "belief", "action"], drawn),
        TensorDictModule(p.RSSMPosterior(5, 3, 0.1, 4, 6), seen, inferred),
        **options,
    )


def trajectories(batch=(2, 4)):
    steps = data(batch, state=3, belief=4, action=2)()
    return steps.set("next", data(batch, encoded_latents=6)())


def world_model(p):
    return p.WorldModelWrapper(
        TensorDictModule(nn.Linear(3, 3), ["state"], ["state"]),
        TensorDictModule(nn.Linear(3, 1), ["state"], ["reward"]),
    )


def speed_cost(speed):
    return -speed.unsqueeze(-1).square()


def mppi(p):
    critic = p.ValueOperator(speed_cost, in_keys=["thdot"])
    advantage = p.TD1Estimator(gamma=0.9, value_network=critic)
    return p.MPPIPlanner(p.PendulumEnv(), advantage, 2.0, 3, 2, 10, 4)


def pendulums():
    return PendulumEnv().reset(PendulumEnv.gen_params(batch_size=[2]))


LATENTS = randn((2, 5, 3), (2, 5, 4))
STEP = (5, 3), (5, 4), (5, 2)
NOISE = (5, 3)

CASES = {
    "DecisionTransformer": Case(
        lambda p: p.DecisionTransformer(3, 2, SMALL), WINDOWS, no_parity=OWN_LAYERS
    ),
    "DTActor": Case(lambda p: p.DTActor(3, 2, SMALL), WINDOWS, True, OWN_LAYERS),
    "OnlineDTActor": Case(lambda p: p.OnlineDTActor(3, 2, SMALL), WINDOWS, True, OWN_LAYERS),
    "DecisionTransformerInferenceWrapper": Case(lambda p: wrapped(p, 3), windows, exports=True),
    "DecisionTransformerInferenceWrapper short window": Case(lambda p: wrapped(p, 9), windows),
    "DreamerActor": Case(lambda p: p.DreamerActor(2, 2, 5), LATENTS, exports=True),
    "DreamerActor options": Case(lambda p: p.DreamerActor(2, 1, 5, nn.Tanh, 0.6, 0.5), LATENTS),
    "ObsEncoder lazy": Case(lambda p: p.ObsEncoder(2), randn((2, 2, 3, 64, 64))),
    "ObsEncoder": Case(lambda p: p.ObsEncoder(2, 2, 1), randn((1, 14, 18))),
    "ObsDecoder lazy": Case(lambda p: p.ObsDecoder(2), LATENTS),
    "ObsDecoder": Case(lambda p: p.ObsDecoder(2, 3, [3, 4, 5], 7, 1), randn(3, 4)),
    "ObsDecoder two layers": Case(lambda p: p.ObsDecoder(2, 2), LATENTS),
    "RSSMPrior lazy": Case(prior, randn(*STEP)),
    "RSSMPrior": Case(
        lambda p: prior(p, scale_lb=0.7, action_dim=2), randn(*STEP, NOISE), exports=True
    ),
    "RSSMPosterior lazy": Case(lambda p: p.RSSMPosterior(5, 3), LATENTS),
    "RSSMPosterior": Case(
        lambda p: p.RSSMPosterior(5, 3, 0.7, 3, 4), randn((5, 3), (5, 4), NOISE), exports=True
    ),
    "RSSMRollout": Case(rollout, trajectories),
    "WorldModelWrapper": Case(world_model, data(state=3)),
    "CEMPlanner": Case(
        lambda p: p.CEMPlanner(p.PendulumEnv(), 3, 2, 10, 4), pendulums, no_parity=RANDOM_SEARCH
    ),
    "MPPIPlanner": Case(mppi, pendulums, no_parity=RANDOM_SEARCH),
}
ELSEWHERE = {"MPCPlannerBase": "A base class: see its two subclasses."}
