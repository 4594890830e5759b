"""Implicit Q-learning."""

from torchrl_modules_ref.objectives.iql.continuous import IQLLoss
from torchrl_modules_ref.objectives.iql.discrete import DiscreteIQLLoss

__all__ = ["DiscreteIQLLoss", "IQLLoss"]
