"""Conservative Q-learning, for continuous actions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import check_positive_int, require
from torchrl_modules_ref._core.keys import STEP_KEYS
from torchrl_modules_ref.data import TensorSpec
from torchrl_modules_ref.objectives._actions import check_probabilistic, one_each, with_action
from torchrl_modules_ref.objectives._calls import takes_tensors
from torchrl_modules_ref.objectives._candidates import (
    UniformActions,
    from_policy,
    on_fixed_trunk,
    values_of,
)
from torchrl_modules_ref.objectives._evaluation import distribution, evaluate
from torchrl_modules_ref.objectives._imitation import log_likelihood
from torchrl_modules_ref.objectives._once import once
from torchrl_modules_ref.objectives._temperature import TemperedLoss
from torchrl_modules_ref.objectives.value.choice import TD_ESTIMATORS

MAX_ALPHA_PRIME = 1e6


class CQLLoss(TemperedLoss):
    r"""Conservative Q-learning (Kumar et al., 2020): SAC that distrusts actions outside its data.

    For each of two critics, the gap :math:`G_i` compares its soft maximum with its value of the
    stored action. The :math:`a_j` are ``num_random`` draws from each of three densities :math:`q`:
    the uniform one, :math:`\pi(\cdot \mid s)` and :math:`\pi(\cdot \mid s')`.

    .. math::

        G_i &= w \Big(T \log \sum_j \exp \frac{Q_i(s, a_j) - \log q(a_j)}{T} - Q_i(s, a)\Big),
        \qquad L_\text{CQL} = G_1 + G_2 \\
        L_Q &= \sum_i \ell\big(Q_i(s, a),\; r + \gamma \min_k Q'_k(s', a')\big), \qquad
        L_\text{BC} = \alpha \log \pi(\tilde a \mid s) - \log \pi(a \mid s)

    :math:`a'` and :math:`\tilde a` come from the policy. The actor's and the temperature's losses
    are those of :class:`SACLoss`. :math:`L_\text{BC}` can stand in for the actor's as a warm-up.
    The Lagrangian version learns a multiplier :math:`\alpha' \le 10^6` that holds the gap at τ:

    .. math::

        L_\text{CQL} = \alpha' \sum_i (G_i - \tau), \qquad
        L_{\alpha'} = -\tfrac12 \alpha' \sum_i (G_i - \tau)

    A trunk that the critics share with the actor learns from the actor's terms only.

    Args:
        actor_network: A probabilistic actor whose samples are differentiable.
        qvalue_network: A critic of a state and an action, or a list of two.
        loss_function: The distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        alpha_init: The first entropy temperature α.
        min_alpha: Its lower bound.
        max_alpha: Its upper bound.
        action_spec: Bounds the uniform actions, which otherwise lie within ±1. Defaults to the
            actor's.
        fixed_alpha: Whether to keep α as it is.
        target_entropy: The entropy to aim for. ``"auto"`` is minus the size of one agent's action.
        delay_actor: Whether :math:`a'` comes from a target actor.
        delay_qvalue: Whether to keep the target critics :math:`Q'`.
        temperature: :math:`T`.
        min_q_weight: :math:`w`.
        max_q_backup: Whether each target critic takes its best of ``num_random`` actions :math:`a'`.
        deterministic_backup: Whether to leave :math:`-\alpha \log \pi(a' \mid s')` out of the
            target, as ``max_q_backup`` always does.
        num_random: The number of draws from each density.
        with_lagrange: Whether to learn :math:`\alpha'`.
        lagrange_thresh: τ, kept as ``target_action_gap``.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        deactivate_vmap: A speed hint without effect: the critics are called directly.
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps the figures that are
            single numbers, as non-tensor entries. Otherwise they are left out.
        use_prioritized_weights: Whether to weigh by ``"priority_weight"``. ``"auto"``: if present.

    Keys:
        Reads the networks' inputs and ``"action"``, and under ``"next"`` the inputs, ``"reward"``,
        ``"done"`` and ``"terminated"`` (``[*batch, 1]``). Writes into its input, without gradients:
        the larger squared error as ``"td_error"``, the gaps as ``"cql_q1_loss"`` and
        ``"cql_q2_loss"`` (all ``[*batch]``), and the values as ``"pred_q1"`` and ``"pred_q2"``
        (``[*batch, 1]``). Returns ``"loss_actor"``, ``"loss_actor_bc"``, ``"loss_qvalue"``,
        ``"loss_cql"``, ``"loss_alpha"``, ``"alpha"``, ``"entropy"`` and, in the Lagrangian version,
        ``"loss_alpha_prime"``.

    Examples:
        The policy always draws :math:`a = s`, and :math:`\log \pi(a \mid s) = -a`. The critics are
        :math:`s + a` and :math:`s a`. The spec is so narrow that every uniform action is about 1.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.data import Bounded
        >>> from torchrl_modules_ref.modules import Delta, ProbabilisticActor, SafeModule, ValueOperator
        >>> from torchrl_modules_ref.objectives import CQLLoss
        >>> class Sure(Delta):
        ...     def log_prob(self, action):
        ...         return -action.sum(-1)
        >>> network = SafeModule(torch.clone, ["observation"], ["param"])
        >>> actor = ProbabilisticActor(network, ["param"], distribution_class=Sure)
        >>> critics = [ValueOperator(f, ["observation", "action"]) for f in (torch.add, torch.mul)]
        >>> spec = Bounded(1, 1 + 2**-16, (1,))
        >>> loss = CQLLoss(actor, critics, loss_function="l2", alpha_init=0.5, action_spec=spec,
        ...                temperature=8.0, min_q_weight=0.5, num_random=1,
        ...                with_lagrange=True, lagrange_thresh=2.0)
        >>> data = TensorDict(observation=torch.tensor([3.0], requires_grad=True), action=[2.0])
        >>> data["next"] = {"observation": [4.0], "reward": [1.0], "done": [False]}
        >>> out = loss.make_value_estimator(gamma=0.25)(data)
        >>> y = 1 + 0.25 * min(4 + 4, 4 * 4)
        >>> out["loss_qvalue"].item(), (3 + 2 - y) ** 2 + (3 * 2 - y) ** 2
        (13.0, 13.0)
        >>> out["loss_actor"].item(), 0.5 * -3 - min(3 + 3, 3 * 3)
        (-7.5, -7.5)
        >>> out["loss_actor_bc"].item(), 0.5 * -3 + 2
        (0.5, 0.5)
        >>> a, log_q = torch.tensor([1, 3, 4]), torch.tensor([16 * 0.693147, -3, -4])
        >>> gaps = [0.5 * (8 * ((q(3, a) - log_q) / 8).logsumexp(0) - q(3, 2))
        ...         for q in (torch.add, torch.mul)]
        >>> print(f"{out['loss_cql']:.2f} {sum(gaps) - 2 * 2:.2f}")
        8.55 8.55

        The gaps are above τ = 2, so the multiplier rises. Only its own loss reaches it.

        >>> print(f"{torch.autograd.grad(out['loss_alpha_prime'], loss.log_alpha_prime)[0]:.2f}")
        -4.27
        >>> torch.autograd.grad(out["loss_cql"], loss.log_alpha_prime, allow_unused=True)
        (None,)

        Nothing that the loss writes has a gradient.

        >>> data["td_error"], data["pred_q1"], data["pred_q2"], out["entropy"]
        (tensor(9.), tensor([5.]), tensor([6.]), tensor(3.))
        >>> data.select("cql_q1_loss", "cql_q2_loss").requires_grad, loss.actor_loss(data)[1]
        (False, {'_log_prob': tensor(-3.)})
    """

    default_keys = STEP_KEYS(
        action="action",
        value="state_value",
        state_action_value="state_action_value",
        log_prob="_log_prob",
        pred_q1="pred_q1",
        pred_q2="pred_q2",
        cql_q1_loss="cql_q1_loss",
        cql_q2_loss="cql_q2_loss",
        priority="td_error",
        priority_weight="priority_weight",
    )
    SUPPORTED_VALUE_ESTIMATORS = TD_ESTIMATORS

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        temperature: float = 1.0,
        min_q_weight: float = 1.0,
        max_q_backup: bool = False,
        deterministic_backup: bool = True,
        num_random: int = 10,
        with_lagrange: bool = False,
        lagrange_thresh: float = 0.0,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__()
        check_probabilistic(actor_network, self)
        if not (0 < temperature < math.inf and 0 <= min_q_weight < math.inf):
            raise ValueError(
                f"Needs temperature > 0 and min_q_weight >= 0, got {temperature} and {min_q_weight}."
            )
        self._configure(reduction, use_prioritized_weights, loss_function, scalar_output_mode)
        self.num_qvalue_nets, self.num_random = 2, check_positive_int("num_random", num_random)
        self.max_q_backup, self.deterministic_backup = max_q_backup, deterministic_backup
        self.delay_actor, self.delay_qvalue = delay_actor, delay_qvalue
        self.with_lagrange = with_lagrange
        self._add_network("actor_network", actor_network, delay_actor)
        self._add_network("qvalue_network", qvalue_network, delay_qvalue, count=2)
        self._add_temperature(
            alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec
        )
        device = self._device()
        spec = getattr(actor_network, "spec", None) if action_spec is None else action_spec
        self._uniform = UniformActions(spec, device)
        self._register_coefficient("temperature", temperature, device)
        self._register_coefficient("min_q_weight", min_q_weight, device)
        if with_lagrange:
            self._register_coefficient("target_action_gap", lagrange_thresh, device)
            self.log_alpha_prime = nn.Parameter(torch.zeros((), device=device))
        losses = ["loss_actor", "loss_actor_bc", "loss_qvalue", "loss_cql", "loss_alpha"]
        self._declare_outputs(
            [*losses, "alpha", "entropy", *["loss_alpha_prime"] * with_lagrange],
            ["alpha", "entropy"],
        )
        self.make_value_estimator()

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        return self._step_keys()

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes every term, and writes the priorities into ``tensordict``."""
        loss_qvalue, errors = self.q_loss(tensordict)
        loss_actor, drawn = self.actor_loss(tensordict)
        terms = {
            "loss_actor": loss_actor,
            "loss_actor_bc": self.actor_bc_loss(tensordict)[0],
            "loss_qvalue": loss_qvalue,
            "loss_cql": self.cql_loss(tensordict)[0],
            "loss_alpha": self.alpha_loss(drawn, tensordict)[0],
            "alpha": self.alpha,
            "entropy": -self._average(drawn[self.tensor_keys.log_prob], tensordict),
        }
        if self.with_lagrange:
            terms["loss_alpha_prime"], _ = self.alpha_prime_loss(tensordict)
        tensordict.set(self.tensor_keys.priority, errors["td_error"].amax(0))
        return self._outputs(terms, tensordict)

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[NestedKey, Tensor]]:
        """Returns the actor's loss, and the log-probabilities for :meth:`alpha_loss`."""
        keys, (_, action, log_prob) = self.tensor_keys, self._acting(tensordict)
        states, key = with_action(tensordict, keys.action, action), keys.state_action_value
        q = one_each(key, self._values("qvalue_network", states, key, held_out=True), log_prob)
        loss = self._reduce(self.alpha * log_prob - q.min(0).values, tensordict)
        return loss, {keys.log_prob: log_prob.detach()}

    def actor_bc_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the cloning loss, and the stored actions' mean ``"bc_log_prob"``."""
        policy, _, log_prob = self._acting(tensordict)
        stored = log_likelihood(policy, tensordict, self.tensor_keys.action, self)
        loss = self._reduce(self.alpha * log_prob - stored, tensordict)
        return loss, {"bc_log_prob": self._average(stored, tensordict)}

    def q_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the critics' Bellman loss, and ``"td_error"`` for each critic.

        Examples:
            The other two targets. The policy is uniform between 0 and 2, so the greatest of many
            actions is 2, and the entropy is log 2. The stored action is worth 0.

            >>> import torch
            >>> from tensordict import TensorDict
            >>> from torchrl_modules_ref.modules import ProbabilisticActor, SafeModule, ValueOperator
            >>> from torchrl_modules_ref.objectives import CQLLoss
            >>> def uniform(top):
            ...     return torch.distributions.Independent(torch.distributions.Uniform(0.0, top), 1)
            >>> network = SafeModule(torch.clone, ["observation"], ["top"])
            >>> actor = ProbabilisticActor(network, ["top"], distribution_class=uniform)
            >>> data = TensorDict(observation=[2.0], action=[0.0])
            >>> data["next"] = {"observation": [2.0], "reward": [1.0], "done": [False]}
            >>> def target(critics, **options):
            ...     loss = CQLLoss(actor, critics, alpha_init=0.5, num_random=10_000, **options)
            ...     errors = loss.make_value_estimator(gamma=1).q_loss(data)[1]["td_error"]
            ...     return round(errors[0].sqrt().item(), 2)
            >>> steep = [ValueOperator(torch.tensor(k).mul, ["action"]) for k in (1.0, 3.0)]
            >>> target(steep, max_q_backup=True), 1 + min(1 * 2, 3 * 2)
            (3.0, 3)
            >>> flat = ValueOperator(torch.zeros_like, ["action"])
            >>> target(flat, deterministic_backup=False)  # 1 + 0.5 log 2
            1.35
        """
        keys, (q, _) = self.tensor_keys, self._predictions(tensordict)
        with torch.no_grad():
            next_value = self._next_value(tensordict).unsqueeze(-1)
        target = self._td_target(tensordict, next_value).squeeze(-1)
        tensordict.set(keys.pred_q1, q[0].detach()).set(keys.pred_q2, q[1].detach())
        q = one_each(keys.state_action_value, q, target)
        loss = self._reduce(self._distance(q, target.expand_as(q)).sum(0), tensordict)
        return loss, {"td_error": (q.detach() - target).square()}

    def cql_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the conservative penalty and an empty dictionary, and writes the gaps.

        Examples:
            Each of the three densities estimates the integral of :math:`e^Q` over the actions. Here
            :math:`Q = a_1 + a_2` on a square from 1 to 3, so the integral is :math:`(e^3 - e)^2`.

            >>> import math, torch
            >>> from tensordict import TensorDict
            >>> from torchrl_modules_ref import data, modules, objectives
            >>> network = modules.SafeModule(lambda s: (s, s), ["observation"], ["loc", "scale"])
            >>> actor = modules.ProbabilisticActor(
            ...     network, ["loc", "scale"], spec=data.Bounded(1, 3, (2,)),
            ...     distribution_class=modules.TruncatedNormal,
            ...     distribution_kwargs={"low": 1, "high": 3},
            ... )
            >>> critic = modules.ValueOperator(lambda a: a.sum(-1, keepdim=True), ["action"])
            >>> step = TensorDict(observation=[2.0, 2.0], action=[1.0, 2.0])
            >>> step["next", "observation"] = [3.0, 3.0]
            >>> _ = objectives.CQLLoss(actor, critic, num_random=50_000).cql_loss(step)
            >>> gap = math.log(3 * 50_000 * (math.e**3 - math.e) ** 2) - (1 + 2)
            >>> print(f"{step['cql_q1_loss']:.1f} {gap:.1f}")
            14.6 14.6
        """
        keys, key = self.tensor_keys, self.tensor_keys.state_action_value
        stored, outputs = self._predictions(tensordict)
        with torch.no_grad():
            policies = [self._acting(tensordict)[0], self._next_policy(tensordict)[1]]
            draws = [from_policy(policy, self.num_random, keys.action) for policy in policies]
            draws.append(self._uniform(*draws[0], tensordict.ndim))
            actions = {name: torch.cat([x[name] for x, _ in draws]) for name in draws[0][0]}
            log_q = torch.cat([density for _, density in draws])
        pairs = zip(self._members["qvalue_network"], outputs, strict=True)
        q = [values_of(self._modules[n], tensordict, x, actions, key, self) for n, x in pairs]
        scores = (one_each(key, torch.stack(q), log_q) - log_q) / self.temperature
        gaps = self.min_q_weight * (self.temperature * scores.logsumexp(1) - stored.squeeze(-1))
        tensordict.set(keys.cql_q1_loss, gaps[0].detach()).set(keys.cql_q2_loss, gaps[1].detach())
        if self.with_lagrange:
            gaps = self._alpha_prime().detach() * (gaps - self.target_action_gap)
        return self._reduce(gaps.sum(0), tensordict), {}

    def alpha_prime_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the multiplier's loss, from the gaps that :meth:`cql_loss` wrote."""
        if not self.with_lagrange:
            raise RuntimeError("There is no multiplier to learn. Pass with_lagrange=True.")
        keys = self.tensor_keys.cql_q1_loss, self.tensor_keys.cql_q2_loss
        first, second = (require(tensordict, key, self, "Call cql_loss() first.") for key in keys)
        excess = (first + second) / 2 - self.target_action_gap
        return self._reduce(-self._alpha_prime() * excess, tensordict), {}

    def alpha_loss(  # type: ignore[override]
        self,
        tensordict: TensorDictBase | Mapping[NestedKey, Tensor],
        mask_tensordict: TensorDictBase | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the temperature's loss, and an empty dictionary.

        Args:
            tensordict: The log-probabilities that :meth:`actor_loss` returned.
            mask_tensordict: The batch, for its padding mask and its priority weights.
        """
        losses = super().alpha_loss(tensordict[self.tensor_keys.log_prob])
        if mask_tensordict is None:
            mask_tensordict = tensordict if isinstance(tensordict, TensorDictBase) else TensorDict()
        return self._reduce(losses, mask_tensordict), {}

    def _alpha_prime(self) -> Tensor:
        with torch.no_grad():  # in place, or the multiplier could never come down from its bound
            self.log_alpha_prime.clamp_(max=math.log(MAX_ALPHA_PRIME))
        return self.log_alpha_prime.exp()

    def _acting(self, tensordict: TensorDictBase) -> tuple[Any, Any, Tensor]:
        """Returns π(· | s), an action from it, and its log-probability."""

        def compute() -> Any:
            policy = distribution(self.actor_network, tensordict, self)
            return policy, *self._draw(policy)

        return once(self, "acting", tensordict, compute)

    def _next_policy(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, Any]:
        """Returns s' and π(· | s')."""

        def compute() -> Any:
            states = self._next_states(tensordict)
            return states, distribution(self._target("actor_network"), states, self, at_next=True)

        return once(self, "next policy", require(tensordict, "next", self), compute)

    def _predictions(self, tensordict: TensorDictBase) -> tuple[Tensor, list[TensorDictBase]]:
        """Returns the critics' values of the stored action, and all that each one wrote."""

        def compute() -> Any:
            critics = [self._modules[name] for name in self._members["qvalue_network"]]
            outputs = [
                evaluate(on_fixed_trunk(critic, self), tensordict, self) for critic in critics
            ]
            key = self.tensor_keys.state_action_value
            return torch.stack([require(x, key, self) for x in outputs]), outputs

        return once(self, "predictions", tensordict, compute)

    def _next_value(self, tensordict: TensorDictBase) -> Tensor:
        keys, key = self.tensor_keys, self.tensor_keys.state_action_value
        states, policy = self._next_policy(tensordict)
        action, log_prob = self._draw(policy)
        states = with_action(states, keys.action, action)
        if not self.max_q_backup:
            q = self._values("qvalue_network", states, key, target=True, at_next=True)
            value = one_each(key, q, log_prob).amin(0)
            return value if self.deterministic_backup else value - self.alpha * log_prob
        actions, best = from_policy(policy, self.num_random, keys.action)[0], []
        for critic in map(self._target, self._members["qvalue_network"]):
            outputs = evaluate(critic, states, self, at_next=True)
            best.append(values_of(critic, states, outputs, actions, key, self, True).amax(0))
        return one_each(key, torch.stack(best), log_prob).amin(0)
