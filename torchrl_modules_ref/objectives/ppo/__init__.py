"""Proximal policy optimisation."""

from torchrl_modules_ref.objectives.ppo.clip import ClipPPOLoss
from torchrl_modules_ref.objectives.ppo.penalty import KLPENPPOLoss
from torchrl_modules_ref.objectives.ppo.surrogate import PPOLoss

__all__ = ["ClipPPOLoss", "KLPENPPOLoss", "PPOLoss"]
