"""Implicit Q-learning."""

import math
from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import check_choice, check_unit_interval, require
from torchrl_modules_ref._core.keys import STEP_KEYS
from torchrl_modules_ref.modules.policies.action_spaces import action_space_of
from torchrl_modules_ref.objectives._actions import check_probabilistic, one_each, value_of
from torchrl_modules_ref.objectives._calls import takes_tensors
from torchrl_modules_ref.objectives._evaluation import distribution
from torchrl_modules_ref.objectives._imitation import log_likelihood
from torchrl_modules_ref.objectives._once import once
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.value.choice import TD_ESTIMATORS

MAX_WEIGHT = 100.0


class IQLLoss(LossModule):
    r"""Implicit Q-learning (Kostrikov et al., 2022), which values only the actions in its data.

    With the target critics :math:`Q'_i` and the advantage :math:`A = \min_i Q'_i(s, a) - V(s)`:

    .. math::

        L_V &= \big|\tau - [A < 0]\big| \, A^2, \qquad
        L_Q = \sum_i \ell\big(Q_i(s, a),\; r + \gamma V(s')\big) \\
        L_\pi &= -\min\big(e^{\beta A}, 100\big) \log \pi(a \mid s)

    Args:
        actor_network: A probabilistic actor.
        qvalue_network: A critic of a state and an action, or a list of them.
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

    default_keys = STEP_KEYS(
        action="action",
        value="state_value",
        state_action_value="state_action_value",
        log_prob="_log_prob",
        priority="td_error",
        priority_weight="priority_weight",
    )
    SUPPORTED_VALUE_ESTIMATORS = TD_ESTIMATORS

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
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
        check_probabilistic(actor_network, self)
        check_unit_interval("expectile", expectile)
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, got {temperature}.")
        self._configure(reduction, use_prioritized_weights, loss_function, scalar_output_mode)
        self.num_qvalue_nets = num_qvalue_nets
        self._add_network("actor_network", actor_network)
        self._add_network("value_network", value_network, False, separate_losses)
        self._add_network("qvalue_network", qvalue_network, True, separate_losses, num_qvalue_nets)
        self._register_coefficient("temperature", temperature, self._device())
        self._register_coefficient("expectile", expectile, self._device())
        self._declare_outputs(["loss_actor", "loss_qvalue", "loss_value", "entropy"], ["entropy"])
        self.make_value_estimator()

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        return self._step_keys()

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes every term, and writes the priorities into ``tensordict``."""
        loss_value, _ = self.value_loss(tensordict)
        loss_actor, _ = self.actor_loss(tensordict)
        loss_qvalue, errors = self.qvalue_loss(tensordict)
        terms = {
            "loss_actor": loss_actor,
            "loss_qvalue": loss_qvalue,
            "loss_value": loss_value,
            "entropy": -self._average(self._log_prob(tensordict), tensordict),
        }
        tensordict.set(self.tensor_keys.priority, errors["td_error"].amax(0))
        return self._outputs(terms, tensordict)

    @staticmethod
    def loss_value_diff(diff: Tensor, expectile: float | Tensor = 0.8) -> Tensor:
        """Returns ``diff`` squared, times ``expectile`` if it is positive and else 1 minus that."""
        squared = diff.square()
        return torch.where(diff > 0, expectile * squared, (1 - expectile) * squared)

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the loss of ``value_network``, and an empty dictionary."""
        losses = self.loss_value_diff(self._advantage(tensordict), self.expectile)
        return self._reduce(losses, tensordict), {}

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the actor's loss and an empty dictionary, and writes the log-probabilities."""
        keys, log_prob = self.tensor_keys, self._log_prob(tensordict)
        with torch.no_grad():
            advantage = one_each(keys.value, self._advantage(tensordict)[None, ..., None], log_prob)
            weight = (self.temperature * advantage[0]).exp().clamp(max=MAX_WEIGHT)
        tensordict.set(keys.log_prob, log_prob.detach())
        return self._reduce(-weight * log_prob, tensordict), {}

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the critics' loss, and ``"td_error"`` for each critic."""
        keys, states = self.tensor_keys, self._next_states(tensordict)
        next_value = self._values("value_network", states, keys.value, target=True, at_next=True)
        target = self._td_target(tensordict, next_value[0]).squeeze(-1)
        q = one_each(keys.state_action_value, self._action_values(tensordict), target)
        loss = self._reduce(self._distance(q, target.expand_as(q)).sum(0), tensordict)
        return loss, {"td_error": (q.detach() - target).square()}

    def _action_values(self, tensordict: TensorDictBase, target: bool = False) -> Tensor:
        """Returns each critic's value of the stored action, ``[critics, *batch, 1]``."""
        key = self.tensor_keys.state_action_value
        return self._values("qvalue_network", tensordict, key, target=target)

    def _advantage(self, tensordict: TensorDictBase) -> Tensor:
        def compute() -> Tensor:
            keys, q = self.tensor_keys, self._action_values(tensordict, target=True)
            q = one_each(keys.state_action_value, q, q[0, ..., 0]).amin(0)
            value = self._values("value_network", tensordict, keys.value)
            return q - one_each(keys.value, value, q)[0]

        return once(self, "advantage", tensordict, compute)

    def _log_prob(self, tensordict: TensorDictBase) -> Tensor:
        def compute() -> Tensor:
            policy = distribution(self.actor_network, tensordict, self)
            return log_likelihood(policy, tensordict, self.tensor_keys.action, self)

        return once(self, "log-probability", tensordict, compute)


