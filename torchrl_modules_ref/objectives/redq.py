"""Randomized ensembled double Q-learning."""

from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref.data import TensorSpec
from torchrl_modules_ref.functional import (
    distance_loss,
    soft_policy_loss,
    soft_value,
    temperature_loss,
)
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.tempered import TemperedLoss
from torchrl_modules_ref.objectives.toolkit import (
    Key,
    Networks,
    ReplayKeys,
    Step,
    check_positive_int,
    offer,
    takes_tensors,
)


class REDQLoss(TemperedLoss):
    r"""Randomized ensembled double Q-learning (Chen et al., 2021).

    Each call draws a set :math:`\mathcal M` of :math:`M` of the :math:`N` target critics. With
    :math:`\tilde a \sim \pi(\cdot \mid s)` and :math:`a' \sim \pi(\cdot \mid s')`:

    .. math::

        L_Q &= \frac1N \sum_i \ell\big(Q_i(s, a), y\big), \qquad
        y = r + \gamma \big(\min_{i \in \mathcal M} Q'_i(s', a') - \alpha \log \pi(a' \mid s')\big) \\
        L_\pi &= \alpha \log \pi(\tilde a \mid s) - \frac1N \sum_i Q_i(s, \tilde a), \qquad
        L_\alpha = -\alpha \big(\log \pi(\tilde a \mid s) + \bar H\big)

    Only the drawn targets are run. Compiled code and CUDA graphs run them all, and then choose, if the
    critics were given as a list, or have buffers or lazy layers.

    Args:
        actor_network: A probabilistic actor whose samples are differentiable.
        qvalue_network: A critic of a state and an action, a list of them, or a function that
            builds one.
        num_qvalue_nets: :math:`N`.
        sub_sample_len: :math:`M`, from 1 to :math:`N`.
        loss_function: The distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        alpha_init: The first temperature.
        min_alpha: Its lower bound.
        max_alpha: Its upper bound.
        action_spec: Gives the automatic target entropy until the first call. Defaults to the actor's.
        fixed_alpha: Whether to keep the temperature as it is.
        target_entropy: :math:`\bar H`. ``"auto"`` is minus the size of one agent's action.
        delay_qvalue: Whether to keep target critics.
        separate_losses: Whether only the actor's loss trains a trunk that the networks share.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``. It covers the critics too:
            with ``"none"``, :math:`L_Q` and :math:`L_\pi` have shape ``[N, *batch]``.
        deactivate_vmap: A speed hint without effect: the critics are called directly.
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps the metrics that are
            single numbers, as non-tensor entries. Otherwise they are left out.
        use_prioritized_weights: Whether to weigh by ``"priority_weight"``. ``"auto"``: if present.

    Keys:
        Reads the networks' inputs and ``"action"``, and under ``"next"`` the inputs, ``"reward"``,
        ``"done"`` and ``"terminated"`` (``[*batch, 1]``).
        Writes the critics' largest squared error into its input as ``"td_error"`` (``[*batch]``).
        Returns ``"loss_actor"``, ``"loss_qvalue"``, ``"loss_alpha"``, ``"alpha"`` and ``"entropy"``.
        For the logs, it adds ``"state_action_value_actor"`` (``[N, *batch]``), and
        ``"action_log_prob_actor"``, ``"next.state_value"`` and ``"target_value"`` (``[*batch]``).

    Examples:
        The policy always draws :math:`a = s`, with :math:`\log \pi = -3`. The critics are
        :math:`s a` and :math:`s + a`, and both are drawn.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import Delta, ProbabilisticActor, SafeModule, ValueOperator
        >>> from torchrl_modules_ref.objectives import REDQLoss
        >>> class Sure(Delta):
        ...     def log_prob(self, action):
        ...         return 0 * action.sum(-1) - 3
        >>> network = SafeModule(torch.clone, ["observation"], ["param"])
        >>> actor = ProbabilisticActor(network, ["param"], distribution_class=Sure)
        >>> critics = [ValueOperator(f, ["observation", "action"]) for f in (torch.mul, torch.add)]
        >>> loss = REDQLoss(actor, critics, num_qvalue_nets=2, alpha_init=0.5, loss_function="l2")
        >>> data = TensorDict(observation=torch.tensor([3.0], requires_grad=True), action=[2.0])
        >>> data["next"] = {"observation": [4.0], "reward": [1.0], "done": [False]}
        >>> out = loss.make_value_estimator(gamma=0.25)(data)
        >>> y = 1 + 0.25 * (min(4 * 4, 4 + 4) + 0.5 * 3)
        >>> out["loss_qvalue"].item(), ((3 * 2 - y) ** 2 + (3 + 2 - y) ** 2) / 2
        (4.765625, 4.765625)
        >>> out["loss_actor"].item(), 0.5 * -3 - (3 * 3 + (3 + 3)) / 2
        (-9.0, -9.0)
        >>> out["loss_alpha"].item(), -0.5 * (-3 - 1)
        (2.0, 2.0)

        The priority is the larger squared error. It and the metrics have no gradient.

        >>> data["td_error"], (3 * 2 - y) ** 2
        (tensor(6.8906), 6.890625)
        >>> out["state_action_value_actor"], out["action_log_prob_actor"]
        (tensor([9., 6.]), tensor(-3.))
        >>> sources = [loss.log_alpha, data["observation"]]
        >>> torch.autograd.grad(out["loss_alpha"], sources, allow_unused=True)
        (tensor(2.), None)
    """

    @dataclass
    class default_keys(ReplayKeys):
        value: Key = "state_value"
        state_action_value: Key = "state_action_value"
        sample_log_prob: Key = "action_log_prob"

    tensor_keys: default_keys
    SUPPORTED_VALUE_ESTIMATORS = LossModule.TD_ESTIMATORS

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Networks,
        *,
        num_qvalue_nets: int = 10,
        sub_sample_len: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = 0.1,
        max_alpha: float | None = 10.0,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__()
        self.configure(reduction, use_prioritized_weights, loss_function, scalar_output_mode)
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
        self.num_qvalue_nets = num_qvalue_nets
        self.sub_sample_len = check_positive_int("sub_sample_len", sub_sample_len)
        if sub_sample_len > num_qvalue_nets:
            raise ValueError(
                f"sub_sample_len={sub_sample_len} exceeds num_qvalue_nets={num_qvalue_nets}."
            )
        self.add_temperature(
            alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec
        )
        keys = ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]
        keys += ["state_action_value_actor", "action_log_prob_actor"]
        self.declare_outputs([*keys, "next.state_value", "target_value"])
        self.make_value_estimator()

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes every term, and writes the priorities into ``tensordict``."""
        step = self.critics.encode(Step(self, tensordict))
        next_value = self._next_value(step)
        y = offer(self.compute_target, tensordict, next_value=next_value).detach()
        q = self.critics(step)
        errors = torch.stack([distance_loss(each, y, self.loss_function) for each in q])

        action, log_pi = self.draw(self.actor.policy(step))
        q_pi = self.critics.frozen(step, action)
        losses = soft_policy_loss(q_pi, log_pi.expand(len(q_pi), *log_pi.shape), self.alpha)

        terms = {
            "loss_actor": self._reduce(step, losses),
            "loss_qvalue": self._reduce(step, errors),
        }
        terms |= self.temperature_terms(step, log_pi.detach())
        terms |= {
            "state_action_value_actor": q_pi.detach(),
            "action_log_prob_actor": log_pi.detach(),
        }
        step.write(self.tensor_keys.priority, (q.detach() - y).square().amax(0))
        return self.pack(terms | {"next.state_value": next_value, "target_value": y})

    def compute_target(
        self, tensordict: TensorDictBase, *, next_value: Tensor | None = None
    ) -> Tensor:
        """Returns :math:`y`, of shape ``[*batch]``, from any known soft values of s′."""
        step = Step(self, tensordict)
        return step.td_target(self._next_value(step) if next_value is None else next_value)

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """Returns the temperature's loss for each of the actor's log-probabilities."""
        return temperature_loss(self.bounded_log_alpha().exp(), log_prob, self.target_entropy)

    def _next_value(self, step: Step) -> Tensor:
        action, log_pi = self.draw(self.actor.target.policy(step.next))
        q = self.critics.target.sample(step.next, action, self.sub_sample_len)
        return soft_value(q, log_pi, self.alpha).detach()

    def _reduce(self, step: Step, losses: Tensor) -> Tensor:
        """Reduces losses of shape ``[N, *batch]``."""
        reduced = step.reduce(losses.movedim(0, -1))
        return reduced.movedim(-1, 0) if self.reduction == "none" else reduced
