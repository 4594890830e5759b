"""The Online Decision Transformer's loss."""

from dataclasses import dataclass

from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution

from torchrl_modules_ref.functional import temperature_loss
from torchrl_modules_ref.objectives.tempered import TemperedLoss
from torchrl_modules_ref.objectives.toolkit import (
    Key,
    Step,
    check_positive_int,
    log_prob,
    takes_tensors,
    without_padding,
)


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
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps the metrics that are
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

    @dataclass
    class default_keys:
        action_target: Key | list[Key] = "action"
        action_pred: Key = "action"

    tensor_keys: default_keys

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
        self.configure(
            reduction, use_prioritized_weights=False, scalar_output_mode=scalar_output_mode
        )
        self.samples_mc_entropy = check_positive_int("samples_mc_entropy", samples_mc_entropy)
        self.actor = self.add_network("actor_network", actor_network, stochastic=True)
        self.add_temperature(alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy)
        self.declare_outputs(
            ["loss_log_likelihood", "loss_entropy", "loss_alpha", "alpha", "entropy"]
        )

    @property
    def action_keys(self) -> list[Key]:
        """The keys of the stored action."""
        keys = self.tensor_keys.action_target
        return keys if isinstance(keys, list) else [keys]

    @property
    def in_keys(self) -> list[Key]:
        """The keys that the loss reads."""
        return list(dict.fromkeys([*self.action_keys, *self.network_keys]))

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes every term."""
        with without_padding(Step(self, tensordict)) as step:
            policy = self.actor.policy(step)
        likelihood, entropy = log_prob(policy, step), self.get_entropy_bonus(policy)
        terms = {
            "loss_log_likelihood": step.reduce(-likelihood),
            "loss_entropy": step.reduce(-self.alpha * entropy),
        }
        return self.pack(terms | self.temperature_terms(step, -entropy), step)

    def get_entropy_bonus(self, dist: Distribution) -> Tensor:
        """Returns a differentiable estimate of each step's entropy."""
        _, first = self.draw(dist)
        if (count := self.samples_mc_entropy) == 1:
            return -first
        return -(first + log_prob(dist, dist.rsample((count - 1,))).sum(0)) / count

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """Returns the temperature's loss for each of the actor's log-probabilities."""
        return temperature_loss(self.log_alpha.exp(), log_prob, self.target_entropy)
