"""Behaviour cloning."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref.functional import action_value, cross_entropy, distance_loss
from torchrl_modules_ref.modules import DecisionTransformer
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.toolkit import (
    Key,
    Step,
    aligned,
    check_choice,
    check_same_shape,
    log_prob,
    takes_tensors,
    without_padding,
)


class BCLoss(LossModule):
    r"""Behaviour cloning: supervised learning of an expert's actions.

    By default, for an actor with a distribution, for one that outputs a continuous action, and for
    one that outputs the logits of an integer action:

    .. math::

        L = -\log \pi(a \mid s), \qquad L = \big(\mu(s) - a\big)^2, \qquad
        L = -\log \operatorname{softmax}\big(\mu(s)\big)_a

    Args:
        actor_network: The policy.
        loss_function: ``"l1"``, ``"l2"`` (or ``"mse"``), ``"smooth_l1"``, ``"cross_entropy"``, or a
            function of the prediction and the expert's action. A distance uses a probabilistic
            actor's deterministic action.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.

    Keys:
        Reads the actor's inputs and the expert's ``"action"`` (``[*batch, *action_shape]``). After
        ``set_keys(pad_mask=...)`` it reads that mask too, which is true for the steps to leave out
        (``[*batch]``, or ``[*batch, chunk]`` for chunks of actions). Returns ``"loss_bc"``.

    Examples:
        The actor outputs its observation: first as an action, then as logits.

        >>> import math
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import Actor
        >>> from torchrl_modules_ref.objectives import BCLoss
        >>> loss = BCLoss(Actor(torch.nn.Identity()))
        >>> data = TensorDict(observation=[1.0, 2.0], action=[2.0, 5.0])
        >>> loss(data)["loss_bc"].item(), ((1 - 2) ** 2 + (2 - 5) ** 2) / 2
        (5.0, 5.0)
        >>> loss(data.set("action", 0))["loss_bc"], round(math.log(math.e + math.e**2) - 1, 4)
        (tensor(1.3133), 1.3133)

        Logits can also be fitted to an expert's probabilities, which get no gradient.

        >>> expert = torch.tensor([0.25, 0.75], requires_grad=True)
        >>> loss = BCLoss(Actor(torch.nn.Identity()), loss_function="cross_entropy")
        >>> loss(data.set("action", expert))["loss_bc"]  # 0.25 * 1.3133 + 0.75 * 0.3133
        tensor(0.5633)

        Like every loss, it also takes plain tensors, named after its ``in_keys``.

        >>> loss = BCLoss(Actor(torch.nn.Identity()))
        >>> loss(observation=torch.tensor([[1.0, 2.0]]), action=torch.tensor([[2.0, 5.0]]))
        tensor(5.)
    """

    @dataclass
    class default_keys:
        action: Key = "action"
        pad_mask: Key | None = None

    tensor_keys: default_keys
    loss_function: str | Callable[[Tensor, Tensor], Tensor] | None  # type: ignore[assignment]

    def __init__(
        self,
        actor_network: nn.Module,
        *,
        loss_function: str | Callable[[Tensor, Tensor], Tensor] | None = None,
        reduction: str | None = None,
    ) -> None:
        super().__init__()
        self.configure(reduction, use_prioritized_weights=False)
        if not callable(loss_function):
            choices = [None, "l1", "l2", "smooth_l1", "mse", "cross_entropy"]
            check_choice("loss_function", loss_function, choices)
        self.loss_function = "l2" if loss_function == "mse" else loss_function
        self.actor = self.add_network("actor_network", actor_network)
        self.is_stochastic = bool(self.actor.distribution_keys)
        self.reads_windows = any(
            isinstance(x, DecisionTransformer) for x in actor_network.modules()
        )
        self.declare_outputs(["loss_bc"])

    @property
    def in_keys(self) -> list[Key]:
        """The keys that the loss reads."""
        padding = [] if self.tensor_keys.pad_mask is None else [self.tensor_keys.pad_mask]
        return list(dict.fromkeys([*self.action_keys, *self.network_keys, *padding]))

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes the loss.

        Examples:
            An actor with a distribution, over a coin and three switches: all four are fair in the
            first row. The second row is padding.

            >>> import torch
            >>> from tensordict import TensorDict
            >>> from tensordict.nn import CompositeDistribution, TensorDictModule
            >>> from torchrl_modules_ref import modules, objectives
            >>> logits = [("params", "coin", "logits"), ("params", "switches", "logits")]
            >>> kinds = dict.fromkeys(["coin", "switches"], torch.distributions.Bernoulli)
            >>> actor = modules.ProbabilisticActor(
            ...     TensorDictModule(lambda s: (s[:, 0], s), ["observation"], logits), ["params"],
            ...     distribution_class=CompositeDistribution,
            ...     distribution_kwargs={"distribution_map": kinds},
            ... )
            >>> loss = objectives.BCLoss(actor)
            >>> loss.set_keys(pad_mask="padding")
            >>> data = TensorDict(coin=torch.ones(2), switches=torch.ones(2, 3), batch_size=[2])
            >>> data["observation"], data["padding"] = [[0.0] * 3, [9.0] * 3], [False, True]
            >>> loss(data)["loss_bc"]  # 4 log 2
            tensor(2.7726)
        """
        step, key = Step(self, tensordict), self.tensor_keys.pad_mask
        with without_padding(step) if self.reads_windows else nullcontext(step) as seen:
            errors = self._errors(seen)
        real = None if key is None else ~aligned(key, step.read(key).bool(), errors, shared=True)
        return self.pack({"loss_bc": step.reduce(errors, real)}, step)

    def _errors(self, step: Step) -> Tensor:
        key, kind = self.tensor_keys.action, self.loss_function
        if self.is_stochastic and kind in (None, "cross_entropy"):
            return -log_prob(self.actor.policy(step), step)
        action, output = step.action, self.actor.read(step)
        if callable(kind):
            return kind(output, action)
        is_index, batch = not action.is_floating_point(), output.shape[:-1]
        classifies = kind == "cross_entropy" or (kind is None and is_index)
        if classifies and is_index and action.shape in (batch, (*batch, 1)):
            return -action_value(output.log_softmax(-1), action)
        check_same_shape(key, action, "the actor's output", output)
        if classifies:
            return cross_entropy(output.log_softmax(-1), action)
        return distance_loss(output, action, kind or "l2")
