"""The Decision Transformer, and its online version."""

from torchrl_modules_ref.objectives.decision_transformer.offline import DTLoss
from torchrl_modules_ref.objectives.decision_transformer.online import OnlineDTLoss

__all__ = ["DTLoss", "OnlineDTLoss"]
