"""Generative adversarial imitation learning."""

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor, nn
from torch.nn import functional as F

from torchrl_modules_ref._core.checks import check_same_shape, require
from torchrl_modules_ref._core.compat.tracing import is_traced
from torchrl_modules_ref._core.keys import Keys
from torchrl_modules_ref.objectives._calls import takes_tensors
from torchrl_modules_ref.objectives._imitation import predicted
from torchrl_modules_ref.objectives.common import LossModule

# For each input of the discriminator: the expert's entry and the policy's.
Pairs = dict[NestedKey, tuple[Tensor, Tensor]]


class GAILLoss(LossModule):
    r"""The discriminator's loss in GAIL (Ho and Ermon, 2016).

    :math:`D(x)` is the probability that :math:`x = (s, a)` is the expert's. The gradient penalty
    (Gulrajani et al., 2017) is taken at a uniformly drawn point :math:`\hat x` on the line from the
    expert's :math:`x_E` to the policy's :math:`x_\pi`.

    .. math::

        L = -\log D(x_E) - \log\big(1 - D(x_\pi)\big)
        + \lambda \big(\lVert \nabla D(\hat x) \rVert_2 - 1\big)^2

    Args:
        discriminator_network: A tensordict module that reads the observation, the action or both,
            and ends in a sigmoid.
        use_grad_penalty: Whether to add the penalty.
        gp_lambda: Its weight :math:`\lambda`, which can be scheduled.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.

    Keys:
        Reads the expert's ``"observation"`` and ``"action"``, and the policy's
        ``"collector_observation"`` and ``"collector_action"``, of the same shapes. The
        discriminator writes ``"d_logits"`` (``[*batch, 1]``), a probability in spite of its name.
        Returns ``"loss"`` and, for the logs, the penalty's mean as ``"gp_loss"``.

    Examples:
        This discriminator is linear, so its gradient is (0.3, 0.4) everywhere, of norm 0.5.

        >>> import math
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl_modules_ref.objectives import GAILLoss
        >>> keys = ["observation", "action"], ["d_logits"]
        >>> discriminator = TensorDictModule(lambda s, a: 0.3 * s + 0.4 * a, *keys)
        >>> data = TensorDict(observation=[1.0], action=[1.0])
        >>> data["collector_observation"], data["collector_action"] = [0.0], [1.0]
        >>> out = GAILLoss(discriminator, use_grad_penalty=True)(data)
        >>> out["gp_loss"], 10 * (0.5 - 1) ** 2
        (tensor(2.5000), 2.5)
        >>> out["loss"].detach(), round(-math.log(0.7) - math.log(1 - 0.4) + 2.5, 4)
        (tensor(3.3675), 3.3675)
    """

    default_keys = Keys(
        expert_action="action",
        expert_observation="observation",
        collector_action="collector_action",
        collector_observation="collector_observation",
        discriminator_pred="d_logits",
    )

    def __init__(
        self,
        discriminator_network: nn.Module,
        *,
        use_grad_penalty: bool = False,
        gp_lambda: float = 10,
        reduction: str | None = None,
    ) -> None:
        super().__init__()
        self._configure(reduction)
        self._add_network("discriminator_network", discriminator_network)
        self.use_grad_penalty = use_grad_penalty
        if not gp_lambda >= 0:
            raise ValueError(f"gp_lambda must be at least 0, got {gp_lambda}.")
        self._register_coefficient("gp_lambda", gp_lambda, self._device())
        self._declare_outputs(["loss", *["gp_loss"] * use_grad_penalty])

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        return [key for pair in self._twins().items() for key in pair]

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes the loss.

        Examples:
            The slope of :math:`D = s^2 / 20` is :math:`s / 10`, so it runs from 0.1 to 0.3 along the
            line from 1 to 3. The mean penalty is 10 × 0.8², and 0.03 for the spread.

            >>> from tensordict import TensorDict
            >>> from tensordict.nn import TensorDictModule
            >>> from torchrl_modules_ref.objectives import GAILLoss
            >>> discriminator = TensorDictModule(lambda s: s**2 / 20, ["observation"], ["d_logits"])
            >>> data = TensorDict(observation=[1.0], collector_observation=[3.0]).expand(100_000)
            >>> round(GAILLoss(discriminator, use_grad_penalty=True)(data)["gp_loss"].item(), 1)
            6.4
        """
        pairs: Pairs = {}
        rows = tensordict if tensordict.ndim else tensordict.unsqueeze(0)
        for key, twin in self._twins().items():
            pairs[key] = require(rows, key, self), require(rows, twin, self)
            check_same_shape(key, pairs[key][0], twin, pairs[key][1])
        # In one batch, so that batch statistics cannot tell the two apart.
        both = {key: torch.cat(pair) for key, pair in pairs.items()}
        expert, policy = self._judge(both, (2 * len(rows), *rows.shape[1:])).chunk(2)
        try:
            losses = F.binary_cross_entropy(expert, torch.ones_like(expert), reduction="none")
            losses = losses + F.binary_cross_entropy(
                policy, torch.zeros_like(policy), reduction="none"
            )
        except RuntimeError as error:
            error.add_note("GAILLoss needs probabilities: end the discriminator in a sigmoid.")
            raise
        figures = {}
        if self.use_grad_penalty:
            penalty = self.gp_lambda * (self._slope(pairs, expert) - 1).square()
            losses, figures = losses + penalty, {"gp_loss": self._average(penalty, tensordict)}
        terms = {"loss": self._reduce(losses if tensordict.ndim else losses[0], tensordict)}
        if self.reduction == "none":  # a mean has no batch dimensions
            return TensorDict(terms | figures)
        return self._outputs(terms | figures, tensordict)

    def _twins(self) -> dict[NestedKey, NestedKey]:
        """Maps each input of the discriminator to the policy's key for it."""
        keys, inputs = self.tensor_keys, self.discriminator_network.in_keys
        twins = {
            keys.expert_action: keys.collector_action,
            keys.expert_observation: keys.collector_observation,
        }
        if not all(key in twins for key in inputs):
            raise KeyError(
                f"The discriminator reads {inputs}, but GAILLoss gives it only {list(twins)}. "
                "Change its in_keys, or call set_keys()."
            )
        return {key: twin for key, twin in twins.items() if key in inputs}

    def _judge(self, inputs: dict[NestedKey, Tensor], batch: tuple[int, ...]) -> Tensor:
        key = self.tensor_keys.discriminator_pred
        verdict = predicted(self.discriminator_network, TensorDict(inputs, batch), key, self)
        if verdict.ndim == len(batch):
            return verdict.unsqueeze(-1)
        if verdict.shape[-1] != 1:
            raise ValueError(
                f"{key!r} has shape {list(verdict.shape)}. Give the discriminator one output."
            )
        return verdict

    def _slope(self, pairs: Pairs, like: Tensor) -> Tensor:
        """Returns the norm of the discriminator's gradient at a point between each pair."""
        batch = like.shape[:-1]
        share, points = torch.rand(batch, dtype=like.dtype, device=like.device), []
        for key, (expert, policy) in pairs.items():
            if not expert.is_floating_point():
                raise TypeError(
                    f"The gradient penalty needs floating-point inputs, but {key!r} is "
                    f"{expert.dtype}. Convert it, with discrete actions as one-hot vectors."
                )
            points.append((expert + expand_as_right(share, expert) * (policy - expert)).detach())

        def score(points: list[Tensor]) -> Tensor:
            return self._judge(dict(zip(pairs, points, strict=True)), batch).sum()

        if is_traced():  # torch.func compiles, but refuses layers that update their buffers
            slopes = torch.func.grad(score)(points)
        else:
            training = torch.is_grad_enabled()
            with torch.enable_grad():
                points = [point.requires_grad_() for point in points]
                slopes = torch.autograd.grad(score(points), points, create_graph=training)
        return torch.cat([x.reshape(*batch, -1) for x in slopes], -1).norm(dim=-1, keepdim=True)
