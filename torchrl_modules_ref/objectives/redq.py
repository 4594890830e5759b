"""Randomized ensembled double Q-learning."""

from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchrl_modules_ref._core.checks import check_positive_int, require
from torchrl_modules_ref._core.compat.tracing import is_traced
from torchrl_modules_ref.data import TensorSpec
from torchrl_modules_ref.objectives._actions import check_probabilistic, one_each
from torchrl_modules_ref.objectives._calls import takes_tensors
from torchrl_modules_ref.objectives._evaluation import HeldOut, evaluate
from torchrl_modules_ref.objectives._soft import SCALARS, SOFT_KEYS, TERMS, acted, gather_terms
from torchrl_modules_ref.objectives._temperature import TemperedLoss
from torchrl_modules_ref.objectives.value.choice import TD_ESTIMATORS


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
        qvalue_network: A critic of a state and an action, or a list of them.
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
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps the figures that are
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

        The priority is the larger squared error. It and the figures have no gradient.

        >>> data["td_error"], (3 * 2 - y) ** 2
        (tensor(6.8906), 6.890625)
        >>> out["state_action_value_actor"], out["action_log_prob_actor"]
        (tensor([9., 6.]), tensor(-3.))
        >>> sources = [loss.log_alpha, data["observation"]]
        >>> torch.autograd.grad(out["loss_alpha"], sources, allow_unused=True)
        (tensor(2.), None)
    """

    default_keys = SOFT_KEYS(
        value="state_value",
        state_action_value="state_action_value",
        sample_log_prob="action_log_prob",
    )
    SUPPORTED_VALUE_ESTIMATORS = TD_ESTIMATORS
    _differ_only_in_weights = False

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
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
        check_probabilistic(actor_network, self)
        self._configure(reduction, use_prioritized_weights, loss_function, scalar_output_mode)
        self._add_network("actor_network", actor_network)
        self._add_network(
            "qvalue_network", qvalue_network, delay_qvalue, separate_losses, num_qvalue_nets
        )
        if check_positive_int("sub_sample_len", sub_sample_len) > num_qvalue_nets:
            raise ValueError(
                f"sub_sample_len={sub_sample_len} exceeds num_qvalue_nets={num_qvalue_nets}."
            )
        self.num_qvalue_nets, self.sub_sample_len = num_qvalue_nets, sub_sample_len
        if isinstance(qvalue_network, nn.Module) and not list(qvalue_network.buffers()):
            self._differ_only_in_weights = not any(map(is_lazy, qvalue_network.parameters()))
        self._add_temperature(
            alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec
        )
        logs = [
            "state_action_value_actor",
            "action_log_prob_actor",
            "next.state_value",
            "target_value",
        ]
        self._declare_outputs([*TERMS, *logs], SCALARS)
        self.make_value_estimator()

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        return self._step_keys()

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes every term, and writes the priorities into ``tensordict``."""
        key = self.tensor_keys.state_action_value
        with torch.no_grad():
            next_value = self._next_value(tensordict)
        target = self._td_target(tensordict, next_value.unsqueeze(-1)).squeeze(-1)
        q = one_each(key, self._values("qvalue_network", tensordict, key), target)
        loss_qvalue = self._reduce_each(self._distance(q, target.expand_as(q)), tensordict)
        error = (q.detach() - target).square().amax(0)

        states, log_prob = acted(self, tensordict, self.actor_network)
        q = one_each(key, self._values("qvalue_network", states, key, held_out=True), log_prob)
        loss_actor = self._reduce_each(self.alpha * log_prob - q, tensordict)

        critics, actor = (loss_qvalue, {"td_error": error}), (loss_actor, {"log_prob": log_prob})
        terms = gather_terms(self, tensordict, critics, actor) | {
            "state_action_value_actor": q.detach(),
            "action_log_prob_actor": log_prob.detach(),
            "next.state_value": next_value,
            "target_value": target,
        }
        return self._outputs(terms, TensorDict())  # some terms do not start with the batch's shape

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """Returns the temperature's loss for each of the actor's log-probabilities."""
        self._clamp_alpha()
        return -self.log_alpha.exp() * (log_prob.detach() + self.target_entropy)

    def _next_value(self, tensordict: TensorDictBase) -> Tensor:
        key, names = self.tensor_keys.state_action_value, self._members["qvalue_network"]
        states, log_prob = acted(self, self._next_states(tensordict), self.actor_network, True)
        targets = [self._target(name) for name in names]
        # A choice made in Python would be the same at every replay of a graph.
        in_graph = is_traced() or (log_prob.is_cuda and torch.cuda.is_current_stream_capturing())
        drawn = torch.randperm(len(names), device=log_prob.device if in_graph else "cpu")
        drawn = drawn[: self.sub_sample_len]
        runs_all = in_graph and not self._differ_only_in_weights
        if not runs_all:
            targets = _picked(targets, drawn) if in_graph else [targets[i] for i in drawn.tolist()]
        outputs = [evaluate(target, states, self, at_next=True) for target in targets]
        q = torch.stack([require(output, key, self) for output in outputs])
        q = q[drawn] if runs_all else q
        return one_each(key, q, log_prob).amin(0) - self.alpha * log_prob

    def _reduce_each(self, losses: Tensor, tensordict: TensorDictBase) -> Tensor:
        """Reduces losses of shape ``[N, *batch]``."""
        reduced = self._reduce(losses.movedim(0, -1), tensordict)
        return reduced.movedim(-1, 0) if self.reduction == "none" else reduced


def _picked(members: list[nn.Module], drawn: Tensor) -> list[HeldOut]:
    """Returns the first member with the weights of each drawn one, without reading ``drawn``."""
    weights = [
        dict(member.named_parameters(remove_duplicate=False))
        | dict(member.named_buffers(remove_duplicate=False))
        for member in members
    ]
    picks = {
        name: torch.stack([own[name] for own in weights])[drawn]
        for name, first in weights[0].items()
        if first is not weights[-1][name]
    }
    return [
        HeldOut(members[0], TensorDict({name: x[i] for name, x in picks.items()}))
        for i in range(len(drawn))
    ]
