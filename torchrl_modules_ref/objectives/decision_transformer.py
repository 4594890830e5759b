"""The losses of the Decision Transformer, and of its online version."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import check_positive_int, check_same_shape, require
from torchrl_modules_ref._core.keys import Keys, as_keys
from torchrl_modules_ref.objectives._actions import check_probabilistic, log_prob
from torchrl_modules_ref.objectives._calls import takes_tensors
from torchrl_modules_ref.objectives._evaluation import distribution
from torchrl_modules_ref.objectives._imitation import log_likelihood, predicted
from torchrl_modules_ref.objectives._temperature import TemperedLoss
from torchrl_modules_ref.objectives.common import LossModule

DT_KEYS = Keys(action_target="action", action_pred="action")


class DTLoss(LossModule):
    r"""The Decision Transformer's loss (Chen et al., 2021).

    The actor predicts each action from the returns to go :math:`R`, the states and the earlier
    actions of a window:

    .. math:: L = \ell\big(\hat a(R_{\le t}, s_{\le t}, a_{<t}), a_t\big)

    Args:
        actor_network: The policy, such as a tensordict module around a :class:`~.DTActor`.
        loss_function: The distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        device: Where to move the actor.

    Keys:
        Reads the actor's inputs and ``"action"`` (``[*batch, time, width]``), whose role is
        ``action_target``. The actor writes the key of ``action_pred``, also ``"action"``, into a
        copy. Returns ``"loss"``.

    Examples:
        The actor predicts the state times the return to go.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import Actor
        >>> from torchrl_modules_ref.objectives import DTLoss
        >>> loss = DTLoss(Actor(torch.mul, ["observation", "return_to_go"]))
        >>> window = TensorDict(observation=[[1.0], [2.0]], action=[[3.0], [3.0]], batch_size=[2])
        >>> window["return_to_go"] = [[4.0], [3.0]]
        >>> loss(window)["loss"].item(), ((1 * 4 - 3) ** 2 + (2 * 3 - 3) ** 2) / 2
        (5.0, 5.0)

        The stored actions are targets, and get no gradient.

        >>> _ = window["action"].requires_grad_()
        >>> loss(window)["loss"].requires_grad
        False
    """

    default_keys = DT_KEYS

    def __init__(
        self,
        actor_network: nn.Module,
        *,
        loss_function: str = "l2",
        reduction: str | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self._configure(reduction, loss_function=loss_function)
        self._add_network("actor_network", actor_network)
        self._declare_outputs(["loss"])
        if device is not None:
            self.to(device)

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        return list(dict.fromkeys([self.tensor_keys.action_target, *self._inputs()]))

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes the loss."""
        keys = self.tensor_keys
        target = require(tensordict, keys.action_target, self).detach()
        action = predicted(self.actor_network, tensordict, keys.action_pred, self)
        check_same_shape(keys.action_target, target, "the actor's output", action)
        loss = self._reduce(self._distance(action, target), tensordict)
        return self._outputs({"loss": loss}, tensordict)


