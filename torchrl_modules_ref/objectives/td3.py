"""Twin delayed deep deterministic policy gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref._core.compat.entries import put, store, unbatched
from torchrl_modules_ref.data import Bounded, Composite, TensorSpec
from torchrl_modules_ref.objectives._actions import one_each
from torchrl_modules_ref.objectives._calls import takes_tensors
from torchrl_modules_ref.objectives._deterministic import CRITIC_KEYS, acted, critic_target
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.value.choice import TD_ESTIMATORS

Term = tuple[Tensor, dict[str, Tensor]]  # a loss, and its figures for the logs


class TD3Loss(LossModule):
    r"""Twin delayed DDPG (Fujimoto et al., 2018).

    With the actor :math:`\mu`, the critics :math:`Q_i`, and primes for their targets:

    .. math::

        a' &= \operatorname{clip}\big(\mu'(s') + \operatorname{clip}(\sigma \epsilon, -c, c),\;
        a_\text{min}, a_\text{max}\big), \qquad \epsilon \sim \mathcal N(0, I) \\
        L_Q &= \sum_i \ell\big(Q_i(s, a),\; r + \gamma \min_j Q'_j(s', a')\big), \qquad
        L_\mu = -Q_1\big(s, \mu(s)\big)

    Each element of each action gets its own noise. To delay the actor's updates, call
    :meth:`value_loss` at every step and :meth:`actor_loss` less often.

    Args:
        actor_network: A policy whose actions are differentiable.
        qvalue_network: A critic of a state and an action, or a list of them.
        action_spec: A bounded spec of the action, or a composite that holds it.
        bounds: The lowest and the highest action. Give these or ``action_spec``.
        num_qvalue_nets: The number of critics.
        policy_noise: The deviation :math:`\sigma` of the target's noise, in the action's units.
        noise_clip: Its limit :math:`c`, in the same units.
        loss_function: The critics' distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        delay_actor: Whether to keep a target actor.
        delay_qvalue: Whether to keep target critics.
        separate_losses: Whether only the actor's loss trains a trunk that the networks share.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        deactivate_vmap: A speed hint without effect: the critics are called directly.
        use_prioritized_weights: Whether to weigh by ``"priority_weight"``. ``"auto"``: if present.

    Keys:
        Reads the networks' inputs and ``"action"``, and under ``"next"`` the inputs, ``"reward"``,
        ``"done"`` and ``"terminated"`` (``[*batch, 1]``). Writes the critics' largest squared error
        into its input as ``"td_error"`` (``[*batch]``). Returns ``"loss_actor"`` and
        ``"loss_qvalue"``, and for the logs ``"pred_value"`` and ``"state_action_value_actor"``
        (``[critics, *batch]``), ``"next_state_value"`` and ``"target_value"`` (``[*batch]``).

    Examples:
        Here :math:`\mu(s) = s`, and the critics are :math:`s a` and :math:`s + a`. Without noise,
        the next action is 4, clipped to 3.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import Actor, ValueOperator
        >>> from torchrl_modules_ref.objectives import TD3Loss
        >>> critics = [ValueOperator(f, ["observation", "action"]) for f in (torch.mul, torch.add)]
        >>> actor = Actor(torch.clone)
        >>> loss = TD3Loss(actor, critics, bounds=(-3, 3), policy_noise=0, loss_function="l2")
        >>> data = TensorDict(observation=torch.tensor([3.0], requires_grad=True), action=[2.0])
        >>> data["next"] = {"observation": [4.0], "reward": [1.0], "done": [False]}
        >>> out = loss.make_value_estimator(gamma=0.25)(data)
        >>> y = 1 + 0.25 * min(4 * 3, 4 + 3)
        >>> out["loss_qvalue"].item(), (3 * 2 - y) ** 2 + (3 + 2 - y) ** 2
        (15.625, 15.625)
        >>> data["td_error"], (3 * 2 - y) ** 2, out["pred_value"]  # without gradients
        (tensor(10.5625), 10.5625, tensor([6., 5.]))

        The actor follows the first critic, even where that is not the lower one.

        >>> out["loss_actor"].item(), out["state_action_value_actor"]
        (-9.0, tensor([9., 6.]))

        With room to move, the next action is 4 plus noise of deviation 0.2, cut off at ±0.5.

        >>> loss = TD3Loss(actor, critics, bounds=(-9, 9))
        >>> noise = loss(data.expand(10_000))["next_state_value"] - (4 + 4)
        >>> round(noise.std().item(), 1), noise.min().item(), noise.max().item()
        (0.2, -0.5, 0.5)
    """

    default_keys = CRITIC_KEYS(action="action")
    SUPPORTED_VALUE_ESTIMATORS = TD_ESTIMATORS

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        action_spec: TensorSpec | None = None,
        bounds: tuple[float | Tensor, float | Tensor] | None = None,
        num_qvalue_nets: int = 2,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
        loss_function: str = "smooth_l1",
        delay_actor: bool = True,
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__()
        self._configure(reduction, use_prioritized_weights, loss_function)
        self.num_qvalue_nets = num_qvalue_nets
        self.delay_actor, self.delay_qvalue = delay_actor, delay_qvalue
        self._add_network("actor_network", actor_network, delay_actor)
        self._add_network(
            "qvalue_network", qvalue_network, delay_qvalue, separate_losses, num_qvalue_nets
        )
        low, high = _limits(action_spec, bounds)
        self.register_buffer("min_action", low.to(self._device(), copy=True))
        self.register_buffer("max_action", high.to(self._device(), copy=True))
        self._add_scale("policy_noise", policy_noise)
        self._add_scale("noise_clip", noise_clip)
        figures = ["pred_value", "state_action_value_actor", "next_state_value", "target_value"]
        self.out_keys = ["loss_actor", "loss_qvalue", *figures]
        self.make_value_estimator()

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        return self._step_keys()

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes both terms, and writes the priorities into ``tensordict``."""
        return self._joined(self.value_loss(tensordict), self.actor_loss(tensordict), tensordict)

    def actor_loss(self, tensordict: TensorDictBase) -> Term:
        """Returns the actor's loss, and ``"state_action_value_actor"``."""
        states = acted(self, tensordict, [self.tensor_keys.action])
        q = self._actor_values(states, slice(1))
        values = q.detach()
        if self.num_qvalue_nets > 1:
            with torch.no_grad():
                values = torch.cat([values, self._actor_values(states, slice(1, None))])
        return self._reduce(-q[0], tensordict), {"state_action_value_actor": values}

    def value_loss(self, tensordict: TensorDictBase) -> Term:
        """Returns the critics' loss and their figures, with ``"td_error"`` for each critic."""
        keys, key = self.tensor_keys, self.tensor_keys.state_action_value
        with torch.no_grad():
            states = acted(self, self._next_states(tensordict), [keys.action], at_next=True)
            put(states, keys.action, self._smoothed(states.get(keys.action)))
            later = self._values("qvalue_network", states, key, target=True, at_next=True).amin(0)
            target = critic_target(self, tensordict, later)
        q = one_each(key, self._values("qvalue_network", tensordict, key), target)
        loss = self._reduce(self._distance(q, target.expand_as(q)).sum(0), tensordict)
        return loss, {
            "td_error": (q.detach() - target).square(),
            "pred_value": q.detach(),
            "next_state_value": later.squeeze(-1),
            "target_value": target,
        }

    def _smoothed(self, action: Tensor) -> Tensor:
        low, high = self.min_action, self.max_action
        sizes = zip(reversed(low.shape), reversed(action.shape), strict=False)
        if low.ndim > action.ndim or any(n != 1 and n != size for n, size in sizes):
            raise ValueError(
                f"{self.tensor_keys.action!r} has shape {list(action.shape)}, but its bounds have "
                f"shape {list(low.shape)}. Pass the bounds or the action_spec of one environment."
            )
        noise = (self.policy_noise * torch.randn_like(action)).clamp(
            -self.noise_clip, self.noise_clip
        )
        return (action + noise).clamp(low, high).to(action.dtype)

    def _actor_values(self, states: TensorDictBase, critics: slice) -> Tensor:
        key = self.tensor_keys.state_action_value
        return self._values("qvalue_network", states, key, held_out=True, only=critics).squeeze(-1)

    def _joined(self, critics: Term, actor: Term, tensordict: TensorDictBase) -> TensorDictBase:
        terms = {"loss_actor": actor[0], "loss_qvalue": critics[0], **actor[1], **critics[1]}
        store(tensordict, self.tensor_keys.priority, terms.pop("td_error").amax(0))
        return unbatched(terms)

    def _add_scale(self, name: str, value: float) -> None:
        if not value >= 0:
            raise ValueError(f"{name} must be at least 0, got {value}.")
        self._register_coefficient(name, value, self._device())


def _limits(spec: Any, bounds: Any) -> tuple[Tensor, Tensor]:
    """Returns the lowest and the highest action, in one shape."""
    if (spec is None) == (bounds is None):
        raise ValueError("Give either action_spec or bounds, to keep the noisy actions within.")
    if spec is not None:
        first: tuple[int, ...] = ()
        if isinstance(spec, Composite):  # its own shape is that of a batch of environments
            leaves, first = list(spec.values(True, True)), (0,) * spec.ndim
            spec = leaves[0] if len(leaves) == 1 else spec.get("action", spec)
        if not isinstance(spec, Bounded):
            raise TypeError(f"action_spec must be Bounded, got {spec}. Pass bounds instead.")
        return spec.low[first], spec.high[first]
    limits = [1.0 * torch.as_tensor(x).detach() for x in bounds]
    if len(limits) != 2 or not (limits[0] <= limits[1]).all():
        raise ValueError(f"bounds must be a pair (low, high) with low <= high, got {bounds}.")
    low, high = torch.broadcast_tensors(*limits)
    return low, high
