"""CrossQ: soft actor-critic with batch normalisation in place of target networks."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import require
from torchrl_modules_ref.data import TensorSpec
from torchrl_modules_ref.objectives._actions import check_probabilistic, one_each
from torchrl_modules_ref.objectives._calls import takes_tensors
from torchrl_modules_ref.objectives._evaluation import _memories
from torchrl_modules_ref.objectives._soft import (
    SCALARS,
    SOFT_KEYS,
    TERMS,
    Part,
    acted,
    fit_critics,
    soft_value,
)
from torchrl_modules_ref.objectives._temperature import TemperedLoss
from torchrl_modules_ref.objectives.value.choice import TD_ESTIMATORS

# A module's mode is not confined to a thread. A lock cannot be pickled, so it is kept outside.
_LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


class CrossQLoss(TemperedLoss):
    r"""CrossQ (Bhatt et al., 2024): soft actor-critic without target networks.

    The critics see :math:`(s, a)` and :math:`(s', a')`, with :math:`a' \sim \pi(\cdot \mid s')`, in
    one batch, so that batch normalisation treats both alike. The target :math:`y` has no gradient.

    .. math::

        L_Q = \sum_i \ell\big(Q_i(s, a), y\big), \qquad
        y = r + \gamma \big(\min_i Q_i(s', a') - \alpha \log \pi(a' \mid s')\big)

    The other terms are those of :class:`SACLoss`. During the actor's, the critics are in evaluation
    mode. Threads that share a loss therefore take turns with the critics.

    Args:
        actor_network: A probabilistic actor whose samples are differentiable.
        qvalue_network: A critic of a state and an action, or a list of them. Give it
            :class:`~torchrl_modules_ref.modules.BatchRenorm1d` layers. It cannot be recurrent.
        num_qvalue_nets: The number of critics.
        loss_function: The distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        alpha_init: The first temperature.
        min_alpha: Its lower bound.
        max_alpha: Its upper bound.
        action_spec: Gives the automatic target entropy until the first call. Defaults to the actor's.
        fixed_alpha: Whether to keep the temperature as it is.
        target_entropy: :math:`\bar H`. ``"auto"`` is minus the size of one agent's action.
        separate_losses: Whether only the actor's loss trains a trunk that the networks share.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        deactivate_vmap: A speed hint without effect: the critics are called directly.
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps the figures that are
            single numbers, as non-tensor entries. Otherwise they are left out.
        use_prioritized_weights: Whether to weigh by ``"priority_weight"``. ``"auto"``: if present.

    Keys:
        Reads the networks' inputs and ``"action"``, and under ``"next"`` the inputs, ``"reward"``,
        ``"done"`` and ``"terminated"`` (``[*batch, 1]``).
        Writes the critics' largest absolute error into its input as ``"td_error"`` (``[*batch]``).
        Returns ``"loss_actor"``, ``"loss_qvalue"``, ``"loss_alpha"``, ``"alpha"`` and ``"entropy"``,
        and for the logs ``"log_prob"`` and ``"td_error"`` (``[*batch]``).

    Examples:
        The policy always draws :math:`a = s`, with :math:`\log \pi = -3`. The critic normalises the
        action. The joint batch has :math:`a = 2` and :math:`a' = 4`, which become −1 and 1.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import Delta, ProbabilisticActor, SafeModule, ValueOperator
        >>> from torchrl_modules_ref.objectives import CrossQLoss
        >>> class Sure(Delta):
        ...     def log_prob(self, action):
        ...         return 0 * action.sum(-1) - 3
        >>> network = SafeModule(torch.clone, ["observation"], ["param"])
        >>> actor = ProbabilisticActor(network, ["param"], distribution_class=Sure)
        >>> norm = torch.nn.BatchNorm1d(1, eps=1e-12, momentum=1.0)
        >>> critic = ValueOperator(norm, ["action"])
        >>> loss = CrossQLoss(actor, critic, num_qvalue_nets=1, alpha_init=0.5, loss_function="l2")
        >>> data = TensorDict(observation=[[5.0]], action=[[2.0]], batch_size=[1]).requires_grad_()
        >>> data["next"] = {"observation": [[4.0]], "reward": [[1.0]], "done": [[False]]}
        >>> out = loss.make_value_estimator(gamma=0.25)(data)
        >>> out["loss_qvalue"].item(), (-1 - (1 + 0.25 * (1 + 0.5 * 3))) ** 2
        (6.890625, 6.890625)

        The actor's action, 5, meets the running statistics: mean 3 and sample variance 2.

        >>> round(out["loss_actor"].item(), 3), round(0.5 * -3 - (5 - 3) / 2**0.5, 3)
        (-2.914, -2.914)

        The target has no gradient, so the critic's bias gets :math:`2 (Q - y)` and no more.

        >>> torch.autograd.grad(out["loss_qvalue"], norm.bias), out["entropy"], out["log_prob"]
        ((tensor([-5.2500]),), tensor(3.), tensor([-3.]))

        Of two critics, :math:`Q = a` and :math:`Q = 3a`, the lower one gives the target.

        >>> both = [ValueOperator(lambda a, k=k: k * a, ["action"]) for k in (1, 3)]
        >>> loss = CrossQLoss(actor, both, alpha_init=0.5, loss_function="l2")
        >>> y = 1 + 0.25 * (4 + 0.5 * 3)
        >>> out = loss.make_value_estimator(gamma=0.25)(data)
        >>> out["loss_qvalue"].item(), (2 - y) ** 2 + (6 - y) ** 2
        (13.28125, 13.28125)

        The automatic target entropy is minus the size of an action.

        >>> from torchrl_modules_ref.data import Unbounded
        >>> CrossQLoss(actor, critic, action_spec=Unbounded(3)).target_entropy
        tensor(-3.)
    """

    default_keys = SOFT_KEYS(state_action_value="state_action_value", log_prob="_log_prob")
    SUPPORTED_VALUE_ESTIMATORS = TD_ESTIMATORS

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        separate_losses: bool = False,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__()
        check_probabilistic(actor_network, self)
        self._configure(reduction, use_prioritized_weights, loss_function, scalar_output_mode)
        self.num_qvalue_nets = num_qvalue_nets
        self._add_network("actor_network", actor_network)
        self._add_network("qvalue_network", qvalue_network, False, separate_losses, num_qvalue_nets)
        critics: Any = nn.ModuleList(
            getattr(self, name) for name in self._members["qvalue_network"]
        )
        if _memories(critics):
            raise TypeError(
                "qvalue_network is recurrent, but CrossQLoss runs it on both ends of a step at once, "
                "and the second needs the memory of the first. Use SACLoss."
            )
        self._critic_inputs = list(dict.fromkeys(key for q in critics for key in q.in_keys))
        shared = set(actor_network.modules())
        self._critic_layers = [x for q in critics for x in q.modules() if x not in shared]
        self._add_temperature(
            alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec
        )
        self._declare_outputs([*TERMS, "log_prob", "td_error"], SCALARS)
        self.make_value_estimator()

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        return self._step_keys()

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes every term, and writes the priorities into ``tensordict``."""
        loss_qvalue, errors = self.qvalue_loss(tensordict)
        loss_actor, drawn = self.actor_loss(tensordict)
        terms = {
            "loss_actor": loss_actor,
            "loss_qvalue": loss_qvalue,
            "loss_alpha": self.alpha_loss(drawn["log_prob"], tensordict),
            "alpha": self.alpha,
            "entropy": -self._average(drawn["log_prob"], tensordict),
        }
        tensordict.set(self.tensor_keys.priority, errors["td_error"])
        return self._outputs(terms | drawn | errors, tensordict)

    def actor_loss(self, tensordict: TensorDictBase) -> Part:
        """Returns the actor's loss, and ``"log_prob"`` for :meth:`alpha_loss`."""
        with self._turn():
            training = [layer for layer in self._critic_layers if layer.training]
            try:
                for layer in training:
                    layer.training = False
                value, log_prob = soft_value(self, tensordict, self.actor_network, held_out=True)
            finally:
                for layer in training:
                    layer.training = True
        return self._reduce(-value, tensordict), {"log_prob": log_prob.detach()}

    def qvalue_loss(self, tensordict: TensorDictBase) -> Part:
        """Returns the critics' loss, and ``"td_error"``."""
        with torch.no_grad():
            states, log_prob = acted(self, self._next_states(tensordict), self.actor_network, True)
        key = self.tensor_keys.state_action_value
        with self._turn():
            both = self._values("qvalue_network", self._joined(tensordict, states), key)
        q, next_q = both.chunk(2, 1) if tensordict.ndim else both.unbind(1)
        next_value = one_each(key, next_q.detach(), log_prob).amin(0) - self.alpha * log_prob
        return fit_critics(self, tensordict, q, next_value.unsqueeze(-1))

    def alpha_loss(self, log_prob: Tensor, tensordict: TensorDictBase | None = None) -> Tensor:
        """Returns the temperature's loss, reduced with the mask and weights of ``tensordict``."""
        losses = super().alpha_loss(log_prob)
        return self._reduce(losses, TensorDict() if tensordict is None else tensordict)

    def _turn(self) -> Any:
        if torch.compiler.is_compiling():
            return contextlib.nullcontext()
        return _LOCKS.setdefault(self, threading.RLock())

    def _joined(self, now: TensorDictBase, later: TensorDictBase) -> TensorDictBase:
        """Puts the critics' inputs for both ends of the steps in a batch twice as long."""
        join, entries = torch.cat if now.ndim else torch.stack, {}
        for key in self._critic_inputs:
            if now.get(key, None) is not None or later.get(key, None) is not None:
                entries[key] = join(
                    [
                        require(now, key, self),
                        require(later, key, self, "Store it under 'next' too."),
                    ]
                )
        return TensorDict(entries, [2 * now.shape[:1].numel(), *now.shape[1:]], now.device)
