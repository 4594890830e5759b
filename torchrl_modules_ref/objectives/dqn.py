"""Deep Q-learning."""

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import require
from torchrl_modules_ref._core.compat.entries import store, unbatched
from torchrl_modules_ref._core.keys import STEP_KEYS
from torchrl_modules_ref.modules import QValueActor, QValueModule
from torchrl_modules_ref.modules.policies.action_spaces import action_space_of
from torchrl_modules_ref.objectives._actions import value_of
from torchrl_modules_ref.objectives._calls import takes_tensors
from torchrl_modules_ref.objectives._evaluation import evaluate
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.value.choice import TD_ESTIMATORS


class DQNLoss(LossModule):
    r"""The loss of DQN (Mnih et al., 2015) and of double DQN (van Hasselt et al., 2016).

    .. math::

        L = d\big(Q(s, a),\; r + \gamma \, Q'(s', a^*)\big), \qquad
        a^* = \operatorname*{arg\,max}_{a'} Q'(s', a')

    :math:`Q'` is the target network, and counts as 0 after a terminated step. Double DQN picks
    :math:`a^*` with :math:`Q`. γ is 0.99 until :meth:`~LossModule.make_value_estimator` sets it.

    Args:
        value_network: A :class:`~torchrl_modules_ref.modules.QValueActor`, or a plain network
            from ``"observation"`` to Q-values.
        loss_function: The distance :math:`d`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        delay_value: Whether to keep a target network. If not, :math:`Q' = Q`.
        double_dqn: Whether to pick the next action with the network being trained.
        action_space: ``"categorical"``, ``"one_hot"`` or ``"mult_one_hot"``. Defaults to the
            actor's.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        use_prioritized_weights: Whether to weigh samples by ``"priority_weight"``. ``"auto"``
            does where the batch has it.

    Keys:
        Reads the network's inputs, at the root and under ``"next"``; ``"action"`` (``[*batch]``, or
        ``[*batch, n]`` if one-hot); and ``"reward"``, ``"done"`` and ``"terminated"`` under
        ``"next"`` (``[*batch, 1]``). Writes the squared error, ``"td_error"`` (``[*batch, 1]``),
        into its input as a priority. Returns ``"loss"``.

    Examples:
        Here :math:`Q(s) = (s, 3s)`.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.objectives import DQNLoss
        >>> network = torch.nn.Linear(1, 2, bias=False)
        >>> network.weight.data = torch.tensor([[1.0], [3.0]])
        >>> loss = DQNLoss(network, action_space="categorical").make_value_estimator(gamma=0.5)
        >>> data = TensorDict(
        ...     observation=[[2.0]],
        ...     action=[0],
        ...     next={"observation": [[4.0]], "reward": [[1.0]], "done": [[False]]},
        ...     batch_size=[1],
        ... )
        >>> loss(data)["loss"].item(), (2 - (1 + 0.5 * max(4, 12))) ** 2
        (25.0, 25.0)

        The gradient, 2 × (2 − 7) × 2, reaches the action taken and not the target.

        >>> loss(data)["loss"].backward()
        >>> network.weight.grad.tolist(), data["td_error"].tolist()
        ([[-20.0], [0.0]], [[25.0]])
    """

    default_keys = STEP_KEYS(
        action="action",
        action_value="action_value",
        value="chosen_action_value",
        priority="td_error",
        priority_weight="priority_weight",
        advantage="advantage",
        value_target="value_target",
    )
    SUPPORTED_VALUE_ESTIMATORS = TD_ESTIMATORS

    def __init__(
        self,
        value_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        double_dqn: bool = False,
        action_space: str | None = None,
        reduction: str | None = None,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__()
        self._configure(reduction, use_prioritized_weights, loss_function)
        if double_dqn and not delay_value:
            raise ValueError("double_dqn=True needs a target network: pass delay_value=True.")
        if not isinstance(value_network, TensorDictModuleBase):
            value_network = QValueActor(value_network, action_space=action_space)
        head, self.action_space = greedy_head(value_network, action_space)
        self._greedy_key = None if head is None else head.out_keys_source[0]
        self.delay_value, self.double_dqn = delay_value, double_dqn
        self.out_keys = ["loss"]
        self.convert_to_functional(value_network, "value_network", create_target_params=delay_value)
        self.make_value_estimator()

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        return self._step_keys()

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes the loss, and writes the priorities into ``tensordict``.

        Examples:
            The observations serve as Q-values, and every episode ends with no reward. So the errors
            are 2², 3² and 7². The second step weighs three times as much, and the third is padding.

            >>> import torch
            >>> from tensordict import TensorDict
            >>> from torchrl_modules_ref.objectives import DQNLoss
            >>> q = torch.tensor([[1.0, 2.0], [3.0, 5.0], [7.0, 7.0]])
            >>> data = TensorDict(observation=q, action=[[0, 1], [1, 0], [1, 0]], batch_size=[3])
            >>> data["next"] = {"observation": q, "reward": [[0.0]] * 3, "done": [[True]] * 3}
            >>> data["priority_weight"], data["collector", "mask"] = [1.0, 3.0, 1.0], [True, True, False]
            >>> for reduction in ("none", "sum", "mean"):
            ...     loss = DQNLoss(torch.nn.Identity(), action_space="one_hot", reduction=reduction)
            ...     print(loss(data)["loss"].tolist())
            [4.0, 27.0, 0.0]
            31.0
            7.75
        """
        keys = self.tensor_keys
        action = require(tensordict, keys.action, self)
        prediction = self._value_of(action, evaluate(self.value_network, tensordict, self))
        with torch.no_grad():
            states = self._next_states(tensordict)
            later = evaluate(self._target("value_network"), states, self, at_next=True)
            if self.double_dqn:
                online = evaluate(self.value_network, states, self, at_next=True)
                greedy = require(online, self._greedy_key or keys.action, self)
                next_value = self._value_of(greedy, later)
            else:
                next_value = require(later, keys.value, self)
            target = self._td_target(tensordict, next_value)
            priority = (prediction - target).square()
        losses = self._distance(prediction, target).squeeze(-1)
        loss = self._reduce(losses, tensordict)
        store(tensordict, keys.priority, priority)
        return unbatched({"loss": loss})

    def _value_of(self, action: Tensor, outputs: TensorDictBase) -> Tensor:
        values = require(outputs, self.tensor_keys.action_value, self)
        return value_of(action, values, self.action_space, self.tensor_keys.action)


def greedy_head(network: nn.Module, action_space: str | None) -> tuple[QValueModule | None, str]:
    """Returns the module that picks a network's action, if it has one, and the action's encoding."""
    heads = [m for m in network.modules() if isinstance(m, QValueModule)]
    own = heads[-1].action_space if heads else getattr(network, "action_space", None)
    space = action_space_of(action_space or own)
    if own not in (None, space):
        raise ValueError(f"action_space={action_space!r}, but the actor's is {own!r}.")
    return heads[-1] if heads else None, space
