"""TorchRL's second import path for some names of :mod:`torchrl_modules_ref.envs`."""

from torchrl_modules_ref._core.modes import ExplorationType, exploration_type, set_exploration_type
from torchrl_modules_ref.envs.checking import check_env_specs, make_composite_from_td
from torchrl_modules_ref.envs.mdp import step_mdp

__all__ = [
    "ExplorationType",
    "check_env_specs",
    "exploration_type",
    "make_composite_from_td",
    "set_exploration_type",
    "step_mdp",
]
