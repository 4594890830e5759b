"""Conservative Q-learning, for discrete actions."""

from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref.data import TensorSpec
from torchrl_modules_ref.functional import discrete_conservative_gap, distance_loss, weighted_mean
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.toolkit import (
    Greedy,
    Key,
    Part,
    ReplayKeys,
    Step,
    offer,
    takes_tensors,
)


class DiscreteCQLLoss(LossModule):
    r"""Conservative Q-learning (Kumar et al., 2020) for discrete actions: DQN with a penalty.

    .. math::

        L_Q = \tfrac12 \ell\big(Q(s, a),\; r + \gamma \max_{a'} Q'(s', a')\big), \qquad
        L_\text{CQL} = \log \sum_b \exp Q(s, b) - Q(s, a)

    Minimise :math:`L_Q + w L_\text{CQL}`, with a larger :math:`w` to stay nearer to the data.
    Actions that the actor masks do not count, and nor does a step that took one.

    Args:
        value_network: A :class:`~torchrl_modules_ref.modules.QValueActor`, or a plain network
            from ``"observation"`` to Q-values.
        loss_function: The distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        delay_value: Whether to keep a target network. If not, :math:`Q' = Q`.
        action_space: ``"categorical"``, ``"one_hot"``, ``"mult_one_hot"`` or a spec. Defaults to
            the actor's.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        use_prioritized_weights: Whether to weigh by ``"priority_weight"``. ``"auto"``: if present.

    Keys:
        Reads the network's inputs, at the root and under ``"next"``; ``"action"`` (``[*batch]``, or
        ``[*batch, n]`` if one-hot); and ``"reward"``, ``"done"`` and ``"terminated"`` under
        ``"next"`` (``[*batch, 1]``). Writes into its input, without gradients, the squared error as
        ``"td_error"`` (``[*batch, 1]``) and the Q-values as ``"pred_val"`` (``[*batch, n]``).
        Returns ``"loss_qvalue"``, ``"loss_cql"`` and three means for the logs: ``"td_error"``
        (``[1]``), ``"pred_value"`` over all legal actions, and ``"target_value"``.

    Examples:
        Here :math:`Q(s) = (s, 1.5 s)`.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.objectives import DiscreteCQLLoss
        >>> network = torch.nn.Linear(1, 2, bias=False)
        >>> network.weight.data = torch.tensor([[1.0], [1.5]])
        >>> loss = DiscreteCQLLoss(network, action_space="categorical")
        >>> data = TensorDict(observation=[[2.0]], action=[0], batch_size=[1])
        >>> data["next"] = {"observation": [[4.0]], "reward": [[2.0]], "done": [[False]]}
        >>> out = loss.make_value_estimator(gamma=0.5)(data)
        >>> out["loss_qvalue"].item(), (2 - (2 + 0.5 * max(4, 6))) ** 2 / 2
        (4.5, 4.5)
        >>> out["loss_cql"].detach(), torch.tensor([2.0, 3.0]).exp().sum().log() - 2
        (tensor(1.3133), tensor(1.3133))

        The penalty raises the stored action's value, and lowers the other's.

        >>> torch.autograd.grad(out["loss_cql"], network.weight)[0].flatten()
        tensor([-1.4621,  1.4621])
        >>> data["td_error"], data["pred_val"], out["pred_value"]  # without gradients
        (tensor([[9.]]), tensor([[2., 3.]]), tensor(2.5000))
    """

    @dataclass
    class default_keys(ReplayKeys):
        action_value: Key = "action_value"
        value: Key = "chosen_action_value"
        value_target: Key = "value_target"
        pred_val: Key = "pred_val"

    tensor_keys: default_keys
    SUPPORTED_VALUE_ESTIMATORS = LossModule.TD_ESTIMATORS

    def __init__(
        self,
        value_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        action_space: str | TensorSpec | None = None,
        reduction: str | None = None,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__()
        self.configure(reduction, use_prioritized_weights, loss_function)
        self.greedy = Greedy(value_network, action_space)
        self.action_space, self.delay_value = self.greedy.action_space, delay_value
        if self.action_space == "mult_one_hot" and not self.greedy.sizes:
            raise ValueError("action_space='mult_one_hot' needs an actor with var_nums.")
        self.critic = self.add_network(
            "value_network", self.greedy.actor, "action_value", target=delay_value
        )
        self.declare_outputs(["loss_qvalue", "loss_cql", "td_error", "pred_value", "target_value"])
        self.make_value_estimator()

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes both terms, and writes the priorities into ``tensordict``."""
        q = self.critic.read(Step(self, tensordict))
        loss_qvalue, metrics = offer(self.value_loss, tensordict, q=q)
        loss_cql, _ = offer(self.cql_loss, tensordict, q=q)
        return self.pack({"loss_qvalue": loss_qvalue, "loss_cql": loss_cql, **metrics})

    def compute_target(self, tensordict: TensorDictBase) -> Tensor:
        """Returns the target of :math:`Q(s, a)`, of shape ``[*batch]``."""
        step = Step(self, tensordict)
        best = self.critic.target.outputs(step.next).read(self.tensor_keys.value)
        return step.td_target(best.squeeze(-1))

    def value_loss(self, tensordict: TensorDictBase, *, q: Tensor | None = None) -> Part:
        """Returns the Bellman loss and the metrics, and writes the priorities."""
        step = Step(self, tensordict)
        q = self.critic.read(step) if q is None else q
        taken, y = self.greedy.value(q, step.action), self.compute_target(tensordict).detach()
        allowed = self.greedy.allows(q, step.action)
        taken = taken if allowed is None else taken.where(allowed, y)
        loss = step.reduce(distance_loss(taken, y, self.loss_function) / 2, allowed)
        error, legal = (taken.detach() - y).square(), q > torch.finfo(q.dtype).min
        step.write(self.tensor_keys.priority, error.unsqueeze(-1))
        step.write(self.tensor_keys.pred_val, q)
        real = step.mask(y)
        if allowed is not None:
            real = allowed if real is None else real & allowed
        return loss, {
            "td_error": weighted_mean(error, real).view(1),
            "pred_value": weighted_mean(q.detach().where(legal, 0).sum(-1) / legal.sum(-1), real),
            "target_value": weighted_mean(y, real),
        }

    def cql_loss(self, tensordict: TensorDictBase, *, q: Tensor | None = None) -> Part:
        """Returns the conservative penalty, and an empty dictionary."""
        step = Step(self, tensordict)
        q = self.critic.read(step) if q is None else q
        gap = discrete_conservative_gap(q, self.greedy.value(q, step.action), self.greedy.sizes)
        return step.reduce(gap, self.greedy.allows(q, step.action)), {}
