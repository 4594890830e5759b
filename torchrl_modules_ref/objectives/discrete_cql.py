"""Conservative Q-learning, for discrete actions."""

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import require
from torchrl_modules_ref._core.keys import STEP_KEYS
from torchrl_modules_ref.modules import QValueActor
from torchrl_modules_ref.objectives._actions import value_of
from torchrl_modules_ref.objectives._calls import takes_tensors
from torchrl_modules_ref.objectives._evaluation import evaluate
from torchrl_modules_ref.objectives._once import once
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.dqn import greedy_head
from torchrl_modules_ref.objectives.value.choice import TD_ESTIMATORS


class DiscreteCQLLoss(LossModule):
    r"""Conservative Q-learning (Kumar et al., 2020) for discrete actions: DQN with a penalty.

    .. math::

        L_Q = \tfrac12 \ell\big(Q(s, a),\; r + \gamma \max_{a'} Q'(s', a')\big), \qquad
        L_\text{CQL} = \log \sum_b \exp Q(s, b) - Q(s, a)

    Minimise :math:`L_Q + w L_\text{CQL}`, with a larger :math:`w` to stay nearer to the data.
    Actions that the actor masks do not count.

    Args:
        value_network: A :class:`~torchrl_modules_ref.modules.QValueActor`, or a plain network
            from ``"observation"`` to Q-values.
        loss_function: The distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        delay_value: Whether to keep a target network. If not, :math:`Q' = Q`.
        action_space: ``"categorical"``, ``"one_hot"`` or ``"mult_one_hot"``. Defaults to the
            actor's.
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

    default_keys = STEP_KEYS(
        action="action",
        action_value="action_value",
        value="chosen_action_value",
        value_target="value_target",
        pred_val="pred_val",
        priority="td_error",
        priority_weight="priority_weight",
    )
    SUPPORTED_VALUE_ESTIMATORS = TD_ESTIMATORS

    def __init__(
        self,
        value_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        action_space: str | None = None,
        reduction: str | None = None,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__()
        self._configure(reduction, use_prioritized_weights, loss_function)
        if not isinstance(value_network, TensorDictModuleBase):
            value_network = QValueActor(value_network, action_space=action_space)
        head, self.action_space = greedy_head(value_network, action_space)
        self._sizes = [int(n) for n in getattr(head or value_network, "var_nums", None) or ()]
        if self.action_space == "mult_one_hot" and not self._sizes:
            raise ValueError("action_space='mult_one_hot' needs an actor with var_nums.")
        self.delay_value = delay_value
        self.out_keys = ["loss_qvalue", "loss_cql", "td_error", "pred_value", "target_value"]
        self._add_network("value_network", value_network, delay_value)
        self.make_value_estimator()

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        return self._step_keys()

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes both terms, and writes the priorities into ``tensordict``."""
        loss_qvalue, figures = self.value_loss(tensordict)
        loss_cql, _ = self.cql_loss(tensordict)
        return TensorDict({"loss_qvalue": loss_qvalue, "loss_cql": loss_cql, **figures})

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the Bellman loss and the figures for the logs, and writes the priorities."""
        keys, (values, chosen) = self.tensor_keys, self._predictions(tensordict)
        with torch.no_grad():
            states = self._next_states(tensordict)
            later = evaluate(self._target("value_network"), states, self, at_next=True)
            target = self._td_target(tensordict, require(later, keys.value, self))
            error, legal = (chosen - target).square(), values > torch.finfo(values.dtype).min
            mean = torch.where(legal, values, 0).sum(-1) / legal.sum(-1)
        loss = self._reduce(self._distance(chosen, target).squeeze(-1) / 2, tensordict)
        tensordict.set(keys.priority, error).set(keys.pred_val, values.detach())
        return loss, {
            "td_error": self._average(error, tensordict).view(1),
            "pred_value": self._average(mean, tensordict),
            "target_value": self._average(target, tensordict),
        }

    def cql_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the conservative penalty, and an empty dictionary."""
        values, chosen = self._predictions(tensordict)
        gap = -chosen.squeeze(-1)
        # The value of several choices is a sum, so its soft maximum is a sum of soft maxima.
        for part in values.split(self._sizes, -1) if self._sizes else [values]:
            gap = gap + part.logsumexp(-1)
        return self._reduce(gap, tensordict), {}

    def _predictions(self, tensordict: TensorDictBase) -> tuple[Tensor, Tensor]:
        """Returns the value of every action, and that of the stored one."""

        def compute() -> tuple[Tensor, Tensor]:
            keys, outputs = self.tensor_keys, evaluate(self.value_network, tensordict, self)
            action = require(tensordict, keys.action, self)
            values = require(outputs, keys.action_value, self)
            return values, value_of(action, values, self.action_space, keys.action)

        return once(self, "predictions", tensordict, compute)
