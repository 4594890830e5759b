"""REINFORCE with a learned baseline."""

from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref.functional import policy_gradient_loss
from torchrl_modules_ref.objectives.policy_gradient import PolicyGradientLoss
from torchrl_modules_ref.objectives.toolkit import Step, offer, takes_tensors


class ReinforceLoss(PolicyGradientLoss):
    r"""REINFORCE (Williams, 1992), with a critic as its baseline.

    .. math:: L_\pi = -A \log \pi(a \mid s), \qquad L_V = \ell\big(V(s), y\big)

    The advantage :math:`A` and the value target :math:`y` carry no gradient. If the batch has no
    advantage, the loss's estimator computes both, and the batch must then hold trajectories.

    Args:
        actor_network: A probabilistic actor.
        critic_network: A critic of a state.
        delay_value: Whether the loss's estimator takes the next values from a target critic.
        loss_critic_type: The distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        separate_losses: Whether only the actor's loss trains a trunk that the networks share.
        functional: A speed hint without effect: the networks are called directly.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        clip_value: How far :math:`V(s)` may move from the stored ``"state_value"`` and still gain.

    Keys:
        Reads the networks' inputs, ``"action"``, and ``"advantage"`` and ``"value_target"``
        (``[*batch, 1]``) or else the estimator's inputs. Writes nothing. Returns ``"loss_actor"``,
        ``"loss_value"`` and, with ``clip_value``, ``"value_clip_fraction"``.

    Examples:
        The action has probability 1/4, and the critic says 2 where the target is 5.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref import modules
        >>> from torchrl_modules_ref.objectives import ReinforceLoss
        >>> network = modules.SafeModule(torch.log, ["odds"], ["logits"])
        >>> kind = torch.distributions.Categorical
        >>> actor = modules.ProbabilisticActor(network, ["logits"], distribution_class=kind)
        >>> critic = modules.ValueOperator(torch.clone, ["worth"])
        >>> data = TensorDict(odds=[1.0, 3.0], worth=[2.0], action=0, value_target=[5.0])
        >>> data["advantage"] = torch.tensor([3.0], requires_grad=True)
        >>> out = ReinforceLoss(actor, critic, loss_critic_type="l2")(data)
        >>> out["loss_actor"], -3 * torch.tensor(1 / 4).log()  # no gradient through the advantage
        (tensor(4.1589), tensor(4.1589))
        >>> out["loss_value"].item(), (2 - 5) ** 2
        (9.0, 9)
    """

    def __init__(
        self,
        actor_network: nn.Module,
        critic_network: nn.Module | None = None,
        *,
        delay_value: bool = False,
        loss_critic_type: str = "smooth_l1",
        separate_losses: bool = False,
        functional: bool = True,
        reduction: str | None = None,
        clip_value: float | None = None,
    ) -> None:
        if critic_network is None:
            raise TypeError("ReinforceLoss needs a critic_network, as its baseline.")
        super().__init__(
            actor_network,
            critic_network,
            loss_critic_type=loss_critic_type,
            separate_losses=separate_losses,
            reduction=reduction,
            clip_value=clip_value,
            delay_value=delay_value,
        )
        self.declare_outputs(
            ["loss_actor", "loss_value", *["value_clip_fraction"] * self.clips_value]
        )

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes both terms.

        Examples:
            Without an advantage, the estimator works one out. Here each step pays 1, and the critic
            says 0. Like every loss, this one also takes tensors that are named after its ``in_keys``.

            >>> import torch
            >>> from torchrl_modules_ref import modules, objectives
            >>> network = modules.SafeModule(torch.log, ["odds"], ["logits"])
            >>> kind = torch.distributions.Categorical
            >>> actor = modules.ProbabilisticActor(network, ["logits"], distribution_class=kind)
            >>> critic = modules.ValueOperator(torch.zeros_like, ["time"])
            >>> loss = objectives.ReinforceLoss(actor, critic, loss_critic_type="l1")
            >>> loss = loss.make_value_estimator(gamma=0.5, lmbda=1.0)
            >>> odds, time = torch.ones(3, 2), torch.tensor([[0.0], [1.0], [2.0]])
            >>> _, loss_value = loss(
            ...     odds=odds, time=time, action=torch.tensor([0, 1, 0]), next_odds=odds,
            ...     next_time=time + 1, next_reward=torch.ones(3, 1), next_done=time == 2,
            ... )
            >>> loss_value, round((1.75 + 1.5 + 1) / 3, 4)
            (tensor(1.4167), 1.4167)
        """
        step, policy, value = self.estimate(tensordict)
        log_pi = self.log_pi(step, policy)
        terms = {
            "loss_actor": step.reduce(policy_gradient_loss(log_pi, self.advantage(step, log_pi)))
        }
        critic = offer(self.loss_critic, step.data, value=value)
        return self.pack(terms | self.critic_terms("loss_value", step, *critic))

    def loss_critic(
        self, tensordict: TensorDictBase, *, value: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the critic's loss for each step, and the share of clipped values or ``None``."""
        errors, clip_fraction, _, _ = self.critic_errors(Step(self, tensordict), value)
        return errors, clip_fraction