class OnlineDTLoss(TemperedLoss):
    r"""The Online Decision Transformer's loss (Zheng et al., 2022).

    It maximises the likelihood of the stored actions, while the entropy :math:`H` of the policy
    stays above :math:`\bar H`. :math:`H` is the mean of :math:`-\log \pi` over drawn actions.

    .. math::

        L_\text{likelihood} = -\log \pi(a_t \mid R_{\le t}, s_{\le t}, a_{<t}), \qquad
        L_\text{entropy} = -\alpha H, \qquad L_\alpha = \alpha (H - \bar H)

    Args:
        actor_network: A probabilistic actor whose samples are differentiable.
        alpha_init: The first temperature.
        min_alpha: Its lower bound.
        max_alpha: Its upper bound.
        fixed_alpha: Whether to keep the temperature as it is.
        target_entropy: :math:`\bar H`. ``"auto"`` is minus the size of one action.
        samples_mc_entropy: The number of draws for :math:`H`.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps the figures that are
            single numbers, as non-tensor entries. Otherwise they are left out.

    Keys:
        Reads the actor's inputs and ``"action"`` (``[*batch, time, width]``), whose role is
        ``action_target``. Returns ``"loss_log_likelihood"``, ``"loss_entropy"``, ``"loss_alpha"``,
        ``"alpha"`` and ``"entropy"``.

    Examples:
        The policy always draws :math:`s`, and gives an action :math:`\log \pi = -3 - |a - s|`.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import Delta, ProbabilisticActor, SafeModule
        >>> from torchrl_modules_ref.objectives import OnlineDTLoss
        >>> class Sure(Delta):
        ...     def log_prob(self, action):
        ...         return -3 - (action - self.param).abs().sum(-1)
        >>> network = SafeModule(torch.clone, ["observation"], ["param"])
        >>> actor = ProbabilisticActor(network, ["param"], distribution_class=Sure)
        >>> loss = OnlineDTLoss(actor, alpha_init=0.5, samples_mc_entropy=3)
        >>> s, a = (torch.tensor([x], requires_grad=True) for x in (1.0, 5.0))
        >>> out = loss(TensorDict(observation=s, action=a))
        >>> out["loss_log_likelihood"].item(), 3 + abs(5 - 1)
        (7.0, 7)
        >>> out["loss_entropy"].item(), -0.5 * 3
        (-1.5, -1.5)
        >>> out["loss_alpha"].item(), 0.5 * (3 - -1)
        (2.0, 2.0)

        Neither the stored action nor the temperature's loss passes a gradient on.

        >>> torch.autograd.grad(out["loss_log_likelihood"], [s, a], allow_unused=True)
        (tensor([-1.]), None)
        >>> torch.autograd.grad(out["loss_alpha"], [loss.log_alpha, s], allow_unused=True)
        (tensor(2.), None)
        >>> OnlineDTLoss(actor).get_entropy_bonus(Sure(torch.ones(1)))  # from a single draw
        tensor(3.)
    """

    default_keys = DT_KEYS

    def __init__(
        self,
        actor_network: nn.Module,
        *,
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        samples_mc_entropy: int = 1,
        reduction: str | None = None,
        scalar_output_mode: str | None = None,
    ) -> None:
        super().__init__()
        check_probabilistic(actor_network, self)
        self._configure(reduction, scalar_output_mode=scalar_output_mode)
        self.samples_mc_entropy = check_positive_int("samples_mc_entropy", samples_mc_entropy)
        self._add_network("actor_network", actor_network)
        self._add_temperature(alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy)
        losses = ["loss_log_likelihood", "loss_entropy", "loss_alpha"]
        self._declare_outputs([*losses, "alpha", "entropy"], ["alpha", "entropy"])

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        return list(dict.fromkeys([*as_keys(self.tensor_keys.action_target), *self._inputs()]))

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes every term."""
        dist, alpha = distribution(self.actor_network, tensordict, self), self.alpha
        likelihood = log_likelihood(dist, tensordict, self.tensor_keys.action_target, self)
        entropy = self.get_entropy_bonus(dist)
        terms = {
            "loss_log_likelihood": self._reduce(-likelihood, tensordict),
            "loss_entropy": self._reduce(-alpha * entropy, tensordict),
            "loss_alpha": self._reduce(self.alpha_loss(-entropy), tensordict),
            "alpha": alpha,
            "entropy": self._average(entropy, tensordict),
        }
        return self._outputs(terms, tensordict)

    def get_entropy_bonus(self, dist: Any) -> Tensor:
        """Returns a differentiable estimate of each step's entropy."""
        _, first = self._draw(dist)
        if (count := self.samples_mc_entropy) == 1:
            return -first
        return -(first + log_prob(dist, dist.rsample((count - 1,))).sum(0)) / count

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """Returns the temperature's loss for each of the actor's log-probabilities."""
        return -self.log_alpha.exp() * (log_prob.detach() + self._target_entropy)
