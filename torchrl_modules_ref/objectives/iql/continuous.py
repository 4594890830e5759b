"""Implicit Q-learning."""

import math
from dataclasses import dataclass
from functools import partial

from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref.functional import advantage_weighted_loss, bellman_loss, expectile_loss
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.toolkit import (
    Key,
    Networks,
    NetworkView,
    Part,
    ReplayKeys,
    Step,
    check_same_shape,
    log_prob,
    offer,
    takes_tensors,
)


class IQLLoss(LossModule):
    r"""Implicit Q-learning (Kostrikov et al., 2022), which values only the actions in its data.

    With the target critics :math:`Q'_i` and the advantage :math:`A = \min_i Q'_i(s, a) - V(s)`:

    .. math::

        L_V &= \big|\tau - [A < 0]\big| \, A^2, \qquad
        L_Q = \sum_i \ell\big(Q_i(s, a),\; r + \gamma V(s')\big) \\
        L_\pi &= -\min\big(e^{\beta A}, 100\big) \log \pi(a \mid s)

    Args:
        actor_network: A probabilistic actor.
        qvalue_network: A critic of a state and an action, a list of them, or a function that
            builds one.
        value_network: A critic of a state.
        num_qvalue_nets: The number of critics :math:`Q_i`.
        loss_function: The distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        temperature: β, an inverse temperature: 0 clones the data, and more is greedier.
        expectile: τ. At 0.5, :math:`V` is the mean value of the stored actions. Near 1, the best.
        separate_losses: Whether only the actor's loss trains a trunk that the networks share.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        deactivate_vmap: A speed hint without effect: the critics are called directly.
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps ``"entropy"``, as a
            non-tensor entry. Otherwise it is left out.
        use_prioritized_weights: Whether to weigh by ``"priority_weight"``. ``"auto"``: if present.

    Keys:
        Reads the networks' inputs and ``"action"``, and under ``"next"`` the inputs, ``"reward"``,
        ``"done"`` and ``"terminated"`` (``[*batch, 1]``). Writes into its input the critics' largest
        squared error as ``"td_error"``, and :math:`\log \pi(a \mid s)` as ``"_log_prob"`` (both
        ``[*batch]``). Returns ``"loss_actor"``, ``"loss_qvalue"``, ``"loss_value"`` and
        ``"entropy"``, which is the mean of :math:`-\log \pi(a \mid s)` over the stored actions.

    Examples:
        The critics are :math:`s a` and :math:`s + a`, :math:`V(s) = s`, and the policy is a
        Laplace distribution with :math:`\log \pi(a \mid s) = -2 |a - s|`.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import ProbabilisticActor, SafeModule, ValueOperator
        >>> from torchrl_modules_ref.objectives import IQLLoss
        >>> def laplace(loc):
        ...     return torch.distributions.Independent(torch.distributions.Laplace(loc, 0.5), 1)
        >>> network = SafeModule(torch.clone, ["observation"], ["loc"])
        >>> actor = ProbabilisticActor(network, ["loc"], distribution_class=laplace)
        >>> critics = [ValueOperator(f, ["observation", "action"]) for f in (torch.mul, torch.add)]
        >>> value = ValueOperator(torch.clone)
        >>> loss = IQLLoss(actor, critics, value, loss_function="l2", temperature=0.25, expectile=0.75)
        >>> data = TensorDict(observation=torch.tensor([3.0], requires_grad=True), action=[2.0])
        >>> data["next"] = {"observation": [4.0], "reward": [1.0], "done": [False]}
        >>> out = loss.make_value_estimator(gamma=0.5)(data)
        >>> y, advantage = 1 + 0.5 * 4, min(3 * 2, 3 + 2) - 3
        >>> out["loss_qvalue"].item(), (3 * 2 - y) ** 2 + (3 + 2 - y) ** 2
        (13.0, 13.0)
        >>> out["loss_value"].item(), 0.75 * advantage**2
        (3.0, 3.0)
        >>> print(f"{out['loss_actor']:.3f} {torch.e ** (0.25 * advantage) * 2 * abs(2 - 3):.3f}")
        3.297 3.297

        The priority is the larger squared error. Nothing that the loss writes has a gradient.

        >>> data["td_error"], (3 * 2 - y) ** 2, data["_log_prob"], out["entropy"]
        (tensor(9.), 9.0, tensor(-2.), tensor(2.))
    """

    @dataclass
    class default_keys(ReplayKeys):
        value: Key = "state_value"
        state_action_value: Key = "state_action_value"
        log_prob: Key = "_log_prob"

    tensor_keys: default_keys
    SUPPORTED_VALUE_ESTIMATORS = LossModule.TD_ESTIMATORS
    temperature: Tensor
    expectile: Tensor

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Networks,
        value_network: nn.Module,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        temperature: float = 1.0,
        expectile: float = 0.5,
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
        add_critic = partial(self.add_network, actor=self.actor, separate=separate_losses)
        self.value = add_critic("value_network", value_network, "value")
        self.critics = add_critic(
            "qvalue_network",
            qvalue_network,
            "state_action_value",
            count=num_qvalue_nets,
            target=True,
        )
        self.register_coeff_buffer("temperature", temperature, within=(0, math.inf))
        self.register_coeff_buffer("expectile", expectile, within=(0, 1))
        self.declare_outputs(["loss_actor", "loss_qvalue", "loss_value", "entropy"], ["entropy"])
        self.make_value_estimator()

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes every term, and writes the priorities into ``tensordict``."""
        step = Step(self, tensordict)
        advantage, log_pi = self.advantage(step), self.stored_log_prob(step)
        loss_value, _ = offer(self.value_loss, tensordict, advantage=advantage)
        loss_actor, _ = offer(self.actor_loss, tensordict, advantage=advantage, log_pi=log_pi)
        loss_qvalue, errors = self.qvalue_loss(tensordict)
        step.write(self.tensor_keys.priority, errors["td_error"].amax(0))
        terms = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, "loss_value": loss_value}
        return self.pack(terms | {"entropy": -step.average(log_pi)}, step)

    def advantage(self, step: Step) -> Tensor:
        """Returns :math:`A`, whose gradient reaches :math:`V`."""
        q, value = self.stored_values(self.critics.target, step).amin(0), self.value(step)
        check_same_shape(self.tensor_keys.value, value, self.tensor_keys.state_action_value, q)
        return q - value

    def value_loss(self, tensordict: TensorDictBase, *, advantage: Tensor | None = None) -> Part:
        """Returns the loss of ``value_network``, and an empty dictionary."""
        step = Step(self, tensordict)
        advantage = self.advantage(step) if advantage is None else advantage
        return step.reduce(self.loss_value_diff(advantage, self.expectile)), {}

    def compute_target(self, tensordict: TensorDictBase) -> Tensor:
        """Returns the critics' target, of shape ``[*batch]``."""
        step = Step(self, tensordict)
        return step.td_target(self.value.target(step.next))

    def qvalue_loss(self, tensordict: TensorDictBase) -> Part:
        """Returns the critics' loss, and ``"td_error"`` for each critic."""
        step, y = Step(self, tensordict), self.compute_target(tensordict)
        q = self.stored_values(self.critics, step)
        loss = step.reduce(bellman_loss(q, y, self.loss_function))
        return loss, {"td_error": (q - y).detach().square()}

    def actor_loss(
        self,
        tensordict: TensorDictBase,
        *,
        advantage: Tensor | None = None,
        log_pi: Tensor | None = None,
    ) -> Part:
        """Returns the actor's loss and an empty dictionary, and writes the log-probabilities."""
        step = Step(self, tensordict)
        log_pi = self.stored_log_prob(step) if log_pi is None else log_pi
        advantage = self.advantage(step) if advantage is None else advantage
        loss = step.reduce(advantage_weighted_loss(log_pi, advantage, self.temperature))
        step.write(self.tensor_keys.log_prob, log_pi)
        return loss, {}

    def stored_log_prob(self, step: Step) -> Tensor:
        """Returns the actor's log-probability of the stored action."""
        return log_prob(self.actor.policy(step), step)

    def stored_values(self, critics: NetworkView, step: Step) -> Tensor:
        """Returns each critic's value of the stored action, ``[critics, *batch]``."""
        return critics(step)

    @staticmethod
    def loss_value_diff(diff: Tensor, expectile: float | Tensor = 0.8) -> Tensor:
        """Returns ``diff`` squared, times ``expectile`` if it is positive and else 1 minus that."""
        return expectile_loss(diff, expectile)
