"""Deep Q-learning."""

from torchrl_modules_ref.objectives.dqn.distributional import DistributionalDQNLoss
from torchrl_modules_ref.objectives.dqn.expected import DQNLoss

__all__ = ["DQNLoss", "DistributionalDQNLoss"]
