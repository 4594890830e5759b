"""Conservative Q-learning, for continuous actions."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution

from torchrl_modules_ref.data import TensorSpec
from torchrl_modules_ref.functional import (
    bellman_loss,
    conservative_gap,
    lagrangian_penalty,
    soft_policy_loss,
    soft_value,
)
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.tempered import TemperedLoss
from torchrl_modules_ref.objectives.toolkit import (
    Action,
    Key,
    Networks,
    NetworkView,
    Part,
    ReplayKeys,
    States,
    Step,
    UniformActions,
    aligned,
    check_positive_int,
    log_prob,
    offer,
    takes_tensors,
)

MAX_ALPHA_PRIME = 1e6
Draws: TypeAlias = tuple[dict[Key, Tensor], Tensor]  # actions by key, and their log-densities


class CQLLoss(TemperedLoss):
    r"""Conservative Q-learning (Kumar et al., 2020): SAC that distrusts actions outside its data.

    For each of two critics, the gap :math:`G_i` compares its soft maximum with its value of the
    stored action. The :math:`a_j` are ``num_random`` draws from each of three densities :math:`q`:
    the uniform one, :math:`\pi(\cdot \mid s)` and :math:`\pi(\cdot \mid s')`. A terminated step has
    no :math:`s'`, and counts the draws at :math:`s` twice.

    .. math::

        G_i &= w \Big(T \log \sum_j \frac{e^{Q_i(s, a_j) / T}}{q(a_j)} - Q_i(s, a)\Big),
        \qquad L_\text{CQL} = G_1 + G_2 \\
        L_Q &= \sum_i \ell\big(Q_i(s, a),\; r + \gamma \min_k Q'_k(s', a')\big), \qquad
        L_\text{BC} = \alpha \log \pi(\tilde a \mid s) - \log \pi(a \mid s)

    :math:`a'` and :math:`\tilde a` come from the policy. The actor's and the temperature's losses
    are those of :class:`SACLoss`. :math:`L_\text{BC}` can stand in for the actor's as a warm-up.
    :meth:`~LossModule.total` leaves it out unless ``trained_terms`` names it.
    The Lagrangian version learns a multiplier :math:`\alpha' \le 10^6` that holds the gap at τ:

    .. math::

        L_\text{CQL} = \alpha' \sum_i (G_i - \tau), \qquad
        L_{\alpha'} = -\tfrac12 \alpha' \sum_i (G_i - \tau)

    A trunk that the critics share with the actor learns from the actor's terms only.

    Args:
        actor_network: A probabilistic actor whose samples are differentiable.
        qvalue_network: A critic of a state and an action, a list of two, or a function that
            builds one.
        loss_function: The distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        alpha_init: The first entropy temperature α.
        min_alpha: Its lower bound.
        max_alpha: Its upper bound.
        action_spec: Bounds the uniform actions, which otherwise span the policy's. Defaults to the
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
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps the metrics that are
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
        >>> gaps = [0.5 * (8 * (q(3, a) / 8 - log_q).logsumexp(0) - q(3, 2))
        ...         for q in (torch.add, torch.mul)]
        >>> print(f"{out['loss_cql']:.2f} {sum(gaps) - 2 * 2:.2f}")
        34.03 34.03

        The gaps are above τ = 2, so the multiplier rises. Only its own loss reaches it.

        >>> print(f"{torch.autograd.grad(out['loss_alpha_prime'], loss.log_alpha_prime)[0]:.2f}")
        -17.01
        >>> torch.autograd.grad(out["loss_cql"], loss.log_alpha_prime, allow_unused=True)
        (None,)

        Nothing that the loss writes has a gradient.

        >>> data["td_error"], data["pred_q1"], data["pred_q2"], out["entropy"]
        (tensor(9.), tensor([5.]), tensor([6.]), tensor(3.))
        >>> data.select("cql_q1_loss", "cql_q2_loss").requires_grad, loss.actor_loss(data)[1]
        (False, {'_log_prob': tensor(-3.)})
    """

    @dataclass
    class default_keys(ReplayKeys):
        value: Key = "state_value"
        state_action_value: Key = "state_action_value"
        log_prob: Key = "_log_prob"
        pred_q1: Key = "pred_q1"
        pred_q2: Key = "pred_q2"
        cql_q1_loss: Key = "cql_q1_loss"
        cql_q2_loss: Key = "cql_q2_loss"

    tensor_keys: default_keys
    SUPPORTED_VALUE_ESTIMATORS = LossModule.TD_ESTIMATORS
    temperature: Tensor
    min_q_weight: Tensor
    target_action_gap: Tensor

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Networks,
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
        if not (0 < temperature < math.inf and 0 <= min_q_weight < math.inf):
            raise ValueError(
                f"Needs temperature > 0 and min_q_weight >= 0, got {temperature} and {min_q_weight}."
            )
        self.configure(reduction, use_prioritized_weights, loss_function, scalar_output_mode)
        self.num_qvalue_nets, self.num_random = 2, check_positive_int("num_random", num_random)
        self.max_q_backup, self.deterministic_backup = max_q_backup, deterministic_backup
        self.delay_actor, self.delay_qvalue = delay_actor, delay_qvalue
        self.with_lagrange = with_lagrange
        self.actor = self.add_network(
            "actor_network", actor_network, target=delay_actor, stochastic=True
        )
        self.critics = self.add_network(
            "qvalue_network",
            qvalue_network,
            "state_action_value",
            count=2,
            target=delay_qvalue,
            actor=self.actor,
            separate=True,
        )
        self.add_temperature(
            alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec
        )
        spec = getattr(actor_network, "spec", None) if action_spec is None else action_spec
        self._uniform = UniformActions(spec, self.weights_device)
        self.register_coeff_buffer("temperature", temperature)
        self.register_coeff_buffer("min_q_weight", min_q_weight)
        if with_lagrange:
            self.register_coeff_buffer("target_action_gap", lagrange_thresh)
            self.log_alpha_prime = nn.Parameter(torch.zeros((), device=self.weights_device))
        keys = ["loss_actor", "loss_actor_bc", "loss_qvalue", "loss_cql", "loss_alpha"]
        keys += ["alpha", "entropy", *["loss_alpha_prime"] * with_lagrange]
        self.declare_outputs(keys, untrained=["loss_actor_bc"])
        self.make_value_estimator()

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes every term, and writes the priorities into ``tensordict``."""
        step = Step(self, tensordict)
        q_of = self._q_of(self.critics, step)
        q, next_policy = q_of(None), self.actor.target.policy(step.next)
        loss_qvalue, errors = offer(self.q_loss, tensordict, q=q, next_policy=next_policy)
        policy = self.actor.policy(step)
        drawn = self.draw(policy)
        loss_actor, metrics = offer(self.actor_loss, tensordict, drawn=drawn)
        loss_actor_bc, _ = offer(self.actor_bc_loss, tensordict, policy=policy, drawn=drawn)
        loss_cql, _ = offer(
            self.cql_loss, tensordict, q_of=q_of, q=q, policies=(policy, next_policy)
        )
        terms = {
            "loss_actor": loss_actor,
            "loss_actor_bc": loss_actor_bc,
            "loss_qvalue": loss_qvalue,
            "loss_cql": loss_cql,
            "loss_alpha": self.alpha_loss(metrics, tensordict)[0],
            "alpha": self.alpha,
            "entropy": -step.average(metrics[self.tensor_keys.log_prob]),
        }
        if self.with_lagrange:
            terms["loss_alpha_prime"], _ = self.alpha_prime_loss(tensordict)
        step.write(self.tensor_keys.priority, errors["td_error"].amax(0))
        return self.pack(terms, step)

    def compute_target(
        self, tensordict: TensorDictBase, *, next_policy: Distribution | None = None
    ) -> Tensor:
        """Returns the critics' target, of shape ``[*batch]``."""
        step = Step(self, tensordict)
        policy = next_policy or self.actor.target.policy(step.next)
        action, log_pi = self.draw(policy)
        if self.max_q_backup:
            actions, _ = self._draws(step, policy)
            q, alpha = self._q_of(self.critics.target, step.next)(actions).amax(1), None
        else:
            q = self.critics.target(step.next, action)
            alpha = None if self.deterministic_backup else self.alpha
        return step.td_target(q.amin(0) if alpha is None else soft_value(q, log_pi, alpha))

    def q_loss(
        self,
        tensordict: TensorDictBase,
        *,
        q: Tensor | None = None,
        next_policy: Distribution | None = None,
    ) -> Part:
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
        step, keys = Step(self, tensordict), self.tensor_keys
        q = self.critics(step) if q is None else q
        y = offer(self.compute_target, tensordict, next_policy=next_policy)
        loss = step.reduce(bellman_loss(q, y, self.loss_function))
        step.write(keys.pred_q1, q[0].unsqueeze(-1))
        step.write(keys.pred_q2, q[1].unsqueeze(-1))
        return loss, {"td_error": (q - y).detach().square()}

    def cql_loss(
        self,
        tensordict: TensorDictBase,
        *,
        q_of: Callable[[Action | None], Tensor] | None = None,
        q: Tensor | None = None,
        policies: tuple[Distribution, Distribution] | None = None,
    ) -> Part:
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
        step, keys = Step(self, tensordict), self.tensor_keys
        q_of = q_of or self._q_of(self.critics, step)
        q = q_of(None) if q is None else q
        actions, log_q = self._proposals(step, policies)
        pairs = zip(q_of(actions), q, strict=True)
        gaps = torch.stack(
            [conservative_gap(drawn, log_q, data, self.temperature) for drawn, data in pairs]
        )
        gaps = self.min_q_weight * gaps
        step.write(keys.cql_q1_loss, gaps[0])
        step.write(keys.cql_q2_loss, gaps[1])
        return step.reduce(self._lagrangian(gaps)[0] if self.with_lagrange else gaps.sum(0)), {}

    def actor_loss(
        self, tensordict: TensorDictBase, *, drawn: tuple[Action, Tensor] | None = None
    ) -> tuple[Tensor, dict[Key, Tensor]]:
        """Returns the actor's loss, and the log-probabilities for :meth:`alpha_loss`."""
        step = Step(self, tensordict)
        action, log_pi = drawn or self.draw(self.actor.policy(step))
        loss = step.reduce(-soft_value(self.critics.frozen(step, action), log_pi, self.alpha))
        return loss, {self.tensor_keys.log_prob: log_pi.detach()}

    def actor_bc_loss(
        self,
        tensordict: TensorDictBase,
        *,
        policy: Distribution | None = None,
        drawn: tuple[Action, Tensor] | None = None,
    ) -> Part:
        """Returns the cloning loss, and the stored actions' mean ``"bc_log_prob"``."""
        step = Step(self, tensordict)
        policy = policy or self.actor.policy(step)
        (_, log_pi), stored = drawn or self.draw(policy), log_prob(policy, step)
        loss = step.reduce(soft_policy_loss(stored, log_pi, self.alpha))
        return loss, {"bc_log_prob": step.average(stored)}

    def alpha_prime_loss(self, tensordict: TensorDictBase) -> Part:
        """Returns the multiplier's loss, from the gaps that :meth:`cql_loss` wrote."""
        if not self.with_lagrange:
            raise RuntimeError("There is no multiplier to learn. Pass with_lagrange=True.")
        step, keys = Step(self, tensordict), self.tensor_keys
        gaps = [
            step.read(key, "Call cql_loss() first.") for key in (keys.cql_q1_loss, keys.cql_q2_loss)
        ]
        return step.reduce(self._lagrangian(torch.stack(gaps))[1]), {}

    def alpha_loss(  # type: ignore[override]
        self,
        tensordict: TensorDictBase | Mapping[Key, Tensor],
        mask_tensordict: TensorDictBase | None = None,
    ) -> Part:
        """Returns the temperature's loss, and an empty dictionary.

        Args:
            tensordict: The log-probabilities that :meth:`actor_loss` returned.
            mask_tensordict: The batch, for its padding mask and its priority weights.
        """
        losses = super().alpha_loss(tensordict[self.tensor_keys.log_prob])
        if mask_tensordict is None:
            mask_tensordict = tensordict if isinstance(tensordict, TensorDictBase) else TensorDict()
        return Step(self, mask_tensordict).reduce(losses), {}

    def _lagrangian(self, gaps: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():  # in place, or the multiplier could never come down from its bound
            self.log_alpha_prime.clamp_(max=math.log(MAX_ALPHA_PRIME))
        return lagrangian_penalty(gaps, self.log_alpha_prime.exp(), self.target_action_gap)

    def _q_of(self, critics: NetworkView, states: States) -> Callable[[Action | None], Tensor]:
        return critics.at(states, [*self.action_keys, *self.actor.out_keys])

    def _draws(self, step: Step, policy: Distribution) -> Draws:
        actions = policy.rsample((self.num_random,))
        return step.parts_of(actions), log_prob(policy, actions)

    @torch.no_grad()
    def _proposals(self, step: Step, policies: tuple[Distribution, Distribution] | None) -> Draws:
        """Draws from π(· | s), from π(· | s') and uniformly. After a termination there is no s'."""
        now, later = policies or (self.actor.policy(step), self.actor.target.policy(step.next))
        (here, log_here), (there, log_there) = self._draws(step, now), self._draws(step, later)
        anywhere, log_anywhere = self._uniform(here, log_here, step.data.ndim, now)

        def joined(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
            if (ended := step.terminated) is not None:
                second = first.where(aligned("terminated", ended, first[0], shared=True), second)
            return torch.cat([first, second, third])

        actions = {key: joined(here[key], there[key], anywhere[key]) for key in here}
        return actions, joined(log_here, log_there, log_anywhere)
