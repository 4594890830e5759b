"""Conservative Q-learning."""

from torchrl_modules_ref.objectives.cql.continuous import CQLLoss
from torchrl_modules_ref.objectives.cql.discrete import DiscreteCQLLoss

__all__ = ["CQLLoss", "DiscreteCQLLoss"]
