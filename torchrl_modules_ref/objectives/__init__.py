"""Losses, and the updaters of their target networks."""

from torchrl_modules_ref.objectives._reduction import distance_loss
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.crossq import CrossQLoss
from torchrl_modules_ref.objectives.discrete_sac import DiscreteSACLoss
from torchrl_modules_ref.objectives.dqn import DQNLoss
from torchrl_modules_ref.objectives.redq import REDQLoss
from torchrl_modules_ref.objectives.sac import SACLoss
from torchrl_modules_ref.objectives.targets import HardUpdate, SoftUpdate, TargetNetUpdater
from torchrl_modules_ref.objectives.tqc import TQCLoss
from torchrl_modules_ref.objectives.value.choice import ValueEstimators, default_value_kwargs

__all__ = [
    "CrossQLoss",
    "DQNLoss",
    "DiscreteSACLoss",
    "HardUpdate",
    "LossModule",
    "REDQLoss",
    "SACLoss",
    "SoftUpdate",
    "TQCLoss",
    "TargetNetUpdater",
    "ValueEstimators",
    "default_value_kwargs",
    "distance_loss",
]
