"""Q-learning of distributions of returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref.functional import categorical_projection, cross_entropy
from torchrl_modules_ref.modules import DistributionalQValueModule
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.toolkit import (
    Greedy,
    Key,
    ReplayKeys,
    Step,
    check_choice,
    takes_tensors,
)
from torchrl_modules_ref.objectives.value import TD0Estimator, ValueEstimatorBase
from torchrl_modules_ref.objectives.value.choice import ValueEstimators


class DistributionalDQNLoss(LossModule):
    r"""The loss of C51 (Bellemare et al., 2017), with the next action chosen as in double DQN.

    The network gives each atom :math:`z_i` a probability :math:`p_i(s, a)`, and its target gives
    :math:`p'_i`. With :math:`a^*` the network's greedy action in :math:`s'`:

    .. math::

        L = -\sum_i m_i \log p_i(s, a), \qquad
        m = \sum_j p'_j(s', a^*) \, \Phi(r + \gamma z_j)

    :math:`\Phi` clips a return to the support, and shares it between the two atoms around it so that
    its mean stays. After a terminated step, or with no legal next action, the return is :math:`r`. A
    step whose own action is masked does not count.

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

    @dataclass
    class default_keys(ReplayKeys):
        action_value: Key = "action_value"
        steps_to_next_obs: Key = "steps_to_next_obs"

    tensor_keys: default_keys
    SUPPORTED_VALUE_ESTIMATORS = (ValueEstimators.TD0,)
    renamed_state: Mapping[str, str | None] = {"gamma": "_value_estimator.gamma"}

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
        self.configure(reduction, use_prioritized_weights)
        self.critic = self.add_network(
            "value_network", value_network, "action_value", target=delay_value
        )
        self.greedy = Greedy(value_network)
        self.action_space, self.delay_value = self.greedy.action_space, delay_value
        support = self._support()
        check_choice("action_space", self.action_space, ("categorical", "one_hot"))
        if len(support) < 2 or not (support.is_meta or (support.diff() > 0).all()):
            raise ValueError(f"The support needs two or more increasing atoms, got {support}.")
        self.declare_outputs(["loss"])
        super().make_value_estimator(gamma=gamma)

    @property
    def gamma(self) -> Tensor:
        """The discount. It can be assigned."""
        return self.value_estimator.gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        if not 0 <= value <= 1:
            raise ValueError(f"gamma must lie in [0, 1], got {value}.")
        self.gamma.fill_(value)

    @property
    def in_keys(self) -> list[Key]:
        """The keys that the loss reads."""
        return [*super().in_keys, self.tensor_keys.steps_to_next_obs]

    def make_value_estimator(
        self, value_type: ValueEstimators | ValueEstimatorBase | None = None, **hyperparams: object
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
        step = Step(self, tensordict)
        log_probs = self.critic.read(step)
        log_p = self._of_action(log_probs, step.action)
        losses = cross_entropy(log_p, self.compute_target(tensordict))
        legal = self.greedy.allows(log_probs[..., 0, :], step.action)
        losses = losses if legal is None else losses.where(legal, 0)
        loss = step.reduce(losses, legal)
        step.write(self.tensor_keys.priority, losses.unsqueeze(-1))
        return self.pack({"loss": loss})

    def compute_target(self, tensordict: TensorDictBase) -> Tensor:
        """Returns :math:`m`, of shape ``[*batch, atoms]``."""
        step, keys, z = Step(self, tensordict), self.tensor_keys, self._support()
        with torch.no_grad():
            online = self.critic.outputs(step.next)
        later = self.critic.target.outputs(step.next) if self.delay_value else online
        best = online.read(self.greedy.action_key or keys.action)
        log_probs = later.read(keys.action_value)
        # Not exp(): a state may have no legal action. Its mass must still be 1, all on a return of 0.
        p = self._of_action(log_probs, best).softmax(-1)
        returns, legal = z.to(p.dtype).expand_as(p), self.greedy.allows(log_probs[..., 0, :], best)
        returns = returns if legal is None else returns.where(legal.unsqueeze(-1), 0)
        return categorical_projection(step.td_target(returns, atoms=True), p, z)

    def _of_action(self, log_probs: Tensor, action: Tensor) -> Tensor:
        """Picks an action's log-probabilities from ``[*batch, atoms, actions]``."""
        *batch, atoms, actions = log_probs.shape
        indices = torch.arange(actions, device=log_probs.device).expand(*batch, actions)
        index = self.greedy.value(indices, action)[..., None, None].expand(*batch, 1, atoms)
        return log_probs.mT.gather(-2, index).squeeze(-2)

    def _support(self) -> Tensor:
        if not isinstance(self.greedy.head, DistributionalQValueModule):
            raise TypeError(
                "value_network needs a DistributionalQValueModule, which holds the atoms. Wrap the "
                "network in a DistributionalQValueActor."
            )
        return self.greedy.head.support
