"""Dreamer's actor and critic, which learn from imagined trajectories."""

from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import set_interaction_type
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import (
    check_choice,
    check_positive_int,
    check_same_shape,
    check_unit_interval,
    require,
)
from torchrl_modules_ref._core.compat.entries import stack
from torchrl_modules_ref._core.compat.tracing import is_traced
from torchrl_modules_ref._core.keys import STEP_KEYS, Keys, next_key
from torchrl_modules_ref._core.modes import ExplorationType
from torchrl_modules_ref.envs import EnvBase
from torchrl_modules_ref.objectives._calls import takes_tensors
from torchrl_modules_ref.objectives._evaluation import evaluate
from torchrl_modules_ref.objectives._gradients import only_to
from torchrl_modules_ref.objectives._reduction import DISTANCES, distance_loss, reduce
from torchrl_modules_ref.objectives._steps import PADDING_MASKS
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.value.choice import TD_ESTIMATORS, ValueEstimators


class DreamerActorLoss(LossModule):
    r"""The loss of Dreamer's actor (Hafner et al., 2020).

    From each given state, the actor draws :math:`H` actions in the world model. Its gradient comes
    back through the imagined states, rewards and values, and reaches no weights but its own.

    .. math::

        L = -\sum_{t=0}^{H-1} \gamma^t G_t, \qquad
        G_t = r_t + \gamma \big((1 - \lambda) V(s_{t+1}) + \lambda G_{t+1}\big), \qquad G_H = V(s_H)

    Set γ and λ with :meth:`make_value_estimator`. If the model predicts that an episode
    terminates, nothing after that counts. The critic is not among the loss's parameters.

    Args:
        actor_model: A policy of the state and the belief, whose actions are differentiable.
        value_model: A critic of the state and the belief.
        model_based_env: The environment to imagine in, such as a :class:`~.DreamerEnv`.
        imagination_horizon: :math:`H`.
        discount_loss: Whether to weigh step :math:`t` by :math:`\gamma^t`, and not by 1.

    Keys:
        Reads ``"state"`` and ``"belief"`` (``[*batch, width]``). Returns two tensordicts. The first
        has ``"loss_actor"``. The second is the imagined trajectories (``[*batch, H]``), detached
        and with :math:`G_t` as ``"lambda_target"``, for :class:`DreamerValueLoss`.

    Examples:
        The action doubles the state, from 1 to 2 to 4. The reward is the action, and :math:`V = 3s`.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl_modules_ref.envs import DreamerEnv
        >>> from torchrl_modules_ref.modules import Actor, ValueOperator
        >>> from torchrl_modules_ref.objectives import DreamerActorLoss
        >>> model = TensorDictModule(lambda s, a: (s + a, a), ["state", "action"], ["state", "reward"])
        >>> network = torch.nn.Linear(1, 1, bias=False)
        >>> network.weight.data = torch.ones(1, 1)
        >>> actor, critic = Actor(network, ["state"]), ValueOperator(lambda s: 3 * s, ["state"])
        >>> loss = DreamerActorLoss(actor, critic, DreamerEnv(model, 1, 1), imagination_horizon=2)
        >>> loss = loss.make_value_estimator(gamma=0.5, lmbda=0.25)
        >>> out, dream = loss(TensorDict(state=[1.0], belief=[0.0]))
        >>> last = 2 + 0.5 * 12
        >>> first = 1 + 0.5 * (0.75 * 6 + 0.25 * last)
        >>> dream["lambda_target"].tolist(), (first, last)
        ([[4.25], [8.0]], (4.25, 8.0))
        >>> out["loss_actor"].item(), -(first + 0.5 * last)
        (-8.25, -8.25)
        >>> out["loss_actor"].requires_grad, dream.requires_grad
        (True, False)
    """

    default_keys = STEP_KEYS(belief="belief", value="state_value")
    default_value_estimator = ValueEstimators.TDLambda
    SUPPORTED_VALUE_ESTIMATORS = TD_ESTIMATORS

    def __init__(
        self,
        actor_model: nn.Module,
        value_model: nn.Module,
        model_based_env: EnvBase,
        *,
        imagination_horizon: int = 15,
        discount_loss: bool = True,
    ) -> None:
        super().__init__()
        if not (self.is_tdmodule_compatible(value_model) and isinstance(model_based_env, EnvBase)):
            raise TypeError(
                "value_model must be a tensordict module and model_based_env an environment, got "
                f"{type(value_model).__name__} and {type(model_based_env).__name__}."
            )
        self._configure("mean")
        self._add_network("actor_model", actor_model)
        self.model_based_env = model_based_env
        model_based_env._layout()  # worked out in the first call, it would cause a second compilation
        # Not a child: the critic belongs to its own loss, which saves it.
        self.__dict__["value_model"] = value_model
        self.__dict__["_imagination"] = _Imagination(model_based_env, value_model)
        self.imagination_horizon = check_positive_int("imagination_horizon", imagination_horizon)
        self.discount_loss = discount_loss
        self._declare_outputs(["loss_actor"])
        self.make_value_estimator()

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        return ["state", self.tensor_keys.belief]

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """DistributedDataParallel would wait for the world model's gradients, which never come."""
        own = set(self.actor_model.parameters())
        return [name for name, x in self.named_parameters(remove_duplicate=False) if x not in own]

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Moves or casts the loss, and with it the critic and the environment."""
        self.value_model.to(*args, **kwargs)
        self.model_based_env.to(*args, **kwargs)
        return super().to(*args, **kwargs)

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Returns the loss, and the imagined trajectories."""
        keys, imagination = self.tensor_keys, self._imagination
        start = {key: require(tensordict, key, self).detach() for key in self.in_keys}
        arguments = self, TensorDict(start, tensordict.shape)
        if is_traced():
            weights = {
                k: w.detach() for k, w in imagination.named_parameters(remove_duplicate=False)
            }
            dream, value = torch.func.functional_call(
                imagination, weights, arguments, tie_weights=False
            )
        else:
            dream, value = imagination(*arguments)
        reward = require(dream, next_key(keys.reward), self)
        check_same_shape(next_key(keys.reward), reward, keys.value, value)
        terminated = require(dream, next_key(keys.terminated), self)
        over = _after(terminated, tensordict.ndim)
        target = self.lambda_target(reward.where(~over, 0), value.where(~(over | terminated), 0))
        gamma = self.value_estimator.gamma if self.discount_loss else None
        loss = -self._reduce(_sum_over_time(target, gamma, tensordict.ndim), tensordict)
        if not is_traced():
            loss = only_to(loss, [w for w in self.actor_model.parameters() if w.requires_grad])
        dream = dream.detach().set("lambda_target", target.detach())
        for key in filter(
            None, PADDING_MASKS if self.loss_mask_key == "auto" else [self.loss_mask_key]
        ):
            if (mask := tensordict.get(key, None)) is not None:
                dream.set(key, mask.reshape(*tensordict.shape, 1).expand(dream.shape))
        dream.names = [None] * tensordict.ndim + ["time"]
        return self._outputs({"loss_actor": loss}, tensordict), dream

    def lambda_target(self, reward: Tensor, value: Tensor) -> Tensor:
        """Returns :math:`G_t`, from the rewards and the next states' values (``[*batch, H, 1]``)."""
        keys, never = self.tensor_keys, torch.zeros_like(reward, dtype=torch.bool)
        steps = {next_key(keys.reward): reward, next_key(keys.done): never}
        return self.value_estimator.value_estimate(
            TensorDict(steps, reward.shape[:-1]), next_value=value
        )


