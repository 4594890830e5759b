"""Networks, policies, critics and exploration."""

from torchrl_modules_ref._core.differences.classes import answer_for_differences
from torchrl_modules_ref.functional.value_scales import (
    signed_hyperbolic,
    signed_parabolic,
    symexp,
    symlog,
)
from torchrl_modules_ref.modules.distributions.by_name import distributions_maps
from torchrl_modules_ref.modules.distributions.categorical import (
    OneHotCategorical,
    ReparamGradientStrategy,
)
from torchrl_modules_ref.modules.distributions.delta import Delta, TanhDelta
from torchrl_modules_ref.modules.distributions.extractor import NormalParamExtractor
from torchrl_modules_ref.modules.distributions.independent_normal import IndependentNormal
from torchrl_modules_ref.modules.distributions.masked import (
    MaskedCategorical,
    MaskedOneHotCategorical,
)
from torchrl_modules_ref.modules.distributions.ordinal import OneHotOrdinal, Ordinal
from torchrl_modules_ref.modules.distributions.tanh_normal import TanhNormal
from torchrl_modules_ref.modules.distributions.tokens import LLMMaskedCategorical
from torchrl_modules_ref.modules.distributions.truncated_normal import TruncatedNormal
from torchrl_modules_ref.modules.dreamer_v3.block_gru import (
    DreamerV3BlockGRU,
    DreamerV3BlockGRUCell,
)
from torchrl_modules_ref.modules.dreamer_v3.filtering import RSSMRolloutV3, RSSMStateEstimatorV3
from torchrl_modules_ref.modules.dreamer_v3.images import (
    DreamerV3ImageDecoder,
    DreamerV3ImageEncoder,
)
from torchrl_modules_ref.modules.dreamer_v3.layers import DreamerV3MLP, SymExpTwoHot
from torchrl_modules_ref.modules.dreamer_v3.policies import (
    DreamerV3DiscreteActor,
    DreamerV3SeededPolicy,
)
from torchrl_modules_ref.modules.dreamer_v3.rssm import RSSMPosteriorV3, RSSMPriorV3
from torchrl_modules_ref.modules.exploration.action_noise import (
    AdditiveGaussianModule,
    OrnsteinUhlenbeckProcessModule,
)
from torchrl_modules_ref.modules.exploration.consistent_dropout import (
    ConsistentDropout,
    ConsistentDropoutModule,
)
from torchrl_modules_ref.modules.exploration.epsilon_greedy import EGreedyModule
from torchrl_modules_ref.modules.exploration.noisy import NoisyLazyLinear, NoisyLinear, reset_noise
from torchrl_modules_ref.modules.exploration.specs import set_exploration_modules_spec_from_env
from torchrl_modules_ref.modules.generative.diffusion import DiffusionActor
from torchrl_modules_ref.modules.generative.flow import FlowMatchingModel, OneStepModel
from torchrl_modules_ref.modules.generative.flow_policies import FlowMatchingPolicy, OneStepPolicy
from torchrl_modules_ref.modules.mcts.scores import (
    EXP3Score,
    MCTSScore,
    MCTSScores,
    PUCTScore,
    UCB1TunedScore,
    UCBScore,
)
from torchrl_modules_ref.modules.multiagent.base import MultiAgentNetBase
from torchrl_modules_ref.modules.multiagent.cross_group import (
    CrossCriticGroupSpec,
    CrossGroupCritic,
)
from torchrl_modules_ref.modules.multiagent.mixers import QMixer, VDNMixer
from torchrl_modules_ref.modules.multiagent.networks import MultiAgentConvNet, MultiAgentMLP
from torchrl_modules_ref.modules.networks.batch_renorm import BatchRenorm1d
from torchrl_modules_ref.modules.networks.conv import Conv3dNet, ConvNet
from torchrl_modules_ref.modules.networks.mlp import MLP
from torchrl_modules_ref.modules.networks.pixels import ScalePixels
from torchrl_modules_ref.modules.networks.presets import (
    DdpgCnnActor,
    DdpgCnnQNet,
    DdpgMlpActor,
    DdpgMlpQNet,
    DuelingCnnDQNet,
    DuelingMlpDQNet,
)
from torchrl_modules_ref.modules.networks.squeeze import Squeeze2dLayer, SqueezeLayer
from torchrl_modules_ref.modules.networks.vmap import VmapModule
from torchrl_modules_ref.modules.pilco.controller import RBFController
from torchrl_modules_ref.modules.pilco.dynamics import GPWorldModel
from torchrl_modules_ref.modules.planners.cem import CEMPlanner
from torchrl_modules_ref.modules.planners.common import MPCPlannerBase
from torchrl_modules_ref.modules.planners.latent import TdMpc2Planner
from torchrl_modules_ref.modules.planners.mppi import MPPIPlanner
from torchrl_modules_ref.modules.policies.bounded import TanhModule
from torchrl_modules_ref.modules.policies.distributional import (
    DistributionalDQNnet,
    DistributionalQValueActor,
    DistributionalQValueModule,
)
from torchrl_modules_ref.modules.policies.hooks import DistributionalQValueHook, QValueHook
from torchrl_modules_ref.modules.policies.language_model import LMHeadActorValueOperator
from torchrl_modules_ref.modules.policies.multi_step import MultiStepActorWrapper
from torchrl_modules_ref.modules.policies.operators import (
    ActorCriticOperator,
    ActorCriticWrapper,
    ActorValueOperator,
)
from torchrl_modules_ref.modules.policies.probabilistic import (
    ProbabilisticActor,
    SafeProbabilisticModule,
    SafeProbabilisticTensorDictSequential,
)
from torchrl_modules_ref.modules.policies.q_value import QValueActor, QValueModule
from torchrl_modules_ref.modules.policies.random import RandomPolicy
from torchrl_modules_ref.modules.policies.safe import Actor, SafeModule, SafeSequential
from torchrl_modules_ref.modules.policies.value_operator import ValueOperator
from torchrl_modules_ref.modules.recurrent.attention import (
    positions_from_is_init,
    segment_causal_mask_from_is_init,
)
from torchrl_modules_ref.modules.recurrent.causal import CausalTransformer
from torchrl_modules_ref.modules.recurrent.cells import GRUCell, LSTMCell
from torchrl_modules_ref.modules.recurrent.mode import recurrent_mode, set_recurrent_mode
from torchrl_modules_ref.modules.recurrent.modules import GRUModule, LSTMModule
from torchrl_modules_ref.modules.recurrent.networks import GRU, LSTM
from torchrl_modules_ref.modules.recurrent.primers import (
    get_env_transforms_from_module,
    get_primers_from_module,
)
from torchrl_modules_ref.modules.recurrent.transformer import TransformerModule
from torchrl_modules_ref.modules.td_mpc.networks import SimplicialNormalization, TdMpc2QEnsemble
from torchrl_modules_ref.modules.transformers.actors import DTActor, OnlineDTActor
from torchrl_modules_ref.modules.transformers.decision_transformer import DecisionTransformer
from torchrl_modules_ref.modules.transformers.inference import DecisionTransformerInferenceWrapper
from torchrl_modules_ref.modules.utils.export import export_onnx_policy
from torchrl_modules_ref.modules.value_norm import (
    PercentileValueNorm,
    PopArtValueNorm,
    RunningValueNorm,
    ValueNorm,
)
from torchrl_modules_ref.modules.value_transforms import (
    ComposeValueTransform,
    IdentityValueTransform,
    SignedHyperbolicValueTransform,
    SymLogValueTransform,
    ValueTransform,
)
from torchrl_modules_ref.modules.world_models.actor import DreamerActor
from torchrl_modules_ref.modules.world_models.images import ObsDecoder, ObsEncoder
from torchrl_modules_ref.modules.world_models.model import WorldModel
from torchrl_modules_ref.modules.world_models.rollout import RSSMRollout
from torchrl_modules_ref.modules.world_models.rssm import RSSMPosterior, RSSMPrior
from torchrl_modules_ref.modules.world_models.wrapper import WorldModelWrapper

