"""Transforms, and the exploration type."""

from torchrl_modules_ref._core.modes import ExplorationType, exploration_type, set_exploration_type
from torchrl_modules_ref.envs.transforms import Hash, Transform, UnaryTransform

__all__ = [
    "ExplorationType",
    "Hash",
    "Transform",
    "UnaryTransform",
    "exploration_type",
    "set_exploration_type",
]
