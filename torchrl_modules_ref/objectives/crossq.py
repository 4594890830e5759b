"""CrossQ: soft actor-critic with batch normalisation in place of target networks."""

from dataclasses import dataclass

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref.data import TensorSpec
from torchrl_modules_ref.functional import bellman_loss, soft_value
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.tempered import TemperedLoss
from torchrl_modules_ref.objectives.toolkit import (
    Key,
    Networks,
    Part,
    ReplayKeys,
    States,
    Step,
    offer,
    takes_tensors,
)


class CrossQLoss(TemperedLoss):
    r"""CrossQ (Bhatt et al., 2024): soft actor-critic without target networks.

    The critics see :math:`(s, a)` and :math:`(s', a')`, with :math:`a' \sim \pi(\cdot \mid s')`, in
    one batch, so that batch normalisation treats both alike. The target :math:`y` has no gradient.

    .. math::

        L_Q = \sum_i \ell\big(Q_i(s, a), y\big), \qquad
        y = r + \gamma \big(\min_i Q_i(s', a') - \alpha \log \pi(a' \mid s')\big)

    The other terms are those of :class:`SACLoss`. In the actor's, the critics run in evaluation
    mode.

    Args:
        actor_network: A probabilistic actor whose samples are differentiable.
        qvalue_network: A critic of a state and an action, a list of them, or a function that
            builds one. Give it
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
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps the metrics that are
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

    @dataclass
    class default_keys(ReplayKeys):
        state_action_value: Key = "state_action_value"
        log_prob: Key = "_log_prob"

    tensor_keys: default_keys
    SUPPORTED_VALUE_ESTIMATORS = LossModule.TD_ESTIMATORS

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Networks,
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
        self.configure(reduction, use_prioritized_weights, loss_function, scalar_output_mode)
        self.num_qvalue_nets = num_qvalue_nets
        self.actor = self.add_network("actor_network", actor_network, stochastic=True)
        self.critics = self.add_network(
            "qvalue_network",
            qvalue_network,
            "state_action_value",
            count=num_qvalue_nets,
            actor=self.actor,
            separate=separate_losses,
            frozen_eval=True,
        )
        if self.critics.memory_keys:
            raise TypeError(
                "qvalue_network is recurrent, but CrossQLoss runs it on both ends of a step at once, "
                "and the second needs the memory of the first. Use SACLoss."
            )
        self.add_temperature(
            alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec
        )
        keys = ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]
        self.declare_outputs([*keys, "log_prob", "td_error"])
        self.make_value_estimator()

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes every term, and writes the priorities into ``tensordict``."""
        step = Step(self, tensordict)
        loss_qvalue, errors = self.qvalue_loss(tensordict)
        loss_actor, drawn = self.actor_loss(tensordict)
        terms = {
            "loss_actor": loss_actor,
            "loss_qvalue": loss_qvalue,
            "loss_alpha": self.alpha_loss(drawn["log_prob"], tensordict),
            "alpha": self.alpha,
            "entropy": -step.average(drawn["log_prob"]),
        }
        step.write(self.tensor_keys.priority, errors["td_error"])
        return self.pack(terms | drawn | errors, step)

    def compute_target(
        self, tensordict: TensorDictBase, *, next_value: Tensor | None = None
    ) -> Tensor:
        """Returns :math:`y`, of shape ``[*batch]``, from any known soft values of s′."""
        step = Step(self, tensordict)
        return step.td_target(self._both_ends(step)[1] if next_value is None else next_value)

    def qvalue_loss(self, tensordict: TensorDictBase) -> Part:
        """Returns the critics' loss, and ``"td_error"``."""
        step = Step(self, tensordict)
        q, next_value = self._both_ends(step)
        y = offer(self.compute_target, tensordict, next_value=next_value)
        loss = step.reduce(bellman_loss(q, y, self.loss_function))
        return loss, {"td_error": (q - y).detach().abs().amax(0)}

    def actor_loss(self, tensordict: TensorDictBase) -> Part:
        """Returns the actor's loss, and ``"log_prob"`` for :meth:`alpha_loss`."""
        step = Step(self, tensordict)
        action, log_pi = self.draw(self.actor.policy(step))
        q = self.critics.frozen(step, action)
        return step.reduce(-soft_value(q, log_pi, self.alpha)), {"log_prob": log_pi.detach()}

    def alpha_loss(self, log_prob: Tensor, tensordict: TensorDictBase | None = None) -> Tensor:
        """Returns the temperature's loss, reduced with the mask and weights of ``tensordict``."""
        step = Step(self, TensorDict() if tensordict is None else tensordict)
        return step.reduce(super().alpha_loss(log_prob))

    def _both_ends(self, step: Step) -> tuple[Tensor, Tensor]:
        """Returns Q(s, a) and the soft value of s', from one pass over a batch twice as long."""
        action, log_pi = self.draw(self.actor.target.policy(step.next))
        later, shape = step.next.with_action(action), step.data.shape
        # Of a nested tensordict, such as the agents', it takes the entries that both ends have.
        keys = [k for k in step.data.keys(True, True) if self.critics.reads(k)]
        keys = [k for k in keys if k in self.critics.in_keys or k in later.data]
        pairs = {
            k: [step.read(k), later.read(k, "Store it under 'next' too.").detach()] for k in keys
        }
        joined = {key: (torch.cat if shape else torch.stack)(pair) for key, pair in pairs.items()}
        batch = TensorDict(joined, [2 * shape[:1].numel(), *shape[1:]], step.data.device)
        both = self.critics(States(batch, step.keys, step.reader))
        q, next_q = both.chunk(2, 1) if shape else both.unbind(1)
        return q, soft_value(next_q.detach(), log_pi, self.alpha)
