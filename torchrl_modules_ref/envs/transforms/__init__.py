"""Transforms: modules that rewrite entries of a tensordict."""

from torchrl_modules_ref.envs.transforms.base import Transform
from torchrl_modules_ref.envs.transforms.hash import Hash
from torchrl_modules_ref.envs.transforms.unary import UnaryTransform

__all__ = ["Hash", "Transform", "UnaryTransform"]
