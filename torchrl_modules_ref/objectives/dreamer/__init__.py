"""Dreamer's world model, actor and critic."""

from torchrl_modules_ref.objectives.dreamer.actor import DreamerActorLoss
from torchrl_modules_ref.objectives.dreamer.model import DreamerModelLoss
from torchrl_modules_ref.objectives.dreamer.value import DreamerValueLoss

__all__ = ["DreamerActorLoss", "DreamerModelLoss", "DreamerValueLoss"]
