"""Soft actor-critic for discrete actions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import (
    check_choice,
    check_positive_int,
    check_same_shape,
    require,
)
from torchrl_modules_ref._core.compat.entries import look_up, put
from torchrl_modules_ref.data import Composite, TensorSpec
from torchrl_modules_ref.modules.policies.action_spaces import action_space_of
from torchrl_modules_ref.objectives._actions import check_probabilistic, value_of
from torchrl_modules_ref.objectives._calls import takes_tensors
from torchrl_modules_ref.objectives._evaluation import distribution
from torchrl_modules_ref.objectives._soft import (
    SCALARS,
    SOFT_KEYS,
    TERMS,
    Part,
    fit_critics,
    gather_terms,
)
from torchrl_modules_ref.objectives._temperature import TemperedLoss
from torchrl_modules_ref.objectives.value.choice import TD_ESTIMATORS

# Where forward leaves the critics' values, [*batch, critics, ...], which both parts need.
VALUES = "_action_values"


class DiscreteSACLoss(TemperedLoss):
    r"""Soft actor-critic for discrete actions (Christodoulou, 2019).

    A sum over the actions replaces the draw. Those of probability 0, such as masked ones, add
    nothing. With the target critics :math:`Q'_i` and the policy's entropy :math:`H`:

    .. math::

        L_Q &= \sum_i \ell\big(Q_i(s, a), y\big), \qquad
        y = r + \gamma \Big(\sum_{a'} \pi(a' \mid s') \min_i Q'_i(s', a') + \alpha H(s')\Big) \\
        L_\pi &= -\sum_a \pi(a \mid s) \min_i Q_i(s, a) - \alpha H(s), \qquad
        L_\alpha = \log \alpha \, \big(H(s) - \bar H\big)

    Args:
        actor_network: A probabilistic actor with a categorical distribution.
        qvalue_network: A critic that gives a value for each action, or a list of them.
        action_space: ``"categorical"``, ``"one_hot"`` or a spec. Defaults to the actor's spec, and
            without one to ``"one_hot"``.
        num_actions: The number of actions, :math:`n`. Defaults to the spec's.
        num_qvalue_nets: The number of critics.
        loss_function: The distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        alpha_init: The first temperature.
        min_alpha: Its lower bound.
        max_alpha: Its upper bound.
        fixed_alpha: Whether to keep the temperature as it is.
        target_entropy_weight: The share :math:`w` of the largest entropy to aim for.
        target_entropy: :math:`\bar H`. ``"auto"`` is :math:`w \log n`.
        delay_qvalue: Whether to keep target critics.
        separate_losses: Whether only the actor's loss trains a trunk that the networks share.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        skip_done_states: Without effect: the next state of a terminated step never counts.
        deactivate_vmap: A speed hint without effect: the critics are called directly.
        use_prioritized_weights: Whether to weigh by ``"priority_weight"``. ``"auto"``: if present.
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps the figures that are
            single numbers, as non-tensor entries. Otherwise they are left out.

    Keys:
        Reads the networks' inputs and ``"action"``, and under ``"next"`` the inputs, ``"reward"``,
        ``"done"`` and ``"terminated"`` (``[*batch, 1]``).
        The critics write ``"action_value"`` (``[*batch, actions]``). Writes their largest absolute
        error into its input as ``"td_error"`` (``[*batch]``). Returns ``"loss_actor"``,
        ``"loss_qvalue"``, ``"loss_alpha"``, ``"alpha"`` and ``"entropy"``.

    Examples:
        The third action is illegal, and the others are equally likely, so :math:`H = \log 2`. The
        critics are :math:`s` and :math:`s^2`.

        >>> import math, torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import MaskedCategorical, ProbabilisticActor, SafeModule
        >>> from torchrl_modules_ref.objectives import DiscreteSACLoss
        >>> network = SafeModule(lambda s: (0 * s, s < 9), ["observation"], ["logits", "mask"])
        >>> actor = ProbabilisticActor(
        ...     network, ["logits", "mask"], distribution_class=MaskedCategorical
        ... )
        >>> critics = [
        ...     SafeModule(f, ["observation"], ["action_value"]) for f in (torch.clone, torch.square)
        ... ]
        >>> loss = DiscreteSACLoss(
        ...     actor, critics, action_space="categorical", num_actions=3, alpha_init=0.5,
        ...     loss_function="l1",
        ... )
        >>> data = TensorDict(observation=torch.tensor([0.5, 3.0, 9.0], requires_grad=True), action=1)
        >>> data["next"] = {"observation": [2.0, 4.0, 9.0], "reward": [1.0], "done": [False]}
        >>> out = loss.make_value_estimator(gamma=0.25)(data)
        >>> y = 1 + 0.25 * ((2 + 4) / 2 + 0.5 * math.log(2))
        >>> round(out["loss_qvalue"].item(), 3), round(abs(3 - y) + abs(3**2 - y), 3)
        (8.327, 8.327)
        >>> round(out["loss_actor"].item(), 3), round(-(0.5**2 + 3) / 2 - 0.5 * math.log(2), 3)
        (-1.972, -1.972)
        >>> round(loss.target_entropy.item(), 3), round(0.98 * math.log(3), 3)
        (1.077, 1.077)
        >>> loss.actor_loss(data)[1]  # -H, without a gradient
        {'log_prob': tensor(-0.6931)}
    """

    default_keys = SOFT_KEYS(value="state_value", action_value="action_value", log_prob="log_prob")
    SUPPORTED_VALUE_ESTIMATORS = TD_ESTIMATORS

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        action_space: str | TensorSpec | None = None,
        num_actions: int | None = None,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        fixed_alpha: bool = False,
        target_entropy_weight: float = 0.98,
        target_entropy: float | str = "auto",
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
        skip_done_states: bool = False,
        deactivate_vmap: bool = False,
        use_prioritized_weights: bool | str = "auto",
        scalar_output_mode: str | None = None,
    ) -> None:
        super().__init__()
        check_probabilistic(actor_network, self)
        self._configure(reduction, use_prioritized_weights, loss_function, scalar_output_mode)
        spec: Any = getattr(actor_network, "spec", None)
        if isinstance(action_space, TensorSpec):
            spec, action_space = action_space, None
        if isinstance(spec, Composite):
            spec = next((x for x in spec.values(True, True) if x is not None), None)
        if action_space is None and spec is None:
            action_space = "one_hot"
        self.action_space = action_space_of(action_space, None if action_space else spec)
        check_choice("action_space", self.action_space, ("categorical", "one_hot"))
        if num_actions is not None:
            check_positive_int("num_actions", num_actions)
        self.num_actions = num_actions or getattr(spec, "n", None)
        if target_entropy == "auto":
            if self.num_actions is None:
                raise ValueError(
                    "target_entropy='auto' needs num_actions, or an actor with a spec."
                )
            target_entropy = target_entropy_weight * math.log(self.num_actions)
        self.num_qvalue_nets = num_qvalue_nets
        self._add_network("actor_network", actor_network)
        self._add_network(
            "qvalue_network", qvalue_network, delay_qvalue, separate_losses, num_qvalue_nets
        )
        self._add_temperature(alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy)
        self._declare_outputs(TERMS, SCALARS)
        self.make_value_estimator()

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        return self._step_keys()

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes every term, and writes the priorities into ``tensordict``."""
        steps = tensordict.copy()
        put(steps, VALUES, self._action_values(tensordict).movedim(0, steps.ndim))
        terms = gather_terms(self, tensordict, self.qvalue_loss(steps), self.actor_loss(steps))
        return self._outputs(terms, tensordict)

    def actor_loss(self, tensordict: TensorDictBase) -> Part:
        """Returns the actor's loss, and the expected ``"log_prob"`` for :meth:`alpha_loss`."""
        policy = distribution(self.actor_network, tensordict, self)
        with torch.no_grad():
            q = self._action_values(tensordict).detach()
        value, log_prob = self._soft_value(policy, q)
        return self._reduce(-value, tensordict), {"log_prob": log_prob.detach()}

    def qvalue_loss(self, tensordict: TensorDictBase) -> Part:
        """Returns the critics' loss, and ``"td_error"``."""
        keys = self.tensor_keys
        with torch.no_grad():
            states = self._next_states(tensordict)
            policy = distribution(self.actor_network, states, self, at_next=True)
            q = self._values("qvalue_network", states, keys.action_value, target=True, at_next=True)
            next_value, _ = self._soft_value(policy, q)
        action, values = require(tensordict, keys.action, self), self._action_values(tensordict)
        q = torch.stack([value_of(action, x, self.action_space, keys.action) for x in values])
        return fit_critics(self, tensordict, q, next_value.unsqueeze(-1))

    def _action_values(self, tensordict: TensorDictBase) -> Tensor:
        known: Any = look_up(tensordict, VALUES)
        if known is not None:
            return known.movedim(tensordict.ndim, 0)
        return self._values("qvalue_network", tensordict, self.tensor_keys.action_value)

    def _soft_value(self, policy: Any, q: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the expectations of min Q − α log π and of log π."""
        logits, q = getattr(policy, "logits", None), q.amin(0)
        if not isinstance(logits, Tensor):
            raise TypeError(
                f"DiscreteSACLoss needs a categorical distribution, but the actor's is a "
                f"{type(policy).__name__}. For continuous actions, use SACLoss."
            )
        check_same_shape("logits", logits, self.tensor_keys.action_value, q)
        if self.num_actions not in (None, q.shape[-1]):
            raise ValueError(
                f"num_actions={self.num_actions}, but the actor has {q.shape[-1]} logits."
            )
        probs = logits.exp()
        impossible = probs == 0  # where the logit is −inf, and the value may be
        log_prob = (probs * logits.masked_fill(impossible, 0)).sum(-1)
        return (probs * q.masked_fill(impossible, 0)).sum(-1) - self.alpha * log_prob, log_prob
