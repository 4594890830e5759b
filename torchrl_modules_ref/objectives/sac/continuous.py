"""Soft actor-critic."""

from dataclasses import dataclass
from functools import partial

from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref.data import TensorSpec
from torchrl_modules_ref.functional import bellman_loss, distance_loss, soft_value
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.tempered import TemperedLoss
from torchrl_modules_ref.objectives.toolkit import (
    Key,
    Networks,
    Part,
    ReplayKeys,
    Step,
    offer,
    takes_tensors,
)


class SACLoss(TemperedLoss):
    r"""Soft actor-critic (Haarnoja et al., 2018).

    With :math:`\tilde a \sim \pi(\cdot \mid s)`, :math:`a' \sim \pi(\cdot \mid s')` and the target
    critics :math:`Q'_i`:

    .. math::

        L_Q &= \sum_i \ell\big(Q_i(s, a), y\big), \qquad
        y = r + \gamma \big(\min_i Q'_i(s', a') - \alpha \log \pi(a' \mid s')\big) \\
        L_\pi &= \alpha \log \pi(\tilde a \mid s) - \min_i Q_i(s, \tilde a), \qquad
        L_\alpha = -\log \alpha \, \big(\log \pi(\tilde a \mid s) + \bar H\big)

    With a ``value_network`` it is the first version of the algorithm: :math:`y = r + \gamma V'(s')`,
    and :math:`V(s)` is fitted to :math:`\min_i Q'_i(s, \tilde a) - \alpha \log \pi(\tilde a \mid s)`.

    Args:
        actor_network: A probabilistic actor whose samples are differentiable.
        qvalue_network: A critic of a state and an action, a list of them, or a function that
            builds one.
        value_network: A critic of a state, for the first version.
        num_qvalue_nets: The number of critics.
        loss_function: The distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        alpha_init: The first temperature.
        min_alpha: Its lower bound.
        max_alpha: Its upper bound.
        action_spec: Gives the automatic target entropy until the first call. Defaults to the actor's.
        fixed_alpha: Whether to keep the temperature as it is.
        target_entropy: :math:`\bar H`. ``"auto"`` is minus the size of one agent's action.
        delay_actor: Whether the targets draw their actions from a target actor.
        delay_qvalue: Whether to keep target critics.
        delay_value: Whether to keep a target of ``value_network``.
        separate_losses: Whether only the actor's loss trains a trunk that the networks share.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        skip_done_states: Without effect: the next state of a terminated step never counts.
        deactivate_vmap: A speed hint without effect: the critics are called directly.
        use_prioritized_weights: Whether to weigh by ``"priority_weight"``. ``"auto"``: if present.
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps the metrics that are
            single numbers, as non-tensor entries. Otherwise they are left out.

    Keys:
        Reads the networks' inputs and ``"action"``, and under ``"next"`` the inputs, ``"reward"``,
        ``"done"`` and ``"terminated"`` (``[*batch, 1]``). Writes the critics' largest absolute error,
        squared in the first version, into its input as ``"td_error"`` (``[*batch]``).
        Returns ``"loss_actor"``, ``"loss_qvalue"``,
        ``"loss_alpha"``, ``"alpha"``, ``"entropy"`` and, in the first version, ``"loss_value"``.

    Examples:
        The policy always draws :math:`a = s`, with :math:`\log \pi = -3`. The critics are
        :math:`s a` and :math:`s + a`.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import Delta, ProbabilisticActor, SafeModule, ValueOperator
        >>> from torchrl_modules_ref.objectives import SACLoss
        >>> class Sure(Delta):
        ...     def log_prob(self, action):
        ...         return 0 * action.sum(-1) - 3
        >>> network = SafeModule(torch.clone, ["observation"], ["param"])
        >>> actor = ProbabilisticActor(network, ["param"], distribution_class=Sure)
        >>> critics = [ValueOperator(f, ["observation", "action"]) for f in (torch.mul, torch.add)]
        >>> loss = SACLoss(actor, critics, alpha_init=0.5, loss_function="l2")
        >>> data = TensorDict(observation=torch.tensor([3.0], requires_grad=True), action=[2.0])
        >>> data["next"] = {"observation": [4.0], "reward": [1.0], "done": [False]}
        >>> out = loss.make_value_estimator(gamma=0.25)(data)
        >>> y = 1 + 0.25 * (min(4 * 4, 4 + 4) + 0.5 * 3)
        >>> out["loss_qvalue"].item(), (3 * 2 - y) ** 2 + (3 + 2 - y) ** 2
        (9.53125, 9.53125)
        >>> out["loss_actor"].item(), 0.5 * -3 - min(3 * 3, 3 + 3)
        (-7.5, -7.5)

        The priority is the larger error. Like α and the metrics, it has no gradient.

        >>> data["td_error"], 3 * 2 - y, out["alpha"], loss.actor_loss(data)[1]
        (tensor(2.6250), 2.625, tensor(0.5000), {'log_prob': tensor(-3.)})

        The entropy is 3, which is 4 above its target of −1, so α falls.

        >>> out["entropy"], torch.autograd.grad(out["loss_alpha"], loss.log_alpha)
        (tensor(3.), (tensor(4.),))
        >>> resumed = SACLoss(actor, critics)
        >>> resumed.load_state_dict(loss.state_dict()), resumed.alpha, resumed.target_entropy
        (<All keys matched successfully>, tensor(0.5000), tensor(-1.))

        α's loss never reaches the actor, and α stays within any limit that it is given.

        >>> log_prob = torch.tensor(-3.0, requires_grad=True)
        >>> torch.autograd.grad(loss.alpha_loss(log_prob), log_prob, allow_unused=True)
        (None,)
        >>> [SACLoss(actor, critics, alpha_init=x, max_alpha=2).alpha for x in (0.5, 4)]
        [tensor(0.5000), tensor(2.)]
    """

    @dataclass
    class default_keys(ReplayKeys):
        value: Key = "state_value"
        state_action_value: Key = "state_action_value"
        log_prob: Key = "action_log_prob"

    tensor_keys: default_keys
    SUPPORTED_VALUE_ESTIMATORS = LossModule.TD_ESTIMATORS

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Networks,
        value_network: nn.Module | None = None,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        delay_value: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
        skip_done_states: bool = False,
        deactivate_vmap: bool = False,
        use_prioritized_weights: bool | str = "auto",
        scalar_output_mode: str | None = None,
    ) -> None:
        super().__init__()
        self.configure(reduction, use_prioritized_weights, loss_function, scalar_output_mode)
        self.num_qvalue_nets, self.has_value = num_qvalue_nets, value_network is not None
        self.actor = self.add_network(
            "actor_network", actor_network, target=delay_actor, stochastic=True
        )
        add_critic = partial(self.add_network, actor=self.actor, separate=separate_losses)
        if value_network is not None:
            self.value = add_critic("value_network", value_network, "value", target=delay_value)
        self.critics = add_critic(
            "qvalue_network",
            qvalue_network,
            "state_action_value",
            count=num_qvalue_nets,
            target=delay_qvalue,
        )
        self.add_temperature(
            alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec
        )
        keys = ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]
        self.declare_outputs(keys + ["loss_value"] * self.has_value)
        self.make_value_estimator()

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes every term, and writes the priorities into ``tensordict``."""
        step = self.critics.encode(Step(self, tensordict))
        qvalue_loss = self.qvalue_v1_loss if self.has_value else self.qvalue_v2_loss
        loss_qvalue, errors = offer(qvalue_loss, tensordict, encoded=step)
        loss_actor, drawn = offer(self.actor_loss, tensordict, encoded=step)
        terms = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue}
        terms |= self.temperature_terms(step, drawn["log_prob"])
        if self.has_value:
            terms["loss_value"], _ = self.value_loss(tensordict)
        step.write(self.tensor_keys.priority, errors["td_error"])
        return self.pack(terms, step)

    def compute_target(self, tensordict: TensorDictBase) -> Tensor:
        """Returns :math:`y`, of shape ``[*batch]``."""
        step = Step(self, tensordict)
        if self.has_value:
            return step.td_target(self.value.target(step.next))
        action, log_pi = self.draw(self.actor.target.policy(step.next))
        q = self.critics.target(step.next, action)
        return step.td_target(soft_value(q, log_pi, self.alpha))

    def qvalue_v2_loss(self, tensordict: TensorDictBase, *, encoded: Step | None = None) -> Part:
        """Returns the critics' loss, and ``"td_error"``."""
        step, y = encoded or Step(self, tensordict), self.compute_target(tensordict)
        q = self.critics(step)
        loss = step.reduce(bellman_loss(q, y, self.loss_function))
        return loss, {"td_error": (q - y).detach().abs().amax(0)}

    def actor_loss(self, tensordict: TensorDictBase, *, encoded: Step | None = None) -> Part:
        """Returns the actor's loss, and ``"log_prob"`` for :meth:`alpha_loss`."""
        step = encoded or Step(self, tensordict)
        action, log_pi = self.draw(self.actor.policy(step))
        q = self.critics.frozen(step, action)
        return step.reduce(-soft_value(q, log_pi, self.alpha)), {"log_prob": log_pi.detach()}

    def qvalue_v1_loss(self, tensordict: TensorDictBase) -> Part:
        """Returns the critics' loss in the first version, whose ``"td_error"`` is squared."""
        loss, errors = self.qvalue_v2_loss(tensordict)
        return loss, {"td_error": errors["td_error"].square()}

    def value_loss(self, tensordict: TensorDictBase) -> Part:
        """Returns the loss of ``value_network``, and an empty dictionary."""
        step = Step(self, tensordict)
        action, log_pi = self.draw(self.actor.target.policy(step))
        y = soft_value(self.critics.target(step, action), log_pi, self.alpha).detach()
        return step.reduce(distance_loss(self.value(step), y, self.loss_function)), {}