__all__ = [
    "GRU",
    "LSTM",
    "MLP",
    "Actor",
    "ActorCriticOperator",
    "ActorCriticWrapper",
    "ActorValueOperator",
    "AdditiveGaussianModule",
    "BatchRenorm1d",
    "CEMPlanner",
    "CausalTransformer",
    "ComposeValueTransform",
    "ConsistentDropout",
    "ConsistentDropoutModule",
    "Conv3dNet",
    "ConvNet",
    "CrossCriticGroupSpec",
    "CrossGroupCritic",
    "DTActor",
    "DdpgCnnActor",
    "DdpgCnnQNet",
    "DdpgMlpActor",
    "DdpgMlpQNet",
    "DecisionTransformer",
    "DecisionTransformerInferenceWrapper",
    "Delta",
    "DiffusionActor",
    "DistributionalDQNnet",
    "DistributionalQValueActor",
    "DistributionalQValueHook",
    "DistributionalQValueModule",
    "DreamerActor",
    "DreamerV3BlockGRU",
    "DreamerV3BlockGRUCell",
    "DreamerV3DiscreteActor",
    "DreamerV3ImageDecoder",
    "DreamerV3ImageEncoder",
    "DreamerV3MLP",
    "DreamerV3SeededPolicy",
    "DuelingCnnDQNet",
    "DuelingMlpDQNet",
    "EGreedyModule",
    "EXP3Score",
    "FlowMatchingModel",
    "FlowMatchingPolicy",
    "GPWorldModel",
    "GRUCell",
    "GRUModule",
    "IdentityValueTransform",
    "IndependentNormal",
    "LLMMaskedCategorical",
    "LMHeadActorValueOperator",
    "LSTMCell",
    "LSTMModule",
    "MCTSScore",
    "MCTSScores",
    "MPCPlannerBase",
    "MPPIPlanner",
    "MaskedCategorical",
    "MaskedOneHotCategorical",
    "MultiAgentConvNet",
    "MultiAgentMLP",
    "MultiAgentNetBase",
    "MultiStepActorWrapper",
    "NoisyLazyLinear",
    "NoisyLinear",
    "NormalParamExtractor",
    "ObsDecoder",
    "ObsEncoder",
    "OneHotCategorical",
    "OneHotOrdinal",
    "OneStepModel",
    "OneStepPolicy",
    "OnlineDTActor",
    "Ordinal",
    "OrnsteinUhlenbeckProcessModule",
    "PUCTScore",
    "PercentileValueNorm",
    "PopArtValueNorm",
    "ProbabilisticActor",
    "QMixer",
    "QValueActor",
    "QValueHook",
    "QValueModule",
    "RBFController",
    "RSSMPosterior",
    "RSSMPosteriorV3",
    "RSSMPrior",
    "RSSMPriorV3",
    "RSSMRollout",
    "RSSMRolloutV3",
    "RSSMStateEstimatorV3",
    "RandomPolicy",
    "ReparamGradientStrategy",
    "RunningValueNorm",
    "SafeModule",
    "SafeProbabilisticModule",
    "SafeProbabilisticTensorDictSequential",
    "SafeSequential",
    "ScalePixels",
    "SignedHyperbolicValueTransform",
    "SimplicialNormalization",
    "Squeeze2dLayer",
    "SqueezeLayer",
    "SymExpTwoHot",
    "SymLogValueTransform",
    "TanhDelta",
    "TanhModule",
    "TanhNormal",
    "TdMpc2Planner",
    "TdMpc2QEnsemble",
    "TransformerModule",
    "TruncatedNormal",
    "UCB1TunedScore",
    "UCBScore",
    "VDNMixer",
    "ValueNorm",
    "ValueOperator",
    "ValueTransform",
    "VmapModule",
    "WorldModel",
    "WorldModelWrapper",
    "distributions_maps",
    "export_onnx_policy",
    "get_env_transforms_from_module",
    "get_primers_from_module",
    "positions_from_is_init",
    "recurrent_mode",
    "reset_noise",
    "segment_causal_mask_from_is_init",
    "set_exploration_modules_spec_from_env",
    "set_recurrent_mode",
    "signed_hyperbolic",
    "signed_parabolic",
    "symexp",
    "symlog",
]

answer_for_differences(__name__)
