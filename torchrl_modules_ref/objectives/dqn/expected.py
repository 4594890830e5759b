"""Deep Q-learning."""

from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref.data import TensorSpec
from torchrl_modules_ref.functional import distance_loss
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.toolkit import Greedy, Key, ReplayKeys, Step, takes_tensors


class DQNLoss(LossModule):
    r"""The loss of DQN (Mnih et al., 2015) and of double DQN (van Hasselt et al., 2016).

    .. math::

        L = d\big(Q(s, a),\; r + \gamma \, Q'(s', a^*)\big), \qquad
        a^* = \operatorname*{arg\,max}_{a'} Q'(s', a')

    :math:`Q'` is the target network, and counts as 0 after a terminated step or with no legal
    action. A step whose own action is masked does not count. Double DQN picks :math:`a^*` with
    :math:`Q`. γ is 0.99 until :meth:`~LossModule.make_value_estimator` sets it.

    Args:
        value_network: A :class:`~torchrl_modules_ref.modules.QValueActor`, or a plain network
            from ``"observation"`` to Q-values.
        loss_function: The distance :math:`d`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        delay_value: Whether to keep a target network. If not, :math:`Q' = Q`.
        double_dqn: Whether to pick the next action with the network being trained.
        action_space: ``"categorical"``, ``"one_hot"``, ``"mult_one_hot"`` or a spec. Defaults to
            the actor's.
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

    @dataclass
    class default_keys(ReplayKeys):
        action_value: Key = "action_value"
        value: Key = "chosen_action_value"
        advantage: Key = "advantage"
        value_target: Key = "value_target"

    tensor_keys: default_keys
    SUPPORTED_VALUE_ESTIMATORS = LossModule.TD_ESTIMATORS

    def __init__(
        self,
        value_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        double_dqn: bool = False,
        action_space: str | TensorSpec | None = None,
        reduction: str | None = None,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__()
        self.configure(reduction, use_prioritized_weights, loss_function)
        if double_dqn and not delay_value:
            raise ValueError("double_dqn=True needs a target network: pass delay_value=True.")
        self.delay_value, self.double_dqn = delay_value, double_dqn
        self.greedy = Greedy(value_network, action_space)
        self.action_space = self.greedy.action_space
        self.critic = self.add_network(
            "value_network", self.greedy.actor, "action_value", target=delay_value
        )
        self.declare_outputs(["loss"])
        self.make_value_estimator()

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
        step = Step(self, tensordict)
        values, y = self.critic.read(step), self.compute_target(tensordict).detach()
        q, legal = self.greedy.value(values, step.action), self.greedy.allows(values, step.action)
        q = q if legal is None else q.where(legal, y)
        loss = step.reduce(distance_loss(q, y, self.loss_function), legal)
        step.write(self.tensor_keys.priority, (q.detach() - y).square().unsqueeze(-1))
        return self.pack({"loss": loss})

    def compute_target(self, tensordict: TensorDictBase) -> Tensor:
        """Returns the target of :math:`Q(s, a)`, of shape ``[*batch]``."""
        step, keys = Step(self, tensordict), self.tensor_keys
        later = self.critic.target.outputs(step.next)
        if not self.double_dqn:
            return step.td_target(later.read(keys.value).squeeze(-1))
        with torch.no_grad():
            best = self.critic.outputs(step.next).read(self.greedy.action_key or keys.action)
        return step.td_target(self.greedy.value(later.read(keys.action_value), best))
