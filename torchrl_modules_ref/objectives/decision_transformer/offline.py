"""The Decision Transformer's loss."""

from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import nn

from torchrl_modules_ref.functional import distance_loss
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.toolkit import (
    Key,
    Step,
    check_same_shape,
    takes_tensors,
    without_padding,
)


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

    @dataclass
    class default_keys:
        action_target: Key = "action"
        action_pred: Key = "action"

    tensor_keys: default_keys

    def __init__(
        self,
        actor_network: nn.Module,
        *,
        loss_function: str = "l2",
        reduction: str | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.configure(reduction, use_prioritized_weights=False, loss_function=loss_function)
        self.actor = self.add_network("actor_network", actor_network, "action_pred")
        self.declare_outputs(["loss"])
        if device is not None:
            self.to(device)

    @property
    def action_keys(self) -> list[Key]:
        """The key of the stored action."""
        return [self.tensor_keys.action_target]

    @property
    def in_keys(self) -> list[Key]:
        """The keys that the loss reads."""
        return list(dict.fromkeys([*self.action_keys, *self.network_keys]))

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes the loss."""
        with without_padding(Step(self, tensordict)) as step:
            stored, action = step.action, self.actor.read(step)
        check_same_shape(self.tensor_keys.action_target, stored, "the actor's output", action)
        errors = distance_loss(action, stored, self.loss_function)
        return self.pack({"loss": step.reduce(errors)}, step)
