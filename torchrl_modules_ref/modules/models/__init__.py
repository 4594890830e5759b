"""What we have of TorchRL's ``modules.models``."""

# Written by `python -m tools.import_paths`.

from torchrl_modules_ref._core.differences.absent import explain_absent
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
from torchrl_modules_ref.modules.dreamer_v3.rssm import RSSMPosteriorV3, RSSMPriorV3
from torchrl_modules_ref.modules.exploration.consistent_dropout import (
    ConsistentDropout,
    ConsistentDropoutModule,
)
from torchrl_modules_ref.modules.exploration.noisy import NoisyLazyLinear, NoisyLinear, reset_noise
from torchrl_modules_ref.modules.generative.flow import FlowMatchingModel, OneStepModel
from torchrl_modules_ref.modules.models.act import ACTModel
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
from torchrl_modules_ref.modules.networks.presets import (
    DdpgCnnActor,
    DdpgCnnQNet,
    DdpgMlpActor,
    DdpgMlpQNet,
    DuelingCnnDQNet,
    DuelingMlpDQNet,
)
from torchrl_modules_ref.modules.networks.squeeze import Squeeze2dLayer, SqueezeLayer
from torchrl_modules_ref.modules.pilco.controller import RBFController
from torchrl_modules_ref.modules.pilco.dynamics import GPWorldModel
from torchrl_modules_ref.modules.policies.distributional import DistributionalDQNnet
from torchrl_modules_ref.modules.td_mpc.networks import SimplicialNormalization, TdMpc2QEnsemble
from torchrl_modules_ref.modules.transformers.actors import DTActor, OnlineDTActor
from torchrl_modules_ref.modules.transformers.decision_transformer import DecisionTransformer
from torchrl_modules_ref.modules.world_models.actor import DreamerActor
from torchrl_modules_ref.modules.world_models.images import ObsDecoder, ObsEncoder
from torchrl_modules_ref.modules.world_models.rollout import RSSMRollout
from torchrl_modules_ref.modules.world_models.rssm import RSSMPosterior, RSSMPrior

__all__ = [
    "MLP",
    "ACTModel",
    "BatchRenorm1d",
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
    "DistributionalDQNnet",
    "DreamerActor",
    "DreamerV3BlockGRU",
    "DreamerV3BlockGRUCell",
    "DreamerV3ImageDecoder",
    "DreamerV3ImageEncoder",
    "DreamerV3MLP",
    "DuelingCnnDQNet",
    "DuelingMlpDQNet",
    "FlowMatchingModel",
    "GPWorldModel",
    "MultiAgentConvNet",
    "MultiAgentMLP",
    "MultiAgentNetBase",
    "NoisyLazyLinear",
    "NoisyLinear",
    "ObsDecoder",
    "ObsEncoder",
    "OneStepModel",
    "OnlineDTActor",
    "QMixer",
    "RBFController",
    "RSSMPosterior",
    "RSSMPosteriorV3",
    "RSSMPrior",
    "RSSMPriorV3",
    "RSSMRollout",
    "RSSMRolloutV3",
    "RSSMStateEstimatorV3",
    "SimplicialNormalization",
    "Squeeze2dLayer",
    "SqueezeLayer",
    "SymExpTwoHot",
    "TdMpc2QEnsemble",
    "VDNMixer",
    "reset_noise",
]

explain_absent(__name__)
