"""Model-predictive path integral control."""

import math
from collections.abc import Callable, Iterator

from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_modules_ref._core.checks import leaf_keys, require
from torchrl_modules_ref._core.compat.entries import stack
from torchrl_modules_ref._core.keys import next_key
from torchrl_modules_ref.envs import EnvBase
from torchrl_modules_ref.modules.planners.sampling import SamplingPlanner, per_candidate


class MPPIPlanner(SamplingPlanner):
    r"""Plans by model-predictive path integral control, as TD-MPC does (Hansen et al., 2022).

    It searches like :class:`CEMPlanner`, but scores a plan :math:`a^i` by the advantage
    :math:`A^i` of its first step, so that a critic can see past the horizon. The :math:`K` best
    plans count according to their scores:

    .. math::

        w^i = \frac{e^{\tau A^i}}{\sum_{j=1}^K e^{\tau A^j}}, \qquad
        \mu = \sum_{i=1}^K w^i a^i, \qquad \sigma^2 = \sum_{i=1}^K w^i (a^i - \mu)^2

    σ stays above a twentieth of its first value, so that one dominant plan does not end the search.

    Args:
        env: The model, as for :class:`MPCPlannerBase`. Its actions must be continuous.
        advantage_module: Writes the advantages of trajectories, whose last batch dimension is
            time. It must stop at an episode's end, as the value estimators do.
            :class:`~torchrl_modules_ref.objectives.value.TD1Estimator` scores a plan by its
            discounted rewards and the value of its last state.
        temperature: :math:`\tau`. The *higher* it is, the more the best plan counts.
        planning_horizon: The number of steps of a plan.
        optim_steps: How often to draw and refit.
        num_candidates: The number of plans to draw each time.
        top_k: The number of plans to refit to, :math:`K`.
        reward_key: The key, in a finished step, of the reward to give to ``advantage_module``.
        action_key: The key of the action.

    Keys:
        As for :class:`MPCPlannerBase`.

    Examples:
        A torque :math:`u` takes an upright pendulum's speed from 0.047 to :math:`v = 0.047 + 0.15 u`.
        The critic charges :math:`v^2` for that, beside a cost of :math:`0.001 u^2`. The sum is
        least at :math:`u` = −0.3.

        >>> from torchrl_modules_ref.envs import PendulumEnv
        >>> from torchrl_modules_ref.modules import MPPIPlanner, ValueOperator
        >>> from torchrl_modules_ref.objectives.value import TD1Estimator
        >>> critic = ValueOperator(lambda speed: -speed[..., None] ** 2, in_keys=["thdot"])
        >>> env, advantage = PendulumEnv(), TD1Estimator(gamma=1.0, value_network=critic)
        >>> planner = MPPIPlanner(env, advantage, 1.0, 1, 5, num_candidates=500, top_k=50)
        >>> data = env.reset().update({"th": 0.0, "thdot": 0.047})
        >>> round(planner(data)["action"].item(), 1)
        -0.3
    """

    temperature: Tensor
    _least_spread = 0.05

    def __init__(
        self,
        env: EnvBase,
        advantage_module: Callable[[TensorDictBase], TensorDictBase],
        temperature: float,
        planning_horizon: int,
        optim_steps: int,
        num_candidates: int,
        top_k: int,
        reward_key: NestedKey = ("next", "reward"),
        action_key: NestedKey = "action",
    ) -> None:
        super().__init__(
            env, planning_horizon, optim_steps, num_candidates, top_k, reward_key, action_key
        )
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite, got {temperature}.")
        self.advantage_module = advantage_module
        self._register_coefficient("temperature", temperature)

    def _scores(self, steps: Iterator[TensorDictBase]) -> Tensor:
        played = list(steps)
        # The first step is the user's. It may lack the done flags, or have a stale reward.
        if odd := set(leaf_keys(played[0])) ^ set(leaf_keys(played[-1])):
            played = [step.exclude(*odd) for step in played]
        batch, keys = played[0].shape, getattr(self.advantage_module, "tensor_keys", None)
        paths = stack(played, len(batch))
        paths.set(next_key(getattr(keys, "reward", "reward")), self._reward(paths))
        key, fix = getattr(keys, "advantage", "advantage"), "Have advantage_module write it."
        advantage = require(self.advantage_module(paths), key, self, fix)
        return per_candidate(advantage.select(len(batch), 0), batch)

    def _weights(self, scores: Tensor) -> Tensor:
        return (self.temperature * (scores - scores[0])).softmax(0)
