"""PPO with a clipped ratio."""

import math
from typing import Unpack

from torch import Tensor, nn

from torchrl_modules_ref.functional import (
    clipped_surrogate_loss,
    effective_sample_size,
    weighted_mean,
)
from torchrl_modules_ref.objectives.ppo.surrogate import PPOLoss, PPOOptions
from torchrl_modules_ref.objectives.toolkit import Part, Step


class ClipPPOLoss(PPOLoss):
    r"""PPO with a clipped ratio (Schulman et al., 2017).

    .. math::

        L_\pi = -\min\big(r A, \operatorname{clip}(r, 1 - \epsilon, 1 + \epsilon) A\big), \qquad
        r = \frac{\pi(a \mid s)}{\mu(a \mid s)}

    With ``delay_actor``, the target actor :math:`\pi'` takes the place of :math:`\mu` in :math:`r`,
    and the loss is multiplied by :math:`\pi' / \mu`. The other terms are those of :class:`PPOLoss`.

    Args:
        actor_network: A probabilistic actor.
        critic_network: A critic of a state, or ``None``.
        clip_epsilon: :math:`\epsilon`, or a pair for the lower and the upper side. A pair is kept as
            ``clip_epsilon_low`` and ``clip_epsilon_high``.
        clip_value: As for :class:`PPOLoss`. ``True`` takes the first value of :math:`\epsilon`.
        **options: The other arguments of :class:`PPOLoss`.

    Keys:
        As for :class:`PPOLoss`. It also returns the single numbers ``"clip_fraction"`` (the share of
        ratios outside the interval), ``"ESS"`` (the effective share of samples), ``"max_ratio"``
        and ``"mean_ratio"``.

    Examples:
        The ratios are 1.5, 0.5 and 0.5. The first and the last have moved as far as they may in the
        direction of their advantages, and get no gradient.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref import modules
        >>> from torchrl_modules_ref.objectives import ClipPPOLoss
        >>> network = modules.SafeModule(torch.log, ["odds"], ["logits"])
        >>> kind = torch.distributions.Categorical
        >>> actor = modules.ProbabilisticActor(network, ["logits"], distribution_class=kind)
        >>> odds = torch.tensor([[1.0, 3.0]] * 3, requires_grad=True)
        >>> data = TensorDict(odds=odds, action=[1, 0, 0], batch_size=[3])
        >>> data["advantage"] = [[4.0], [2.0], [-2.0]]
        >>> data["action_log_prob"] = torch.full([3], 0.5).log()
        >>> out = ClipPPOLoss(actor, clip_epsilon=0.25)(data)
        >>> round(out["loss_objective"].item(), 4), -(1.25 * 4 + 0.5 * 2 + 0.75 * -2) / 3
        (-1.5, -1.5)
        >>> torch.autograd.grad(out["loss_objective"], odds)[0].any(-1)
        tensor([False,  True, False])
        >>> out["clip_fraction"], out["max_ratio"], out["mean_ratio"], out["ESS"]  # 2.5² / 2.75 / 3
        (tensor(1.), tensor(1.5000), tensor(0.8333), tensor(0.7576))

        The actor has not moved from a new target actor, so then nothing is clipped.

        >>> out = ClipPPOLoss(actor, clip_epsilon=0.25, delay_actor=True)(data)
        >>> round(out["loss_objective"].item(), 4), -(1.5 * 4 + 0.5 * 2 + 0.5 * -2) / 3
        (-2.0, -2.0)

        Here the first ratio is capped within the clip, and the last step is padding.

        >>> data["collector", "mask"] = [True, True, False]
        >>> out = ClipPPOLoss(actor, clip_epsilon=0.75, max_importance_ratio=1.25)(data)
        >>> round(out["loss_objective"].item(), 4), -(1.25 * 4 + 0.5 * 2) / 2, out["max_ratio"]
        (-3.0, -3.0, tensor(1.2500))
    """

    clip_epsilon: Tensor
    clip_epsilon_low: Tensor
    clip_epsilon_high: Tensor

    def __init__(
        self,
        actor_network: nn.Module | None = None,
        critic_network: nn.Module | None = None,
        *,
        clip_epsilon: float | tuple[float, float] = 0.2,
        clip_value: bool | float | None = None,
        **options: Unpack[PPOOptions],
    ) -> None:
        if not isinstance(clip_epsilon, tuple | list):
            widths = {"clip_epsilon": clip_epsilon}
        elif len(clip_epsilon) == 2 and clip_value is not True:
            widths = {"clip_epsilon_low": clip_epsilon[0], "clip_epsilon_high": clip_epsilon[1]}
        else:
            raise ValueError(
                f"clip_epsilon must be a number, or a pair unless clip_value=True, got {clip_epsilon}."
            )
        if isinstance(clip_value, bool):
            clip_value = widths["clip_epsilon"] if clip_value else None
        super().__init__(actor_network, critic_network, clip_value=clip_value, **options)
        self.is_symmetric = len(widths) == 1
        for name, width in widths.items():
            self.register_coeff_buffer(name, width, within=(0, math.inf))
        first, *others, drift = self.out_keys
        self.out_keys = [first, "clip_fraction", *others, "ESS", drift, "max_ratio", "mean_ratio"]

    def objective(self, step: Step, scores: PPOLoss.Scores) -> Part:
        r"""Returns :math:`L_\pi` for each step, and the metrics of the ratios."""
        low = self.clip_epsilon if self.is_symmetric else self.clip_epsilon_low
        high = self.clip_epsilon if self.is_symmetric else self.clip_epsilon_high
        log_weight = (
            scores.log_ratio - scores.moved if self.delay_actor or self.caps_ratio else None
        )
        losses, clipped = clipped_surrogate_loss(
            scores.moved, scores.advantage, low, high, log_weight
        )
        log_ratio, mask = scores.log_ratio.detach(), step.mask(losses)
        ratio = log_ratio.exp() if mask is None else log_ratio.exp().where(mask, 0)
        return losses, {
            "clip_fraction": weighted_mean(clipped.to(losses.dtype), mask),
            "ESS": effective_sample_size(log_ratio, mask),
            "max_ratio": ratio.max(),
            "mean_ratio": weighted_mean(ratio, mask),
        }
