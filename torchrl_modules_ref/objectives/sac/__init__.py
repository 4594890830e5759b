"""Soft actor-critic."""

from torchrl_modules_ref.objectives.sac.continuous import SACLoss
from torchrl_modules_ref.objectives.sac.discrete import DiscreteSACLoss

__all__ = ["DiscreteSACLoss", "SACLoss"]
