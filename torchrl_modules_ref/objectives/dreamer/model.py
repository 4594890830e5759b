"""The loss of Dreamer's world model."""

import math
from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref.functional import distance_loss, free_nats_loss, gaussian_kl
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.toolkit import (
    Key,
    States,
    Step,
    check_choice,
    check_same_shape,
    next_key,
    takes_tensors,
)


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

    @dataclass
    class default_keys:
        reward: Key = "reward"
        true_reward: Key = "true_reward"
        prior_mean: Key = "prior_mean"
        prior_std: Key = "prior_std"
        posterior_mean: Key = "posterior_mean"
        posterior_std: Key = "posterior_std"
        pixels: Key = "pixels"
        reco_pixels: Key = "reco_pixels"

    tensor_keys: default_keys
    lambda_kl: Tensor
    lambda_reco: Tensor
    lambda_reward: Tensor
    free_nats: Tensor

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
        self.configure(use_prioritized_weights=False)
        self.model = self.add_network("world_model", world_model)
        self.reco_loss, self.reward_loss = reco_loss or "l2", reward_loss or "l2"
        check_choice("reco_loss", self.reco_loss, ("l1", "l2", "smooth_l1"))
        check_choice("reward_loss", self.reward_loss, ("l1", "l2", "smooth_l1"))
        self.delayed_clamp, self.global_average = delayed_clamp, global_average
        self.register_coeff_buffer("lambda_kl", lambda_kl, within=(0, math.inf))
        self.register_coeff_buffer("lambda_reco", lambda_reco, within=(0, math.inf))
        self.register_coeff_buffer("lambda_reward", lambda_reward, within=(0, math.inf))
        self.register_coeff_buffer("free_nats", free_nats, within=(0, math.inf))
        self.declare_outputs(["loss_model_kl", "loss_model_reco", "loss_model_reward"])

    @property
    def in_keys(self) -> list[Key]:
        """The keys that the loss reads. The last two, which mark episodes, are optional."""
        later = [self.tensor_keys.pixels, self.tensor_keys.reward, "done"]
        return list(dict.fromkeys([*self.network_keys, *map(next_key, later), "is_init"]))

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Returns the terms, and the steps with their latent states."""
        step, keys = Step(self, tensordict), self.tensor_keys
        pixels, reward = step.read(next_key(keys.pixels)), step.read(next_key(keys.reward))
        given = step.data.copy().rename_key_(next_key(keys.reward), next_key(keys.true_reward))
        outputs = self.model.outputs(States(given, keys, step.reader))

        def output(key: Key) -> Tensor:
            return outputs.read(next_key(key), "Have the world model write it.")

        def error(guess: Tensor, key: Key, target: Tensor, kind: str) -> Tensor:
            check_same_shape("the model's guess", guess, next_key(key), target)
            errors = distance_loss(guess, target.detach(), kind).reshape(*given.shape, -1)
            return step.reduce(errors.mean(-1) if self.global_average else errors.sum(-1))

        prior = output(keys.prior_mean), output(keys.prior_std)
        posterior = output(keys.posterior_mean), output(keys.posterior_std)
        mask = step.mask(prior[0])
        kl = self.kl_loss(*prior, *posterior, **{} if mask is None else {"mask": mask})
        reco = error(output(keys.reco_pixels), keys.pixels, pixels, self.reco_loss)
        pay = error(output(keys.reward), keys.reward, reward, self.reward_loss)
        terms = {
            "loss_model_kl": self.lambda_kl * kl[None],
            "loss_model_reco": self.lambda_reco * reco[None],
            "loss_model_reward": self.lambda_reward * pay[None],
        }
        return self.pack(terms), outputs.data.detach()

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
        kl = gaussian_kl(posterior_mean, posterior_std, prior_mean, prior_std)
        if not self.global_average:
            kl, mask = kl.sum(-1), None if mask is None else mask[..., 0]
        return free_nats_loss(kl, self.free_nats, mask, of_mean=self.delayed_clamp)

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
