"""Truncated quantile critics."""

from dataclasses import dataclass

from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref.data import TensorSpec
from torchrl_modules_ref.functional import (
    quantile_huber_loss,
    soft_policy_loss,
    truncated_quantiles,
)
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
from torchrl_modules_ref.objectives.value.choice import ValueEstimators


class TQCLoss(TemperedLoss):
    r"""Truncated quantile critics (Kuznetsov et al., 2020).

    Each of :math:`N` critics gives :math:`M` quantiles :math:`\theta_{nm}` of the return, at the
    levels :math:`\tau_m = (m - 1/2) / M`. The targets' quantiles at :math:`(s', a')` are pooled, and
    the :math:`K = N (M - d)` smallest, :math:`z_k`, are kept. With the Huber loss :math:`h`:

    .. math::

        y_k &= r + \gamma \big(z_k - \alpha \log \pi(a' \mid s')\big) \\
        L_Q &= \frac{1}{M K} \sum_{n, m, k}
        \big|\tau_m - [y_k < \theta_{nm}(s, a)]\big| \, h\big(y_k - \theta_{nm}(s, a)\big) \\
        L_\pi &= \alpha \log \pi(\tilde a \mid s) - \frac{1}{N M} \sum_{n, m} \theta_{nm}(s, \tilde a)

    The actions are drawn, and the temperature is learnt, as in :class:`SACLoss`.

    Args:
        actor_network: A probabilistic actor whose samples are differentiable.
        qvalue_network: A critic of a state and an action with :math:`M` outputs, a list of them,
            or a function that builds one.
        num_qvalue_nets: :math:`N`.
        top_quantiles_to_drop_per_net: :math:`d`, from 0 to :math:`M - 1`.
        alpha_init: The first temperature.
        min_alpha: Its lower bound.
        max_alpha: Its upper bound.
        action_spec: Gives the automatic target entropy until the first call. Defaults to the actor's.
        fixed_alpha: Whether to keep the temperature as it is.
        target_entropy: :math:`\bar H`. ``"auto"`` is minus the size of one agent's action.
        delay_qvalue: Whether to keep target critics.
        separate_losses: Whether only the actor's loss trains a trunk that the networks share.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        deactivate_vmap: A speed hint without effect: the critics are called directly.
        skip_done_states: Without effect: the next state of a terminated step never counts.
        use_prioritized_weights: Whether to weigh by ``"priority_weight"``. ``"auto"``: if present.
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps the metrics that are
            single numbers, as non-tensor entries. Otherwise they are left out.

    Keys:
        Reads the networks' inputs and ``"action"``, and under ``"next"`` the inputs, ``"reward"``,
        ``"done"`` and ``"terminated"`` (``[*batch, 1]``).
        The critics write ``"state_action_value"`` (``[*batch, M]``). Writes the largest of their mean
        errors :math:`|y_k - \theta_{nm}|` into its input as ``"td_error"`` (``[*batch]``). Returns
        ``"loss_actor"``, ``"loss_qvalue"``, ``"loss_alpha"``, ``"alpha"`` and ``"entropy"``.

    Examples:
        The policy always draws :math:`a = s`, with :math:`\log \pi = -3`. One critic has the
        quantiles :math:`a` and :math:`2 a`, at the levels 1/4 and 3/4, and the larger is dropped.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import Delta, ProbabilisticActor, SafeModule, ValueOperator
        >>> from torchrl_modules_ref.objectives import TQCLoss
        >>> class Sure(Delta):
        ...     def log_prob(self, action):
        ...         return 0 * action.sum(-1) - 3
        >>> network = SafeModule(torch.clone, ["observation"], ["param"])
        >>> actor = ProbabilisticActor(network, ["param"], distribution_class=Sure)
        >>> critic = ValueOperator(lambda a: torch.cat([a, 2 * a], -1), ["action"])
        >>> loss = TQCLoss(
        ...     actor, critic, num_qvalue_nets=1, top_quantiles_to_drop_per_net=1, alpha_init=0.5
        ... )
        >>> data = TensorDict(observation=torch.tensor([3.0], requires_grad=True), action=[2.0])
        >>> data["next"] = {"observation": [4.0], "reward": [1.0], "done": [False]}
        >>> out = loss.make_value_estimator(gamma=0.25)(data)
        >>> y = 1 + 0.25 * (4 + 0.5 * 3)
        >>> out["loss_qvalue"].item(), (1 / 4 * (y - 2) ** 2 / 2 + (1 - 3 / 4) * (4 - y - 0.5)) / 2
        (0.1494140625, 0.1494140625)
        >>> out["loss_actor"].item(), 0.5 * -3 - (3 + 6) / 2
        (-6.0, -6.0)
        >>> loss.actor_loss(data)[1]  # without a gradient
        {'log_prob': tensor(-3.)}
    """

    @dataclass
    class default_keys(ReplayKeys):
        value: Key = "state_value"
        state_action_value: Key = "state_action_value"
        log_prob: Key = "action_log_prob"

    tensor_keys: default_keys
    SUPPORTED_VALUE_ESTIMATORS = (ValueEstimators.TD0,)

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Networks,
        *,
        num_qvalue_nets: int = 5,
        top_quantiles_to_drop_per_net: int = 2,
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        skip_done_states: bool = False,
        use_prioritized_weights: bool | str = "auto",
        scalar_output_mode: str | None = None,
    ) -> None:
        super().__init__()
        self.configure(reduction, use_prioritized_weights, scalar_output_mode=scalar_output_mode)
        dropped = top_quantiles_to_drop_per_net
        if not isinstance(dropped, int) or dropped < 0:
            raise ValueError(
                f"top_quantiles_to_drop_per_net must be an integer, 0 or more, got {dropped!r}."
            )
        self.num_qvalue_nets, self.top_quantiles_to_drop_per_net = num_qvalue_nets, dropped
        self.actor = self.add_network("actor_network", actor_network, stochastic=True)
        self.critics = self.add_network(
            "qvalue_network",
            qvalue_network,
            "state_action_value",
            count=num_qvalue_nets,
            target=delay_qvalue,
            actor=self.actor,
            separate=separate_losses,
        )
        self.add_temperature(
            alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec
        )
        self.declare_outputs(["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"])
        self.make_value_estimator()

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes every term, and writes the priorities into ``tensordict``."""
        step = self.critics.encode(Step(self, tensordict))
        loss_qvalue, errors = offer(self.qvalue_v2_loss, tensordict, encoded=step)
        loss_actor, drawn = offer(self.actor_loss, tensordict, encoded=step)
        terms = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue}
        terms |= self.temperature_terms(step, drawn["log_prob"])
        step.write(self.tensor_keys.priority, errors["td_error"])
        return self.pack(terms, step)

    def compute_target(self, tensordict: TensorDictBase) -> Tensor:
        """Returns :math:`y`, of shape ``[*batch, K]``, in ascending order and without a gradient."""
        step, dropped = Step(self, tensordict), self.top_quantiles_to_drop_per_net
        action, log_pi = self.draw(self.actor.target.policy(step.next))
        theta = self.critics.target.read(step.next, action)
        if theta.shape[1:-1] != log_pi.shape or theta.shape[-1] <= dropped:
            raise ValueError(
                f"{self.tensor_keys.state_action_value!r} has shape {list(theta.shape[1:])}, but needs "
                f"{list(log_pi.shape)} and then a dimension with more than "
                f"top_quantiles_to_drop_per_net={dropped} quantiles."
            )
        z = truncated_quantiles(theta, dropped)
        return step.td_target(z - self.alpha * log_pi.unsqueeze(-1), atoms=True)

    def qvalue_v2_loss(self, tensordict: TensorDictBase, *, encoded: Step | None = None) -> Part:
        """Returns the critics' loss, and ``"td_error"``.

        Examples:
            Two critics have three quantiles each. A table of all the pairs gives the same answers.

            >>> import torch
            >>> from tensordict import TensorDict
            >>> from torchrl_modules_ref import modules
            >>> from torchrl_modules_ref.objectives import TQCLoss
            >>> network = modules.SafeModule(lambda s: (s, s.exp()), ["observation"], ["loc", "scale"])
            >>> kind = modules.TanhNormal
            >>> actor = modules.ProbabilisticActor(network, ["loc", "scale"], distribution_class=kind)
            >>> theta = torch.tensor([[0.0, 1.5, 4.0], [1.0, 2.0, 7.0]])
            >>> keys = ["observation"], ["state_action_value"]
            >>> critics = [modules.SafeModule(row.mul, *keys) for row in theta]
            >>> loss = TQCLoss(
            ...     actor, critics, num_qvalue_nets=2, top_quantiles_to_drop_per_net=1, alpha_init=1e-9
            ... ).make_value_estimator(gamma=0.5)
            >>> data = TensorDict(observation=[1.0], action=[0.0])
            >>> data["next"] = {"observation": [3.0], "reward": [0.25], "done": [False]}
            >>> (y := loss.compute_target(data))  # 0.25 + 0.5 * 3 * (0, 1, 1.5, 2)
            tensor([0.2500, 1.7500, 2.5000, 3.2500])
            >>> error, tau = y - theta[..., None], torch.tensor([[1], [3], [5]]) / 6
            >>> huber = torch.where(error.abs() < 1, error**2 / 2, error.abs() - 0.5)
            >>> value, metrics = loss.qvalue_v2_loss(data)
            >>> value, ((tau - 1.0 * (error < 0)).abs() * huber).sum() / (3 * 4)
            (tensor(0.6814), tensor(0.6814))
            >>> metrics["td_error"], error.abs().mean((1, 2))
            (tensor(2.4375), tensor([1.6875, 2.4375]))
        """
        step, y = encoded or Step(self, tensordict), self.compute_target(tensordict)
        losses, errors = quantile_huber_loss(self.critics.read(step), y)
        return step.reduce(losses.mean(-1).sum(0)), {"td_error": errors.mean(-1).amax(0)}

    def actor_loss(self, tensordict: TensorDictBase, *, encoded: Step | None = None) -> Part:
        """Returns the actor's loss, and ``"log_prob"`` for :meth:`alpha_loss`."""
        step = encoded or Step(self, tensordict)
        action, log_pi = self.draw(self.actor.policy(step))
        q = self.critics.frozen.read(step, action).mean((0, -1))
        return step.reduce(soft_policy_loss(q, log_pi, self.alpha)), {"log_prob": log_pi.detach()}
