"""The loss of Dreamer's world model."""

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import check_choice, check_same_shape, require
from torchrl_modules_ref._core.keys import Keys, next_key
from torchrl_modules_ref.objectives._calls import takes_tensors
from torchrl_modules_ref.objectives._evaluation import evaluate
from torchrl_modules_ref.objectives._reduction import DISTANCES, distance_loss, reduce
from torchrl_modules_ref.objectives.common import LossModule


class DreamerModelLoss(LossModule):
    r"""The loss of Dreamer's world model (Hafner et al., 2020).

    With the posterior :math:`q` and the prior :math:`p` over the next state, both diagonal
    Gaussians, and :math:`c` free nats, each step has:

    .. math::

        L_\text{KL} = \lambda_\text{KL} \max\big(\operatorname{KL}(q \,\|\, p), c\big), \qquad
        L_o = \lambda_o \sum_i \ell(\hat o_i, o_i), \qquad L_r = \lambda_r \, \ell(\hat r, r)

    The three weights and :math:`c` can be scheduled.

    Args:
        world_model: A tensordict module that encodes the observations, runs an
            :class:`~.RSSMRollout`, and predicts the observations and the rewards.
        lambda_kl: :math:`\lambda_\text{KL}`.
        lambda_reco: :math:`\lambda_o`.
        lambda_reward: :math:`\lambda_r`.
        reco_loss: The observation's distance: ``"l1"``, ``"l2"`` (the default) or ``"smooth_l1"``.
        reward_loss: The reward's distance, likewise.
        free_nats: :math:`c`. A divergence below it has no gradient.
        delayed_clamp: Whether :math:`c` applies to the batch's mean, and not to each step.
        global_average: Whether to average over the elements of a state and of an observation, and
            not to sum. :math:`c` then applies to each element.

    Keys:
        Reads the model's inputs, and under ``"next"`` the ``"pixels"`` (``[*batch, time, ...]``) and
        the ``"reward"``. The model writes ``"reco_pixels"``, ``"reward"``, ``"prior_mean"``,
        ``"prior_std"``, ``"posterior_mean"`` and ``"posterior_std"`` under ``"next"``.
        Returns two tensordicts. The first has ``"loss_model_kl"``, ``"loss_model_reco"`` and
        ``"loss_model_reward"`` (``[1]``). The second is a detached copy of the steps with the
        model's outputs, where the stored reward has become ``("next", "true_reward")``.

    Examples:
        The prior is :math:`\mathcal N(1, 2^2)`, and the posterior :math:`\mathcal N(9, 1)`.

        >>> import math
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl_modules_ref.objectives import DreamerModelLoss
        >>> outputs = {"prior_mean": [1.0], "prior_std": [2.0], "reco_pixels": [2.0, 4.0]}
        >>> outputs |= {"posterior_mean": [9.0], "posterior_std": [1.0], "reward": [5.0]}
        >>> model = TensorDictModule(
        ...     lambda _: tuple(map(torch.tensor, outputs.values())),
        ...     [("next", "pixels")],
        ...     [("next", key) for key in outputs],
        ... )
        >>> loss = DreamerModelLoss(model, lambda_kl=2, lambda_reco=3, lambda_reward=0.5)
        >>> pixels = torch.ones(2, requires_grad=True)  # a target, which gets no gradient
        >>> out, steps = loss(TensorDict(next={"pixels": pixels, "reward": [1.0]}))
        >>> out["loss_model_kl"], round(2 * (math.log(2 / 1) + (1 + 8**2) / (2 * 2**2) - 0.5), 4)
        (tensor([16.6363]), 16.6363)
        >>> out["loss_model_reco"], 3 * ((2 - 1) ** 2 + (4 - 1) ** 2)
        (tensor([30.]), 30)
        >>> out["loss_model_reward"], 0.5 * (5 - 1) ** 2
        (tensor([8.]), 8.0)
        >>> steps["next", "true_reward"], steps.requires_grad
        (tensor([1.]), False)
        >>> loss = DreamerModelLoss(model, global_average=True)  # a mean over the pixels
        >>> loss(TensorDict(next={"pixels": pixels, "reward": [1.0]}))[0]["loss_model_reco"]
        tensor([5.])
    """

    default_keys = Keys(
        reward="reward",
        true_reward="true_reward",
        prior_mean="prior_mean",
        prior_std="prior_std",
        posterior_mean="posterior_mean",
        posterior_std="posterior_std",
        pixels="pixels",
        reco_pixels="reco_pixels",
    )

    def __init__(
        self,
        world_model: nn.Module,
        *,
        lambda_kl: float = 1.0,
        lambda_reco: float = 1.0,
        lambda_reward: float = 1.0,
        reco_loss: str | None = None,
        reward_loss: str | None = None,
        free_nats: float = 3,
        delayed_clamp: bool = False,
        global_average: bool = False,
    ) -> None:
        super().__init__()
        self._configure("mean")
        self._add_network("world_model", world_model)
        self.reco_loss, self.reward_loss = reco_loss or "l2", reward_loss or "l2"
        check_choice("reco_loss", self.reco_loss, DISTANCES)
        check_choice("reward_loss", self.reward_loss, DISTANCES)
        self.delayed_clamp, self.global_average = delayed_clamp, global_average
        weights = {
            "lambda_kl": lambda_kl,
            "lambda_reco": lambda_reco,
            "lambda_reward": lambda_reward,
        }
        for name, value in (weights | {"free_nats": free_nats}).items():
            if not value >= 0:
                raise ValueError(f"{name} must be at least 0, got {value}.")
            self._register_coefficient(name, value, self._device())
        self._declare_outputs(["loss_model_kl", "loss_model_reco", "loss_model_reward"])

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads. The last two, which mark episodes, are optional."""
        later = [self.tensor_keys.pixels, self.tensor_keys.reward, "done"]
        return list(dict.fromkeys([*self._inputs(), *map(next_key, later), "is_init"]))

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Returns the terms, and the steps with their latent states."""
        keys = self.tensor_keys
        pixels = require(tensordict, next_key(keys.pixels), self)
        reward = require(tensordict, next_key(keys.reward), self)
        steps = tensordict.copy().rename_key_(next_key(keys.reward), next_key(keys.true_reward))
        steps = evaluate(self.world_model, steps, self)

        def output(key: NestedKey) -> Tensor:
            return require(steps, next_key(key), self, "Have the world model write it.")

        def error(key: NestedKey, stored: NestedKey, target: Tensor, kind: str) -> Tensor:
            guess = output(key)
            check_same_shape(f"the model's {key}", guess, next_key(stored), target)
            errors = distance_loss(guess, target.detach(), kind).reshape(*steps.shape, -1)
            return self._reduce(errors.mean(-1) if self.global_average else errors.sum(-1), steps)

        gaussians = keys.prior_mean, keys.prior_std, keys.posterior_mean, keys.posterior_std
        prior_mean, prior_std, posterior_mean, posterior_std = map(output, gaussians)
        mask = self._mask(prior_mean, steps)
        padding = {} if mask is None else {"mask": mask}
        kl = self.kl_loss(prior_mean, prior_std, posterior_mean, posterior_std, **padding)
        terms = [
            self.lambda_kl * kl[None],
            self.lambda_reco * error(keys.reco_pixels, keys.pixels, pixels, self.reco_loss)[None],
            self.lambda_reward * error(keys.reward, keys.reward, reward, self.reward_loss)[None],
        ]
        return self._outputs(dict(zip(self.out_keys, terms, strict=True)), steps), steps.detach()

    def kl_loss(
        self,
        prior_mean: Tensor,
        prior_std: Tensor,
        posterior_mean: Tensor,
        posterior_std: Tensor,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Returns the mean divergence, with its free nats. All five are ``[*batch, width]``.

        Examples:
            Two steps have divergences of 0 and of 2 + 8, and 3 nats are free.

            >>> import torch
            >>> from tensordict.nn import TensorDictModule
            >>> from torchrl_modules_ref.objectives import DreamerModelLoss
            >>> model = TensorDictModule(torch.clone, ["x"], ["y"])
            >>> mean, ones = torch.tensor([[0.0, 0.0], [2.0, 4.0]]), torch.ones(2, 2)
            >>> for delayed in (False, True):  # (3 + 10) / 2, then max((0 + 10) / 2, 3)
            ...     loss = DreamerModelLoss(model, free_nats=3, delayed_clamp=delayed)
            ...     print(loss.kl_loss(0 * mean, ones, mean, ones))
            tensor(6.5000)
            tensor(5.)
        """
        check_same_shape("prior_mean", prior_mean, "posterior_mean", posterior_mean)
        ratio, shift = posterior_std / prior_std, (posterior_mean - prior_mean) / prior_std
        kl = (ratio.square() + shift.square() - 1) / 2 - ratio.log()
        if not self.global_average:
            kl, mask = kl.sum(-1), None if mask is None else mask[..., 0]
        free_nats = self.free_nats.to(kl.dtype)
        if self.delayed_clamp:
            return reduce(kl, "mean", mask, None).maximum(free_nats)
        return reduce(kl.maximum(free_nats), "mean", mask, None)

    @staticmethod
    def normal_log_probability(x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        """Returns the log-density of a Gaussian, without its constant.

        Examples:
            >>> import torch
            >>> from torchrl_modules_ref.objectives import DreamerModelLoss
            >>> x, mean, std = torch.tensor([7.0, 1.0, 2.0])
            >>> DreamerModelLoss.normal_log_probability(x, mean, std)  # -3² / 2 - log 2
            tensor(-5.1931)
        """
        return -((x - mean) / std).square() / 2 - torch.log(std)
