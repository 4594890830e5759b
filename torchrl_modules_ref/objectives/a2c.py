"""Advantage actor-critic."""

import math
from collections.abc import Mapping

from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution

from torchrl_modules_ref.functional import policy_gradient_loss
from torchrl_modules_ref.objectives.policy_gradient import PolicyGradientLoss
from torchrl_modules_ref.objectives.toolkit import Key, Step, entropy, offer, takes_tensors


class A2CLoss(PolicyGradientLoss):
    r"""Advantage actor-critic (Mnih et al., 2016).

    .. math::

        L_\pi = -A \log \pi(a \mid s), \qquad L_H = -c_H H\big(\pi(\cdot \mid s)\big), \qquad
        L_V = c_V \, \ell\big(V(s), y\big)

    The advantage :math:`A` and the value target :math:`y` carry no gradient. If the batch has no
    advantage, the loss's estimator computes both, and the batch must then hold trajectories.

    Args:
        actor_network: A probabilistic actor.
        critic_network: A critic of a state.
        entropy_bonus: Whether to compute :math:`L_H`.
        samples_mc_entropy: The number of draws for an entropy that has no closed form.
        entropy_coeff: :math:`c_H`, by default 0.01; or one for each action key of a composite.
        critic_coeff: :math:`c_V`. ``None`` leaves :math:`L_V` out.
        loss_critic_type: The distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        separate_losses: Whether only the actor's terms train a trunk that the networks share.
        functional: A speed hint without effect: the networks are called directly.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        clip_value: How far :math:`V(s)` may move from the stored ``"state_value"`` and still gain.

    Keys:
        Reads the networks' inputs, ``"action"``, and ``"advantage"`` and ``"value_target"``
        (``[*batch, 1]``) or else the estimator's inputs. Writes nothing. Returns
        ``"loss_objective"``, ``"loss_critic"``, ``"loss_entropy"``, ``"entropy"`` and, with
        ``clip_value``, ``"value_clip_fraction"``. A composite adds ``"composite_entropy"``.

    Examples:
        There are two equally likely actions, so :math:`H = -\log \pi = \log 2 = 0.6931`.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref import modules
        >>> from torchrl_modules_ref.objectives import A2CLoss
        >>> network = modules.SafeModule(torch.log, ["odds"], ["logits"])
        >>> kind = torch.distributions.Categorical
        >>> actor = modules.ProbabilisticActor(network, ["logits"], distribution_class=kind)
        >>> critic = modules.ValueOperator(torch.clone, ["worth"])
        >>> loss = A2CLoss(actor, critic, entropy_coeff=0.1, critic_coeff=0.5, loss_critic_type="l2")
        >>> data = TensorDict(odds=[1.0, 1.0], worth=[2.0], action=0)
        >>> out = loss(data.update({"advantage": [3.0], "value_target": [5.0]}))
        >>> out["loss_objective"], out["loss_entropy"]  # 3 log 2, and -0.1 log 2
        (tensor(2.0794), tensor(-0.0693))
        >>> out["loss_critic"].item(), 0.5 * (2 - 5) ** 2
        (4.5, 4.5)
    """

    critic_coeff: Tensor

    def __init__(
        self,
        actor_network: nn.Module | None = None,
        critic_network: nn.Module | None = None,
        *,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float | Mapping[Key, float] | None = None,
        critic_coeff: float | None = 1.0,
        loss_critic_type: str = "smooth_l1",
        separate_losses: bool = False,
        functional: bool = True,
        reduction: str | None = None,
        clip_value: float | None = None,
    ) -> None:
        super().__init__(
            actor_network,
            critic_network,
            loss_critic_type=loss_critic_type,
            separate_losses=separate_losses,
            reduction=reduction,
            clip_value=clip_value,
        )
        if critic_network is None:
            raise TypeError("A2CLoss needs a critic_network.")
        of_entropy = self.add_entropy_bonus(entropy_bonus, samples_mc_entropy, entropy_coeff)
        if critic_coeff is None:
            self.declare_outputs(["loss_objective", *of_entropy])
        else:
            self.register_coeff_buffer("critic_coeff", critic_coeff, within=(0, math.inf))
            of_critic = ["value_clip_fraction"] * self.clips_value
            self.declare_outputs(["loss_objective", "loss_critic", *of_entropy, *of_critic])

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes every term.

        Examples:
            An action in two parts: one coin, and three switches. Each has the entropy log 2.

            >>> import torch
            >>> from tensordict import TensorDict
            >>> from tensordict.nn import CompositeDistribution, TensorDictModule
            >>> from torchrl_modules_ref import modules, objectives
            >>> logits = [("params", "coin", "logits"), ("params", "switches", "logits")]
            >>> kinds = dict.fromkeys(["coin", "switches"], torch.distributions.Categorical)
            >>> actor = modules.ProbabilisticActor(
            ...     TensorDictModule(lambda s: (s, s.expand(3, 2)), ["observation"], logits), ["params"],
            ...     distribution_class=CompositeDistribution,
            ...     distribution_kwargs={"distribution_map": kinds},
            ... )
            >>> critic, bonus = modules.ValueOperator(torch.clone), {"coin": 0.5, "switches": 0.1}
            >>> loss = objectives.A2CLoss(actor, critic, entropy_coeff=bonus, critic_coeff=None)
            >>> data = TensorDict(observation=[0.0, 0.0], coin=1, switches=[0, 1, 1])
            >>> out = loss(data.set("advantage", [2.0]))
            >>> out["loss_objective"], out["loss_entropy"]  # 2 (1 + 3) log 2, and -(0.5 + 0.1 * 3) log 2
            (tensor(5.5452), tensor(-0.5545))
        """
        step, policy, value = self.estimate(tensordict)
        log_pi = self.log_pi(step, policy)
        losses = policy_gradient_loss(log_pi, self.advantage(step, log_pi))
        terms = {"loss_objective": step.reduce(losses)} | self.entropy_terms(step, policy)
        if "loss_critic" in self.out_keys_source:
            critic = offer(self.loss_critic, step.data, value=value)
            terms |= self.critic_terms("loss_critic", step, *critic)
        return self.pack(terms)

    def loss_critic(
        self, tensordict: TensorDictBase, *, value: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns :math:`L_V` for each step, and the share of clipped values or ``None``."""
        errors, clip_fraction, _, _ = self.critic_errors(Step(self, tensordict), value)
        return self.critic_coeff * errors, clip_fraction

    def get_entropy_bonus(self, dist: Distribution) -> Tensor:
        """Returns a distribution's entropy, with a last dimension of 1.

        Examples:
            Neither of these has a closed form, so draws estimate it. The first is nearly a normal,
            with log(0.1 √(2πe)) = −0.88. The second has 1.93, and a slope of 0.19 in its rate.

            >>> import torch
            >>> from torchrl_modules_ref import modules, objectives
            >>> network = modules.SafeModule(torch.clone, ["observation"], ["param"])
            >>> actor = modules.ProbabilisticActor(network, ["param"])
            >>> critic = modules.ValueOperator(torch.clone)
            >>> loss = objectives.A2CLoss(actor, critic, samples_mc_entropy=100_000)
            >>> round(loss.get_entropy_bonus(modules.TanhNormal(torch.zeros(1), 0.1)).item(), 1)
            -0.9
            >>> rate = torch.tensor(3.0, requires_grad=True)
            >>> entropy = loss.get_entropy_bonus(torch.distributions.Poisson(rate))
            >>> round(entropy.item(), 1), round(torch.autograd.grad(entropy, rate)[0].item(), 1)
            (1.9, 0.2)
        """
        return entropy(dist, self.samples_mc_entropy).unsqueeze(-1)

    def head_entropy(self, head: Distribution) -> Tensor:
        """Returns :meth:`get_entropy_bonus`, without its last dimension."""
        return self.get_entropy_bonus(head).squeeze(-1)
