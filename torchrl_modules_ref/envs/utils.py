"""TorchRL's second import path for some names of :mod:`torchrl_modules_ref.envs`."""

from torchrl_modules_ref._core.modes import ExplorationType, exploration_type, set_exploration_type

__all__ = ["ExplorationType", "exploration_type", "set_exploration_type"]
