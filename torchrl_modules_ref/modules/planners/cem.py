"""Planning by the cross-entropy method."""

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_modules_ref._core.keys import next_key
from torchrl_modules_ref.modules.planners.sampling import SamplingPlanner, per_candidate


class CEMPlanner(SamplingPlanner):
    r"""Plans by the cross-entropy method, as PlaNet does (Hafner et al., 2019).

    It draws plans :math:`a^i_{1:H}` from a Gaussian, clips them to the bounds, and adds up the
    rewards of each until its episode ends. The Gaussian is refitted to the :math:`K` best:

    .. math:: \mu = \frac1K \sum_{i=1}^K a^i, \qquad \sigma^2 = \frac1K \sum_{i=1}^K (a^i - \mu)^2

    The action is the first of the last :math:`\mu`. Each search starts at the middle of the bounds,
    with σ half their width, or with σ = 1 near 0 if a bound is missing. Plans whose score is not
    finite rank last.

    Args:
        env: The model, as for :class:`MPCPlannerBase`. Its actions must be continuous.
        planning_horizon: The number of steps of a plan, :math:`H`.
        optim_steps: How often to draw and refit.
        num_candidates: The number of plans to draw each time.
        top_k: The number of plans to refit to, :math:`K`.
        reward_key: The key of the reward in a finished step.
        action_key: The key of the action.

    Keys:
        As for :class:`MPCPlannerBase`.

    Examples:
        An upright pendulum turns at 0.3. A torque :math:`u` takes that to :math:`v = 0.3 + 0.15 u`,
        and the angle to :math:`0.05 v`. So two steps cost :math:`0.001 u^2 + 0.1025 v^2` and a
        constant, which is least at :math:`u` = −1.395.

        >>> from torchrl_modules_ref.envs import PendulumEnv
        >>> from torchrl_modules_ref.modules import CEMPlanner
        >>> env = PendulumEnv()
        >>> planner = CEMPlanner(env, 2, optim_steps=10, num_candidates=500, top_k=50)
        >>> data = env.reset().update({"th": 0.0, "thdot": 0.3})
        >>> round(planner(data)["action"].item(), 1)
        -1.4
    """

    def _scores(self, steps: Iterator[TensorDictBase]) -> Tensor:
        flags = [next_key(key) for _, _, keys in self.env._layout().resets for key in keys]
        total: Any = 0
        ended = None
        for step in steps:
            reward = per_candidate(self._reward(step), step.shape)
            total = total + (reward if ended is None else reward.masked_fill(ended, 0))
            for key in flags:
                flag = step.get(key).reshape(*step.shape, -1).any(-1)
                ended = flag if ended is None else ended | flag
        return total

    def _weights(self, scores: Tensor) -> Tensor:
        valid = scores > -torch.inf
        return valid.to(scores.dtype) / valid.sum(0)
