"""Behaviour cloning."""

from collections.abc import Callable

from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import check_choice, check_same_shape, require
from torchrl_modules_ref._core.keys import Keys, as_keys
from torchrl_modules_ref.objectives._calls import takes_tensors
from torchrl_modules_ref.objectives._evaluation import distribution
from torchrl_modules_ref.objectives._imitation import log_likelihood, predicted
from torchrl_modules_ref.objectives._reduction import DISTANCES, distance_loss, per_sample
from torchrl_modules_ref.objectives.common import LossModule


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

    default_keys = Keys(action="action", pad_mask=None)

    def __init__(
        self,
        actor_network: nn.Module,
        *,
        loss_function: str | Callable[[Tensor, Tensor], Tensor] | None = None,
        reduction: str | None = None,
    ) -> None:
        super().__init__()
        self._configure(reduction)
        if not callable(loss_function):
            check_choice("loss_function", loss_function, [None, *DISTANCES, "mse", "cross_entropy"])
        del self.loss_function  # so that a module can take its place
        self.loss_function = "l2" if loss_function == "mse" else loss_function  # type: ignore[assignment]
        self._add_network("actor_network", actor_network)
        self._probabilistic = any(hasattr(m, "dist_keys") for m in actor_network.modules())
        self._declare_outputs(["loss_bc"])

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        keys = self.tensor_keys
        return list(
            dict.fromkeys([*as_keys(keys.action), *self._inputs(), *as_keys(keys.pad_mask)])
        )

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
        return self._outputs(
            {"loss_bc": self._reduce(self._errors(tensordict), tensordict)}, tensordict
        )

    def _errors(self, tensordict: TensorDictBase) -> Tensor:
        key, actor, kind = self.tensor_keys.action, self.actor_network, self.loss_function
        if self._probabilistic and kind in (None, "cross_entropy"):
            return -log_likelihood(distribution(actor, tensordict, self), tensordict, key, self)
        action = require(tensordict, key, self).detach()
        output = predicted(actor, tensordict, key, self)
        if callable(kind):
            return kind(output, action)
        is_index = not action.is_floating_point()
        if kind == "cross_entropy" or (kind is None and is_index):
            log_probs, batch = output.log_softmax(-1), output.shape[:-1]
            if is_index and action.shape in (batch, (*batch, 1)):
                return -log_probs.gather(-1, action.long().reshape(*batch, 1)).squeeze(-1)
            check_same_shape(key, action, "the actor's logits", output)
            return -(log_probs.where(action != 0, 0) * action).sum(-1)  # a logit may be −inf
        check_same_shape(key, action, "the actor's output", output)
        return distance_loss(output, action, kind or "l2")

    def _mask(self, samples: Tensor, tensordict: TensorDictBase) -> Tensor | None:
        mask, key = super()._mask(samples, tensordict), self.tensor_keys.pad_mask
        if key is None:
            return mask
        real = ~per_sample(key, require(tensordict, key, self).bool(), samples)
        return real if mask is None else mask & real
