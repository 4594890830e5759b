"""Dreamer's critic, which learns from imagined trajectories."""

from dataclasses import dataclass

from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref.functional import (
    after_termination,
    discounted_sum,
    distance_loss,
    weighted_mean,
)
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.toolkit import (
    Key,
    Step,
    check_choice,
    check_same_shape,
    next_key,
    takes_tensors,
)


class DreamerValueLoss(LossModule):
    r"""The loss of Dreamer's critic (Hafner et al., 2020).

    It fits the λ-returns :math:`G_t` of the trajectories that :class:`DreamerActorLoss` imagined,
    as far as their first termination:

    .. math:: L = \sum_{t=0}^{H-1} \gamma^t \, \ell\big(V(s_t), G_t\big)

    Args:
        value_model: A critic of the state and the belief.
        value_loss: The distance :math:`\ell`: ``"l1"``, ``"l2"`` (the default) or ``"smooth_l1"``.
        discount_loss: Whether to weigh step :math:`t` by :math:`\gamma^t`, and not by 1.
        gamma: γ.

    Keys:
        Time is the last batch dimension. Reads the critic's inputs, ``"lambda_target"``
        (``[*batch, H, 1]``) and, if it is there, ``("next", "terminated")``. Returns a tensordict
        with ``"loss_value"``, and its input.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import ValueOperator
        >>> from torchrl_modules_ref.objectives import DreamerValueLoss
        >>> loss = DreamerValueLoss(ValueOperator(lambda s: 3 * s, ["state"]), gamma=0.5)
        >>> returns = torch.tensor([[[5.0], [9.0]]], requires_grad=True)
        >>> out, _ = loss(TensorDict(state=[[[1.0], [2.0]]], lambda_target=returns, batch_size=[1, 2]))
        >>> out["loss_value"], (3 - 5) ** 2 + 0.5 * (6 - 9) ** 2  # the returns get no gradient
        (tensor(8.5000), 8.5)
    """

    @dataclass
    class default_keys:
        value: Key = "state_value"
        terminated: Key = "terminated"

    tensor_keys: default_keys
    gamma: Tensor

    def __init__(
        self,
        value_model: nn.Module,
        value_loss: str | None = None,
        discount_loss: bool = True,
        gamma: float = 0.99,
    ) -> None:
        super().__init__()
        self.configure(use_prioritized_weights=False)
        self.critic = self.add_network("value_model", value_model, "value")
        self.value_loss, self.discount_loss = value_loss or "l2", discount_loss
        check_choice("value_loss", self.value_loss, ("l1", "l2", "smooth_l1"))
        self.register_coeff_buffer("gamma", gamma, within=(0, 1))
        self.declare_outputs(["loss_value"])

    @property
    def in_keys(self) -> list[Key]:
        """The keys that the loss reads."""
        return [*self.network_keys, "lambda_target", next_key(self.tensor_keys.terminated)]

    @takes_tensors
    def forward(self, fake_data: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Returns the loss, and ``fake_data``."""
        step, keys, time = Step(self, fake_data), self.tensor_keys, fake_data.ndim - 1
        if time < 0:
            raise ValueError("DreamerValueLoss needs a batch_size of [*batch, time], but got [].")
        returns = step.read("lambda_target", "Pass the second result of DreamerActorLoss.").detach()
        value = self.critic.read(step)
        check_same_shape(keys.value, value, "lambda_target", returns)
        errors = distance_loss(value, returns, self.value_loss)
        key, mask = next_key(keys.terminated), step.mask(errors)
        if (terminated := fake_data.get(key, None)) is not None:
            check_same_shape(key, terminated, "lambda_target", returns)
            errors = errors.where(~after_termination(terminated, time), 0)
        errors = errors if mask is None else errors.where(mask, 0)
        gamma = self.gamma if self.discount_loss else 1.0
        sums = discounted_sum(errors.reshape(*fake_data.shape, -1).sum(-1), gamma)
        real = None if mask is None else mask.flatten(time).any(-1)
        return self.pack({"loss_value": weighted_mean(sums, real)}), fake_data