class DiscreteIQLLoss(IQLLoss):
    r"""Implicit Q-learning for discrete actions, with critics that value every action at once.

    The equations and the parts are those of :class:`IQLLoss`.

    Args:
        actor_network: An actor with a categorical or a one-hot distribution.
        qvalue_network: A critic that writes ``"state_action_value"`` (``[*batch, n]``) from a state,
            or a list of them.
        value_network: A critic of a state.
        action_space: ``"categorical"`` or ``"one_hot"``. By default, the action's shape tells.
        num_qvalue_nets: The number of critics.
        loss_function: Their distance from the target: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        temperature: β, an inverse temperature: 0 clones the data, and more is greedier.
        expectile: τ. At 0.5, :math:`V` is the mean value of the stored actions. Near 1, the best.
        separate_losses: Whether only the actor's loss trains a trunk that the networks share.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps ``"entropy"``, as a
            non-tensor entry. Otherwise it is left out.
        use_prioritized_weights: Whether to weigh by ``"priority_weight"``. ``"auto"``: if present.

    Keys:
        As for :class:`IQLLoss`. ``"action"`` is ``[*batch]``, or ``[*batch, n]`` if one-hot.

    Examples:
        The observation serves as the Q-values and as the policy's odds, and :math:`V` is its mean.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import ProbabilisticActor, SafeModule, ValueOperator
        >>> from torchrl_modules_ref.objectives import DiscreteIQLLoss
        >>> network = SafeModule(torch.log, ["observation"], ["logits"])
        >>> categorical = torch.distributions.Categorical
        >>> actor = ProbabilisticActor(network, ["logits"], distribution_class=categorical)
        >>> critic = SafeModule(torch.clone, ["observation"], ["state_action_value"])
        >>> value = ValueOperator(lambda x: x.mean(-1, keepdim=True))
        >>> loss = DiscreteIQLLoss(actor, critic, value, num_qvalue_nets=1, expectile=0.75)
        >>> data = TensorDict(observation=[[2.0, 6.0]], action=[0], batch_size=[1])
        >>> data["next"] = {"observation": [[4.0, 8.0]], "reward": [[1.0]], "done": [[False]]}
        >>> out = loss.make_value_estimator(gamma=0.5)(data)
        >>> out["loss_qvalue"].item(), abs(2 - (1 + 0.5 * 6)) - 0.5
        (1.5, 1.5)
        >>> out["loss_value"].item(), (1 - 0.75) * (2 - 4) ** 2
        (1.0, 1.0)
        >>> out["loss_actor"], -torch.tensor(2.0 - 4).exp() * torch.tensor(2 / 8).log()
        (tensor(0.1876), tensor(0.1876))
    """

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        value_network: nn.Module,
        *,
        action_space: str | None = None,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        temperature: float = 1.0,
        expectile: float = 0.5,
        separate_losses: bool = False,
        reduction: str | None = None,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__(
            actor_network,
            qvalue_network,
            value_network,
            num_qvalue_nets=num_qvalue_nets,
            loss_function=loss_function,
            temperature=temperature,
            expectile=expectile,
            separate_losses=separate_losses,
            reduction=reduction,
            scalar_output_mode=scalar_output_mode,
            use_prioritized_weights=use_prioritized_weights,
        )
        self.action_space = None if action_space is None else action_space_of(action_space)
        check_choice("action_space", self.action_space, (None, "categorical", "one_hot"))

    def _action_values(self, tensordict: TensorDictBase, target: bool = False) -> Tensor:
        key = self.tensor_keys.action
        action, values = require(tensordict, key, self), super()._action_values(tensordict, target)
        one_hot = action.shape == values.shape[1:]
        space = self.action_space or ("one_hot" if one_hot else "categorical")
        return torch.stack([value_of(action, q, space, key) for q in values.unbind()])
