"""TD3 with behaviour cloning, for offline data."""

import math

from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref.data import TensorSpec
from torchrl_modules_ref.functional import td3_bc_loss
from torchrl_modules_ref.objectives.td3 import TD3Loss
from torchrl_modules_ref.objectives.toolkit import (
    Networks,
    Part,
    Step,
    check_same_shape,
    offer,
    takes_tensors,
)


class TD3BCLoss(TD3Loss):
    r"""TD3 whose actor stays close to the actions in the data (Fujimoto and Gu, 2021).

    The critics' loss is that of :class:`TD3Loss`. With :math:`n` elements in an action:

    .. math::

        L_\mu = -\lambda \, Q_1\big(s, \mu(s)\big) + \frac1n \lVert \mu(s) - a \rVert^2, \qquad
        \lambda = \frac{\alpha}{\operatorname{mean} \big|Q_1\big(s, \mu(s)\big)\big|}

    The mean is over the batch, without its padding. λ has no gradient, and is 0 if every value is.

    Args:
        actor_network: A policy whose actions are differentiable.
        qvalue_network: A critic of a state and an action, a list of them, or a function that
            builds one.
        action_spec: A bounded spec of the action, or a composite that holds it.
        bounds: The lowest and the highest action. Give these or ``action_spec``.
        num_qvalue_nets: The number of critics.
        policy_noise: The deviation :math:`\sigma` of the target's noise, in the action's units.
            Defaults to 0.2 of each element's half-range, which is the paper's 0.2 for ±1.
        noise_clip: Its limit :math:`c`, in the same units. Defaults to 0.5 of the half-range.
        alpha: The weight :math:`\alpha` of the critic. At 0 the actor only imitates. Defaults
            to the paper's 2.5 times the mean squared half-range, since the distance grows with that.
        loss_function: The critics' distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        delay_actor: Whether to keep a target actor.
        delay_qvalue: Whether to keep target critics.
        separate_losses: Whether only the actor's loss trains a trunk that the networks share.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        deactivate_vmap: A speed hint without effect: the critics are called directly.
        use_prioritized_weights: Whether to weigh by ``"priority_weight"``. ``"auto"``: if present.

    Keys:
        As for :class:`TD3Loss`, but ``"state_action_value_actor"`` is the first critic's
        (``[*batch]``). Also returns the mean squared distance ``"bc_loss"``, and λ as ``"lmbd"``.

    Examples:
        Here :math:`\mu(s) = (2 s, s)` and :math:`Q_1(s, a) = s - a_1`, so the values are −1 and −3.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import Actor, ValueOperator
        >>> from torchrl_modules_ref.objectives import TD3BCLoss
        >>> network = torch.nn.Linear(1, 2, bias=False)
        >>> network.weight.data = torch.tensor([[2.0], [1.0]])
        >>> critic = ValueOperator(lambda s, a: s - a[:, :1], ["observation", "action"])
        >>> loss = TD3BCLoss(Actor(network), critic, bounds=(-9, 9), alpha=3)
        >>> data = TensorDict(observation=[[1.0], [3.0]], action=[[5.0, 2], [4, 0]], batch_size=[2])
        >>> value, metrics = loss.actor_loss(data)
        >>> metrics["bc_loss"].item(), ((2 - 5) ** 2 + (1 - 2) ** 2 + (6 - 4) ** 2 + 3**2) / 4
        (5.75, 5.75)
        >>> metrics["state_action_value_actor"], metrics["lmbd"]
        (tensor([-1., -3.]), tensor(1.5000))
        >>> value.item(), -1.5 * (-1 - 3) / 2 + 5.75
        (8.75, 8.75)

        If λ had a gradient, the first term would be the constant 3, and teach nothing.

        >>> value.backward()
        >>> network.weight.grad[0].item(), 1.5 * (1 + 3) / 2 + ((2 - 5) * 1 + (6 - 4) * 3) / 2
        (4.5, 4.5)
    """

    alpha: Tensor

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Networks,
        *,
        action_spec: TensorSpec | None = None,
        bounds: tuple[float | Tensor, float | Tensor] | None = None,
        num_qvalue_nets: int = 2,
        policy_noise: float | None = None,
        noise_clip: float | None = None,
        alpha: float | None = None,
        loss_function: str = "smooth_l1",
        delay_actor: bool = True,
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__(
            actor_network,
            qvalue_network,
            action_spec=action_spec,
            bounds=bounds,
            num_qvalue_nets=num_qvalue_nets,
            policy_noise=policy_noise,
            noise_clip=noise_clip,
            loss_function=loss_function,
            delay_actor=delay_actor,
            delay_qvalue=delay_qvalue,
            separate_losses=separate_losses,
            reduction=reduction,
            use_prioritized_weights=use_prioritized_weights,
        )
        alpha = 2.5 * self.half_range.square().mean().item() if alpha is None else alpha
        self.register_coeff_buffer("alpha", alpha, within=(0, math.inf))
        self.out_keys = [*self.out_keys[:2], "bc_loss", "lmbd", *self.out_keys[2:]]

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes both terms, and writes the priorities into ``tensordict``."""
        step = self.critics.encode(Step(self, tensordict))
        critics = offer(self.qvalue_loss, tensordict, encoded=step)
        return self.joined(tensordict, critics, offer(self.actor_loss, tensordict, encoded=step))

    def actor_loss(self, tensordict: TensorDictBase, *, encoded: Step | None = None) -> Part:
        """Returns the actor's loss, and ``"state_action_value_actor"``, ``"bc_loss"`` and ``"lmbd"``."""
        step = encoded or Step(self, tensordict)
        action, stored = self.actor.differentiable(step, self.actor.read(step)), step.action
        (q,) = self.critics.frozen(step, action, only=[0])
        check_same_shape(self.tensor_keys.action, stored, "the actor's action", action)
        losses, distance, lmbd = td3_bc_loss(q, action, stored, self.alpha, step.mask(q))
        metrics = {"state_action_value_actor": q.detach(), "bc_loss": step.average(distance)}
        return step.reduce(losses), metrics | {"lmbd": lmbd}

    def qvalue_loss(self, tensordict: TensorDictBase, *, encoded: Step | None = None) -> Part:
        """Returns the critics' loss and their metrics, as :meth:`TD3Loss.value_loss` does."""
        return offer(self.value_loss, tensordict, encoded=encoded)
