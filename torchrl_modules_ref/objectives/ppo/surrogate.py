"""Proximal policy optimisation: the objective that its clipped and penalised forms restrain."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution

from torchrl_modules_ref.functional import (
    capped_log_ratio,
    explained_variance,
    standardize,
    surrogate_loss,
)
from torchrl_modules_ref.objectives.policy_gradient import PolicyGradientLoss
from torchrl_modules_ref.objectives.toolkit import Key, Part, Step, aligned, offer, takes_tensors


class PPOOptions(TypedDict, total=False):
    """The arguments of :class:`PPOLoss` that its subclasses pass on, for type checkers."""

    entropy_bonus: bool
    samples_mc_entropy: int
    entropy_coeff: float | Mapping[Key, float] | None
    log_explained_variance: bool
    critic_coeff: float | None
    loss_critic_type: str
    normalize_advantage: bool
    normalize_advantage_exclude_dims: Sequence[int]
    separate_losses: bool
    functional: bool
    reduction: str | None
    delay_actor: bool
    max_importance_ratio: float | None
    device: torch.device | str | None


class PPOLoss(PolicyGradientLoss):
    r"""The importance-weighted objective of PPO (Schulman et al., 2017), with no restraint.

    With :math:`r = \pi(a \mid s) / \mu(a \mid s)`, where :math:`\mu` is the policy that acted:

    .. math::

        L_\pi = -r A, \qquad L_H = -c_H H\big(\pi(\cdot \mid s)\big), \qquad
        L_V = c_V \, \ell\big(V(s), y\big)

    Train with :class:`ClipPPOLoss` or :class:`KLPENPPOLoss`, which keep :math:`\pi` near
    :math:`\mu`. The advantage :math:`A` and the value target :math:`y` carry no gradient. If the
    batch has no advantage, the loss's estimator computes both, and the batch must then hold
    trajectories.

    Args:
        actor_network: A probabilistic actor.
        critic_network: A critic of a state. Without one there is no :math:`L_V`.
        entropy_bonus: Whether to compute :math:`L_H`.
        samples_mc_entropy: The number of draws for an entropy that has no closed form.
        entropy_coeff: :math:`c_H`, by default 0.01; or one for each action key of a composite.
        log_explained_variance: Whether to report
            :math:`1 - \operatorname{Var}(y - V) / \operatorname{Var}(y)`.
        critic_coeff: :math:`c_V`, by default 1.
        loss_critic_type: The distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        normalize_advantage: Whether to standardise the advantages of each call, padding aside. A
            batch of one stays as it is.
        normalize_advantage_exclude_dims: Dimensions of the advantage whose entries each get their
            own mean and deviation, such as ``(-2,)`` for agents.
        separate_losses: Whether only the actor's terms train a trunk that the networks share.
        functional: A speed hint without effect: the networks are called directly.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        clip_value: How far :math:`V(s)` may move from the stored ``"state_value"`` and still gain.
        delay_actor: Whether ``"kl_approx"`` and the subclasses' restraints measure from a target
            actor in place of :math:`\mu` (Hilton et al., 2021). Move it with :class:`SoftUpdate`.
        max_importance_ratio: An upper limit for :math:`r`, which raises :math:`\mu` where needed.
            So a capped step keeps a gradient.
        device: Where to move the loss, with its networks.

    Keys:
        Reads the networks' inputs, ``"action"``, :math:`\log \mu` from ``"action_log_prob"``
        (``[*batch]``), and ``"advantage"`` and ``"value_target"`` (``[*batch, 1]``) or else the
        estimator's inputs. Writes nothing. Returns ``"loss_objective"``, ``"loss_entropy"`` and
        ``"loss_critic"``, and the single numbers ``"entropy"``, ``"kl_approx"`` (the mean of
        :math:`\log \mu - \log \pi`), ``"explained_variance"`` and, with ``clip_value``,
        ``"value_clip_fraction"``. A composite adds each head's mean under ``"composite_entropy"``.

    Examples:
        The action's probability has gone from 1/2 to 3/4. The value has gone from 1 to 4, but
        counts as 2.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref import modules
        >>> from torchrl_modules_ref.objectives import PPOLoss
        >>> network = modules.SafeModule(torch.log, ["odds"], ["logits"])
        >>> kind = torch.distributions.Categorical
        >>> actor = modules.ProbabilisticActor(network, ["logits"], distribution_class=kind)
        >>> critic = modules.ValueOperator(torch.clone, ["worth"])
        >>> loss = PPOLoss(actor, critic, critic_coeff=0.5, loss_critic_type="l2", clip_value=1.0)
        >>> data = TensorDict(odds=[1.0, 3.0], action=1, action_log_prob=torch.tensor(0.5).log())
        >>> data = data.update({"worth": [4.0], "state_value": [1.0]})
        >>> out = loss(data.update({"advantage": [3.0], "value_target": [5.0]}))
        >>> out["loss_objective"].round(decimals=4).item(), -0.75 / 0.5 * 3
        (-4.5, -4.5)
        >>> out["loss_critic"].item(), 0.5 * max((4 - 5) ** 2, (2 - 5) ** 2)
        (4.5, 4.5)
        >>> out["kl_approx"], out["loss_entropy"] / out["entropy"]  # log(2/3), and -c_H
        (tensor(-0.4055), tensor(-0.0100))
    """

    class Scores(NamedTuple):
        """What the forms of PPO make their objectives from."""

        policy: Distribution
        target: Distribution | None  # the target actor's policy, with delay_actor
        moved: Tensor  # log π, less the log-probability under the target actor or else under μ
        log_ratio: Tensor  # log π − log μ, within max_importance_ratio
        advantage: Tensor

    critic_coeff: Tensor
    max_importance_ratio: Tensor

    def __init__(
        self,
        actor_network: nn.Module | None = None,
        critic_network: nn.Module | None = None,
        *,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float | Mapping[Key, float] | None = None,
        log_explained_variance: bool = True,
        critic_coeff: float | None = None,
        loss_critic_type: str = "smooth_l1",
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: Sequence[int] = (),
        separate_losses: bool = False,
        functional: bool = True,
        reduction: str | None = None,
        clip_value: float | None = None,
        delay_actor: bool = False,
        max_importance_ratio: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(
            actor_network,
            critic_network,
            loss_critic_type=loss_critic_type,
            separate_losses=separate_losses,
            reduction=reduction,
            clip_value=clip_value,
            delay_actor=delay_actor,
        )
        self.normalize_advantage, self.delay_actor = normalize_advantage, delay_actor
        self.normalize_advantage_exclude_dims = tuple(normalize_advantage_exclude_dims)
        self.log_explained_variance = log_explained_variance
        keys = self.add_entropy_bonus(entropy_bonus, samples_mc_entropy, entropy_coeff)
        if critic_network is not None:
            keys += ["loss_critic", *["value_clip_fraction"] * self.clips_value]
            keys += ["explained_variance"] * log_explained_variance
            critic_coeff = 1.0 if critic_coeff is None else critic_coeff
            self.register_coeff_buffer("critic_coeff", critic_coeff, within=(0, math.inf))
        elif critic_coeff or clip_value is not None:
            raise TypeError("critic_coeff and clip_value need a critic_network.")
        self.caps_ratio = max_importance_ratio is not None
        if max_importance_ratio is not None:
            if not max_importance_ratio > 0:
                raise ValueError(f"max_importance_ratio must be positive: {max_importance_ratio}.")
            self.register_coeff_buffer("max_importance_ratio", max_importance_ratio)
        self.declare_outputs(["loss_objective", *keys, "kl_approx"])
        if device is not None:
            self.to(device)

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes every term.

        Examples:
            The advantages 1, 4 and 7 become −1, 0 and 1. The last ratio, 1.5, is capped at 1.25, and
            keeps the gradient of its log-probability, which is (−1/4, 1/12). The first's is (3/4, −1/4).

            >>> import torch
            >>> from tensordict import TensorDict
            >>> from torchrl_modules_ref import modules, objectives
            >>> network = modules.SafeModule(torch.log, ["odds"], ["logits"])
            >>> kind = torch.distributions.Categorical
            >>> actor = modules.ProbabilisticActor(network, ["logits"], distribution_class=kind)
            >>> odds = torch.tensor([[1.0, 3.0]] * 3, requires_grad=True)
            >>> data = TensorDict(odds=odds, action=[0, 0, 1], batch_size=[3])
            >>> data["advantage"] = advantage = torch.tensor([[1.0], [4.0], [7.0]], requires_grad=True)
            >>> data["action_log_prob"] = torch.full([3], 0.5).log()
            >>> loss = objectives.PPOLoss(actor, normalize_advantage=True, max_importance_ratio=1.25)
            >>> term = loss(data)["loss_objective"]
            >>> round(term.item(), 4), -(0.5 * -1 + 1.25 * 1) / 3
            (-0.25, -0.25)
            >>> term.backward()
            >>> odds.grad[2] / (-1.25 / 3), odds.grad[0] / (0.5 / 3), advantage.grad
            (tensor([-0.2500,  0.0833]), tensor([ 0.7500, -0.2500]), None)
        """
        step, policy, value = self.estimate(tensordict)
        scores = self.scores(step, policy)
        losses, metrics = self.objective(step, scores)
        terms = {"loss_objective": step.reduce(losses), **metrics}
        terms |= {"kl_approx": -step.average(scores.moved)} | self.entropy_terms(step, policy)
        if self.has_critic:
            errors, clip_fraction, explained = offer(self.loss_critic, step.data, value=value)
            terms |= self.critic_terms("loss_critic", step, errors, clip_fraction)
            terms |= {} if explained is None else {"explained_variance": explained}
        return self.pack(terms)

    def scores(self, step: Step, policy: Distribution) -> "PPOLoss.Scores":
        """Returns the ratios and the advantages of the stored actions."""
        log_pi, target = self.log_pi(step, policy), None
        log_mu = aligned(self.tensor_keys.sample_log_prob, self.log_mu(step, policy), log_pi)
        log_ratio = moved = log_pi - log_mu
        if self.delay_actor:
            target = self.actor.target.policy(step)
            moved = log_pi - self.log_pi(step, target).detach()
        if self.caps_ratio:
            log_ratio = capped_log_ratio(log_ratio, self.max_importance_ratio)
        return self.Scores(policy, target, moved, log_ratio, self.advantage(step, log_pi))

    def objective(self, step: Step, scores: "PPOLoss.Scores") -> Part:
        r"""Returns :math:`L_\pi` for each step, and metrics. The other forms of PPO override it."""
        return surrogate_loss(scores.log_ratio, scores.advantage), {}

    def loss_critic(
        self, tensordict: TensorDictBase, *, value: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns :math:`L_V` for each step, the clipped share and the explained variance.

        A metric that was not asked for is ``None``.

        Examples:
            The values have moved by 3 and by −3, and count as if they had moved by 1 and by −1. The
            third step is padding. The errors' variance is 1, and the targets' is 9.

            >>> import torch
            >>> from tensordict import TensorDict
            >>> from torchrl_modules_ref import modules, objectives
            >>> network = modules.SafeModule(torch.log, ["odds"], ["logits"])
            >>> kind = torch.distributions.Categorical
            >>> actor = modules.ProbabilisticActor(network, ["logits"], distribution_class=kind)
            >>> critic = modules.ValueOperator(torch.clone, ["worth"])
            >>> loss = objectives.PPOLoss(actor, critic, loss_critic_type="l2", clip_value=1.0)
            >>> data = TensorDict(worth=[[4.0], [0], [9]], state_value=[[1.0], [3], [9]], batch_size=[3])
            >>> data["value_target"] = [[5.0], [-1], [9]]
            >>> data = data.requires_grad_().set(("collector", "mask"), [True, True, False])
            >>> errors, clipped, explained = loss.loss_critic(data)
            >>> errors.flatten().tolist(), clipped, explained
            ([9.0, 9.0, 0.0], tensor(1.), tensor(0.8889))
            >>> errors.sum().backward()
            >>> data["state_value"].grad, data["value_target"].grad
            (None, None)
        """
        step, explained = Step(self, tensordict), None
        errors, clip_fraction, value, target = self.critic_errors(step, value)
        if self.log_explained_variance:
            explained = explained_variance(value, target, step.mask(value))
        return self.critic_coeff * errors, clip_fraction, explained

    def advantage(self, step: Step, samples: Tensor) -> Tensor:
        """Returns the stored advantage in the shape of the samples, standardised on request."""
        if not self.normalize_advantage:
            return super().advantage(step, samples)
        key = self.tensor_keys.advantage
        advantage = step.read(key).detach()
        sizes = [1] * advantage.ndim
        for dim in self.normalize_advantage_exclude_dims:
            if not -advantage.ndim <= dim < advantage.ndim:
                raise ValueError(
                    f"normalize_advantage_exclude_dims has {dim}, but {key!r} has shape "
                    f"{list(advantage.shape)}."
                )
            sizes[dim] = advantage.shape[dim]
        group, groups = None, math.prod(sizes)
        if groups > 1:
            group = torch.arange(groups, device=advantage.device).view(sizes).expand_as(advantage)
        if advantage.numel() > groups:
            advantage = standardize(advantage, 1e-6, step.mask(advantage), group)
        return aligned(key, advantage, samples)

    def reset(self) -> None:
        """Restores what a loss adapts as it trains. Only :class:`KLPENPPOLoss` adapts anything."""
