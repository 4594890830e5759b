"""Real losses, estimators, modules and distributions have TorchRL's members, or explain why not."""

import pytest
import torch
from torch import nn

from tests.modules import cases as module_cases
from tests.modules.distributions.cases import CASES as DISTRIBUTIONS
from tests.modules.distributions.cases import parameters
from tests.objectives import cases as loss_cases
from tests.objectives.networks import Networks
from tests.parity.members import unexplained
from tests.parity.packages import BOTH, THEIRS
from tests.worlds import Dreamer
from torchrl_modules_ref import modules, objectives


def estimator(name, **options):
    def make(p):
        actor = {"actor_network": Networks(p).gaussian()} if name == "VTrace" else {}
        return getattr(p, name)(gamma=0.9, value_network=Networks(p).value(), **options, **actor)

    return make


def transformer(name):
    def make(p):
        config = p.DecisionTransformer.DTConfig(n_embd=8, n_layer=1, n_head=2, n_inner=8)
        return getattr(p, name)(3, 2, config)

    return make


def language_model(p):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=9)
    return p.LMHeadActorValueOperator(transformers.GPT2LMHeadModel(config))


def dqn(p):
    return p.DQNLoss(p.QValueActor(nn.Linear(3, 2), spec=p.OneHot(2)), action_space="one_hot")


def distribution(case):
    return lambda p: case(p, *parameters(2))


MAKERS = {
    **{name: case.build for name, case in loss_cases.gathered().items()},
    **{name: case.make for name, case in module_cases.gathered("CASES").items()},
    **{name: distribution(case) for name, case in DISTRIBUTIONS.items()},
    **{name: transformer(name) for name in ("DecisionTransformer", "DTActor", "OnlineDTActor")},
    **{name: estimator(name) for name in ("TD0Estimator", "TD1Estimator", "VTrace")},
    **{name: estimator(name, lmbda=0.9) for name in ("TDLambdaEstimator", "GAE")},
    "MultiAgentGAE": estimator("MultiAgentGAE", lmbda=0.9),
    "CrossCriticGroupSpec": lambda p: p.CrossCriticGroupSpec(3, 2, "seen", "value"),
    "ValueEstimatorBase": lambda p: p.ValueEstimatorBase(value_network=None),
    "LossModule": lambda p: p.LossModule(),
    "TargetNetUpdater": lambda p: p.TargetNetUpdater(dqn(p)),
    "SoftUpdate": lambda p: p.SoftUpdate(dqn(p), tau=0.1),
    "HardUpdate": lambda p: p.HardUpdate(dqn(p)),
    "LMHeadActorValueOperator": language_model,
    "MPCPlannerBase": lambda p: type("Mine", (p.MPCPlannerBase,), {"planning": id})(
        p.PendulumEnv()
    ),
    "NormalParamExtractor": lambda p: p.NormalParamExtractor(),
    "QValueHook": lambda p: p.QValueHook("one_hot"),
    "DistributionalQValueHook": lambda p: p.DistributionalQValueHook("one_hot", torch.arange(3.0)),
    "KLAdaptiveLR": lambda p: p.KLAdaptiveLR(torch.optim.SGD([torch.zeros(1)]), 0.01),
    "ValueNorm": lambda p: type(
        "Mine", (p.ValueNorm,), dict.fromkeys(["update", "normalize", "denormalize"], id)
    )(),
    "ValueTransform": lambda p: type("Mine", (p.ValueTransform,), {"forward": id, "inverse": id})(),
    "MCTSScore": lambda p: type("Mine", (p.MCTSScore,), {"forward": id})(),
    "DreamerV3Loss": lambda p: Dreamer(p).loss(),
    "ExponentialQuadraticCost": lambda p: p.ExponentialQuadraticCost(torch.ones(2), torch.eye(2)),
    "RandomPolicy": lambda p: p.RandomPolicy(p.OneHot(2)),
    "set_recurrent_mode": lambda p: p.set_recurrent_mode(True),
}
del MAKERS["GPWorldModel"]  # TorchRL's needs BoTorch
del MAKERS["ScalePixels"]  # which TorchRL lacks


@pytest.mark.parametrize("name", MAKERS)
def test_each_member_of_an_object_is_here_or_explained(name):
    assert unexplained(*map(MAKERS[name], BOTH)) == []


def test_every_class_is_built():
    packages = modules, objectives, objectives.value
    classes = {n for p in packages for n in p.__all__ if isinstance(getattr(p, n), type)}
    shared = {name for name in classes if hasattr(THEIRS, name)}
    enums = {"MCTSScores", "ReparamGradientStrategy", "ValueEstimators"}
    assert shared - {name.split()[0] for name in MAKERS} == {*enums, "GPWorldModel"}


@pytest.mark.parametrize(
    ("name", "members"),
    [
        ("GAE", "advantage_key value_target_key value_key reward_key done_key terminated_key"),
        ("GAE", "steps_to_next_obs_key sample_log_prob_key valid_key shifted"),
        ("DreamerV3ActorLoss", "return_normalization_rate return_normalization_quantiles"),
        ("DreamerV3ActorLoss", "return_normalization_min_scale"),
        ("SoftUpdate", "initialized"),
        ("MaskedCategorical", "num_samples"),
        ("TanhNormal", "device"),
        ("MultiAgentMLP lazy", "initialized"),
        ("MultiAgentMLP buffers", "initialized"),
        ("OnlineDTActor", "log_std_min log_std_max"),
        ("QValueHook", "action_value_key"),
        ("DecisionTransformerInferenceWrapper", "observation_key action_key return_to_go_key"),
        ("DecisionTransformerInferenceWrapper", "out_action_key"),
    ],
)
def test_members_have_torchrls_values(name, members):
    ours, theirs = ([getattr(x, m) for m in members.split()] for x in map(MAKERS[name], BOTH))
    assert ours == theirs
