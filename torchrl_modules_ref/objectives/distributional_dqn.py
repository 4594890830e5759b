"""Q-learning of distributions of returns."""

from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import check_choice, check_unit_interval, require
from torchrl_modules_ref._core.keys import STEP_KEYS, next_key
from torchrl_modules_ref.modules import DistributionalQValueModule
from torchrl_modules_ref.objectives._actions import value_of
from torchrl_modules_ref.objectives._calls import takes_tensors
from torchrl_modules_ref.objectives._evaluation import evaluate
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.dqn import greedy_head
from torchrl_modules_ref.objectives.value.base import ValueEstimatorBase
from torchrl_modules_ref.objectives.value.choice import ValueEstimators
from torchrl_modules_ref.objectives.value.td import TD0Estimator


class DistributionalDQNLoss(LossModule):
    r"""The loss of C51 (Bellemare et al., 2017), with the next action chosen as in double DQN.

    The network gives each atom :math:`z_i` a probability :math:`p_i(s, a)`, and its target gives
    :math:`p'_i`. With :math:`a^*` the network's greedy action in :math:`s'`:

    .. math::

        L = -\sum_i m_i \log p_i(s, a), \qquad
        m = \sum_j p'_j(s', a^*) \, \Phi(r + \gamma z_j)

    :math:`\Phi` clips a return to the support, and shares it between the two atoms around it so that
    its mean stays. After a terminated step, the return is :math:`r`.

    Args:
        value_network: A :class:`~torchrl_modules_ref.modules.DistributionalQValueActor`, or a
            sequence with a :class:`~torchrl_modules_ref.modules.DistributionalQValueModule`. Its
            atoms must increase, and need not be evenly spaced.
        gamma: The discount.
        delay_value: Whether to keep a target network. If not, :math:`p' = p`.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        use_prioritized_weights: Whether to weigh by ``"priority_weight"``. ``"auto"``: if present.

    Keys:
        Reads what :class:`DQNLoss` reads, and ``"steps_to_next_obs"`` if present, as the power of γ.
        Writes each step's loss into its input as ``"td_error"`` (``[*batch, 1]``). Returns ``"loss"``.

    Examples:
        The atoms are 0, 2 and 4, and the observation holds the probabilities of the only action.
        The next atoms move to 0.5, 1.5 and 2.5.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import DistributionalQValueActor
        >>> from torchrl_modules_ref.objectives import DistributionalDQNLoss
        >>> atoms = torch.tensor([0.0, 2.0, 4.0])
        >>> actor = DistributionalQValueActor(torch.log, atoms, action_space="categorical")
        >>> data = TensorDict(observation=[[0.6], [0.3], [0.1]], action=0)
        >>> data["next"] = {"observation": [[0.2], [0.3], [0.5]], "reward": [0.5], "done": [False]}
        >>> shares = torch.tensor([[0.75, 0.25, 0], [0.25, 0.75, 0], [0, 0.75, 0.25]])
        >>> m = torch.tensor([0.2, 0.3, 0.5]) @ shares
        >>> DistributionalDQNLoss(actor, gamma=0.5)(data)["loss"], -m @ data["observation"].log()
        (tensor(1.1853), tensor([1.1853]))

        The priority is the loss, without its gradient.

        >>> _ = data["observation"].requires_grad_()
        >>> DistributionalDQNLoss(actor, gamma=0.5)(data)["loss"].requires_grad, data["td_error"]
        (True, tensor([1.1853]))
    """

    default_keys = STEP_KEYS(
        action="action",
        action_value="action_value",
        priority="td_error",
        priority_weight="priority_weight",
        steps_to_next_obs="steps_to_next_obs",
    )
    SUPPORTED_VALUE_ESTIMATORS = (ValueEstimators.TD0,)

    def __init__(
        self,
        value_network: nn.Module,
        *,
        gamma: float,
        delay_value: bool = True,
        reduction: str | None = None,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__()
        self._configure(reduction, use_prioritized_weights)
        self._add_network("value_network", value_network, delay_value)
        if not any(isinstance(m, DistributionalQValueModule) for m in value_network.modules()):
            raise TypeError(
                "value_network needs a DistributionalQValueModule, which holds the atoms. Wrap the "
                "network in a DistributionalQValueActor."
            )
        # Kept out of the children, or the state dict would have the support once more.
        self.__dict__["_head"], self.action_space = greedy_head(value_network, None)
        check_choice("action_space", self.action_space, ("categorical", "one_hot"))
        support = self._head.support
        if len(support) < 2 or not (support.is_meta or (support.diff() > 0).all()):
            raise ValueError(f"The support needs two or more increasing atoms, got {support}.")
        self.delay_value, self.out_keys = delay_value, ["loss"]
        super().make_value_estimator(gamma=gamma)

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        return [*self._step_keys(), self.tensor_keys.steps_to_next_obs]

    @property
    def gamma(self) -> Tensor:
        """The discount. It can be assigned."""
        return self.value_estimator.gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        check_unit_interval("gamma", value)
        self.value_estimator.gamma = value

    def make_value_estimator(
        self, value_type: ValueEstimators | ValueEstimatorBase | None = None, **hyperparams: Any
    ) -> Self:
        """Replaces the estimator that moves the atoms. It must be TD(0), and keeps γ by default."""
        if not isinstance(value_type, ValueEstimatorBase):
            hyperparams.setdefault("gamma", self.gamma)
        elif not isinstance(value_type, TD0Estimator):
            raise NotImplementedError(
                f"Atoms need a TD0Estimator, not {type(value_type).__name__}."
            )
        return super().make_value_estimator(value_type, **hyperparams)

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes the loss, and writes the priorities into ``tensordict``."""
        action = require(tensordict, self.tensor_keys.action, self)
        log_probs = self._log_probs(action, evaluate(self.value_network, tensordict, self))
        with torch.no_grad():
            states = self._next_states(tensordict)
            later = online = evaluate(self.value_network, states, self, at_next=True)
            if self.delay_value:
                later = evaluate(self._target("value_network"), states, self, at_next=True)
            # Not exp(): a last state may have no legal action, and its mass must still be 1.
            probs = self._log_probs(online.get(self._head.out_keys_source[0]), later).softmax(-1)
            target = _project(self._returns(tensordict, probs), probs, self._head.support)
        losses = -(target * torch.where(target == 0, 0, log_probs)).sum(-1)
        loss = self._reduce(losses, tensordict)
        tensordict.set(self.tensor_keys.priority, losses.detach().unsqueeze(-1))
        return TensorDict(loss=loss)

    def _log_probs(self, action: Tensor, outputs: TensorDictBase) -> Tensor:
        """Picks an action's log-probabilities, ``[..., atoms]``."""
        log_probs = require(outputs, self.tensor_keys.action_value, self)
        *batch, atoms, actions = log_probs.shape
        indices = torch.arange(actions, device=log_probs.device).expand(*batch, actions)
        index = value_of(action, indices, self.action_space, self.tensor_keys.action)
        return log_probs.mT.gather(-2, index.unsqueeze(-1).expand(*batch, 1, atoms)).squeeze(-2)

    def _returns(self, tensordict: TensorDictBase, probs: Tensor) -> Tensor:
        """Returns r + γz for each atom, in the shape of ``probs``."""
        key, wanted = next_key(self.tensor_keys.reward), (*probs.shape[:-1], 1)
        if (reward := require(tensordict, key, self)).shape != wanted:
            raise ValueError(f"{key!r} has shape {list(reward.shape)}, but needs {list(wanted)}.")
        steps = tensordict.copy().set(key, reward.expand_as(probs))
        return self._td_target(steps, self._head.support.to(probs.dtype).expand_as(probs))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}gamma" in state:  # where TorchRL keeps it
            state[f"{prefix}_value_estimator.gamma"] = state.pop(f"{prefix}gamma")
        super()._load_from_state_dict(state, prefix, *args)


def _project(returns: Tensor, probs: Tensor, support: Tensor) -> Tensor:
    """Shares the probability of each return between the two atoms around it."""
    support = support.to(returns.dtype)
    lower = torch.bucketize(returns.contiguous(), support[1:-1])
    above = ((returns - support.take(lower)) / support.diff().take(lower)).clamp(0, 1)
    rising = probs * above.to(probs.dtype)
    target = torch.zeros_like(probs).scatter_add(-1, lower, probs - rising)
    return target.scatter_add(-1, lower + 1, rising)