class _Imagination(nn.Module):
    """The networks that the actor's gradient passes through, as one module to hold out."""

    def __init__(self, env: EnvBase, critic: nn.Module) -> None:
        super().__init__()
        self.env, self.critic = env, critic

    def forward(self, loss: DreamerActorLoss, state: TensorDictBase) -> tuple[Any, Tensor]:
        """Returns trajectories, and the values of their next states."""
        steps = []
        with set_interaction_type(ExplorationType.RANDOM, thread_local=True):
            for _ in range(loss.imagination_horizon):
                steps.append(self.env.step(evaluate(loss.actor_model, state, loss)))
                state = steps[-1].get("next").select(*loss.in_keys)
        dream = stack(steps, state.ndim)
        valued = evaluate(self.critic, dream.get("next"), loss)
        return dream, require(valued, loss.tensor_keys.value, loss)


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

    default_keys = Keys(value="state_value", terminated="terminated")

    def __init__(
        self,
        value_model: nn.Module,
        value_loss: str | None = None,
        discount_loss: bool = True,
        gamma: float = 0.99,
    ) -> None:
        super().__init__()
        self._configure("mean")
        self._add_network("value_model", value_model)
        self.value_loss, self.discount_loss = value_loss or "l2", discount_loss
        check_choice("value_loss", self.value_loss, DISTANCES)
        check_unit_interval("gamma", gamma)
        self._register_coefficient("gamma", gamma, self._device())
        self._declare_outputs(["loss_value"])

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        return [*self._inputs(), "lambda_target", next_key(self.tensor_keys.terminated)]

    @takes_tensors
    def forward(self, fake_data: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Returns the loss, and ``fake_data``."""
        keys, time = self.tensor_keys, fake_data.ndim - 1
        if time < 0:
            raise ValueError("DreamerValueLoss needs a batch_size of [*batch, time], but got [].")
        fix = "Pass the second result of DreamerActorLoss."
        target = require(fake_data, "lambda_target", self, fix).detach()
        value = require(evaluate(self.value_model, fake_data, self), keys.value, self)
        check_same_shape(keys.value, value, "lambda_target", target)
        errors = distance_loss(value, target, self.value_loss)
        if (terminated := fake_data.get(next_key(keys.terminated), None)) is not None:
            check_same_shape(next_key(keys.terminated), terminated, "lambda_target", target)
            errors = errors.where(~_after(terminated, time), 0)
        mask = self._mask(errors, fake_data)
        errors = errors if mask is None else errors.where(mask, 0)
        sums = _sum_over_time(errors, self.gamma if self.discount_loss else None, time)
        real = None if mask is None else mask.flatten(time).any(-1)
        return self._outputs({"loss_value": reduce(sums, "mean", real, None)}, fake_data), fake_data


def _after(terminated: Tensor, time: int) -> Tensor:
    """Marks the steps that come after a terminated one."""
    return terminated.cumsum(time) > terminated


def _sum_over_time(x: Tensor, gamma: Tensor | None, time: int) -> Tensor:
    x = x.reshape(*x.shape[: time + 1], -1).sum(-1)
    if gamma is not None:
        x = x * (gamma ** torch.arange(x.shape[-1], device=x.device)).to(x.dtype)
    return x.sum(-1)
