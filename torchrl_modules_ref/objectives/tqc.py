"""Truncated quantile critics."""

from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torch.nn import functional as F

from torchrl_modules_ref._core.checks import check_same_shape, require
from torchrl_modules_ref._core.keys import next_key
from torchrl_modules_ref.data import TensorSpec
from torchrl_modules_ref.objectives._actions import check_probabilistic
from torchrl_modules_ref.objectives._calls import hooked, takes_tensors
from torchrl_modules_ref.objectives._soft import SAC_KEYS, SCALARS, TERMS, Part, acted, gather_terms
from torchrl_modules_ref.objectives._temperature import TemperedLoss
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
        qvalue_network: A critic of a state and an action with :math:`M` outputs, or a list of them.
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
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps the figures that are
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

    default_keys = SAC_KEYS
    SUPPORTED_VALUE_ESTIMATORS = (ValueEstimators.TD0,)

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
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
        check_probabilistic(actor_network, self)
        self._configure(reduction, use_prioritized_weights, scalar_output_mode=scalar_output_mode)
        dropped = top_quantiles_to_drop_per_net
        if not isinstance(dropped, int) or dropped < 0:
            raise ValueError(
                f"top_quantiles_to_drop_per_net must be an integer, 0 or more, got {dropped!r}."
            )
        self.num_qvalue_nets, self.top_quantiles_to_drop_per_net = num_qvalue_nets, dropped
        self._add_network("actor_network", actor_network)
        self._add_network(
            "qvalue_network", qvalue_network, delay_qvalue, separate_losses, num_qvalue_nets
        )
        self._add_temperature(
            alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec
        )
        self._declare_outputs(TERMS, SCALARS)
        self.make_value_estimator()

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        return self._step_keys()

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes every term, and writes the priorities into ``tensordict``."""
        critics, actor = self.qvalue_v2_loss(tensordict), self.actor_loss(tensordict)
        return self._outputs(gather_terms(self, tensordict, critics, actor), tensordict)

    def actor_loss(self, tensordict: TensorDictBase) -> Part:
        """Returns the actor's loss, and ``"log_prob"`` for :meth:`alpha_loss`."""
        states, log_prob = acted(self, tensordict, self.actor_network)
        value = self._quantiles(states, log_prob.shape, held_out=True).mean((-2, -1))
        losses = self.alpha * log_prob - value
        return self._reduce(losses, tensordict), {"log_prob": log_prob.detach()}

    def qvalue_v2_loss(self, tensordict: TensorDictBase) -> Part:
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
            >>> value, figures = loss.qvalue_v2_loss(data)
            >>> value, ((tau - 1.0 * (error < 0)).abs() * huber).sum() / (3 * 4)
            (tensor(0.6814), tensor(0.6814))
            >>> figures["td_error"], error.abs().mean((1, 2))
            (tensor(2.4375), tensor([1.6875, 2.4375]))
        """
        target = self.compute_target(tensordict)
        quantiles = self._quantiles(tensordict, target.shape[:-1])
        losses, errors = pairwise_means(quantiles, target)
        loss = self._reduce(losses.mean(-1).sum(-1), tensordict)
        return loss, {"td_error": errors.mean(-1).amax(-1)}

    @hooked
    def compute_target(self, tensordict: TensorDictBase) -> Tensor:
        """Returns :math:`y`, of shape ``[*batch, K]``, in ascending order and without a gradient."""
        with torch.no_grad():
            states, log_prob = acted(self, self._next_states(tensordict), self.actor_network, True)
            atoms = self._quantiles(states, log_prob.shape, target=True, at_next=True)
        kept = self.num_qvalue_nets * (atoms.shape[-1] - self.top_quantiles_to_drop_per_net)
        atoms = atoms.flatten(-2).sort().values[..., :kept] - self.alpha * log_prob.unsqueeze(-1)
        key = next_key(self.tensor_keys.reward)
        reward = require(tensordict, key, self)
        check_same_shape(key, reward, "one value for each sample", atoms[..., :1])
        return self._td_target(tensordict.copy().set(key, reward.expand_as(atoms)), atoms)

    def _quantiles(self, states: TensorDictBase, samples: torch.Size, **which: bool) -> Tensor:
        """Returns the critics' outputs, ``[*samples, N, M]``."""
        key, dropped = self.tensor_keys.state_action_value, self.top_quantiles_to_drop_per_net
        quantiles = self._values("qvalue_network", states, key, **which)
        if quantiles.shape[1:-1] != samples or quantiles.shape[-1] <= dropped:
            raise ValueError(
                f"{key!r} has shape {list(quantiles.shape[1:])}, but needs {list(samples)} and then "
                f"a dimension with more than top_quantiles_to_drop_per_net={dropped} quantiles."
            )
        return quantiles.movedim(0, -2)


def pairwise_means(quantiles: Tensor, atoms: Tensor) -> tuple[Tensor, Tensor]:
    """Averages each quantile's loss and absolute error, ``[..., N, M]``, over sorted ``[..., K]``.

    The loss of θ is a polynomial in y on each of four ranges, which θ − 1, θ and θ + 1 divide. So
    running sums of the atoms give it, and no table of all N M K pairs is needed.
    """
    dtype, count = torch.promote_types(quantiles.dtype, torch.float32), quantiles.shape[-1]
    centre = atoms.to(dtype).mean(-1, keepdim=True)  # keeps the sums of squares small
    y, theta = atoms - centre, quantiles.flatten(-2) - centre
    with torch.no_grad():
        edges = torch.searchsorted(y.contiguous(), torch.cat([theta - 1, theta, theta + 1], -1))
        edges = edges.expand(3, *edges.shape)
        running = F.pad(torch.stack([torch.ones_like(y), y, y.square()]).cumsum(-1), (1, 0))
        low, middle, high = running.gather(-1, edges).chunk(3, -1)  # each has Σ1, Σy and Σy²
        tau = (torch.arange(theta.shape[-1], dtype=dtype, device=y.device) % count + 0.5) / count
        below, above = (1 - tau) * low, tau * (running[..., -1:] - high)
        near = (1 - tau) * (middle - low) + tau * (high - middle)
        constant = near[2] / 2 + above[1] - below[1] - (above[0] + below[0]) / 2
        slope = below[0] - above[0] - near[1]
        balance = running[:2, ..., -1:] - 2 * middle[:2]
        errors = balance[1] - theta * balance[0]
    losses = constant + (slope + near[0] / 2 * theta) * theta
    losses, errors = ((x / atoms.shape[-1]).to(quantiles.dtype) for x in (losses, errors))
    return losses.reshape(quantiles.shape), errors.reshape(quantiles.shape)
