"""Implicit Q-learning, for discrete actions."""

import torch
from torch import Tensor, nn

from torchrl_modules_ref.data import TensorSpec
from torchrl_modules_ref.functional import action_value
from torchrl_modules_ref.objectives.iql.continuous import IQLLoss
from torchrl_modules_ref.objectives.toolkit import (
    Networks,
    NetworkView,
    Step,
    action_space_of,
    check_choice,
)


class DiscreteIQLLoss(IQLLoss):
    r"""Implicit Q-learning for discrete actions, with critics that value every action at once.

    The equations and the parts are those of :class:`IQLLoss`. A stored action that the actor masks
    adds nothing to the actor's loss.

    Args:
        actor_network: An actor with a categorical or a one-hot distribution.
        qvalue_network: A critic that writes ``"state_action_value"`` (``[*batch, n]``) from a state,
            a list of them, or a function that builds one.
        value_network: A critic of a state.
        action_space: ``"categorical"``, ``"one_hot"`` or a spec. By default, the action's shape tells.
        num_qvalue_nets: The number of critics.
        loss_function: Their distance from the target: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        temperature: β, an inverse temperature: 0 clones the data, and more is greedier.
        expectile: τ. At 0.5, :math:`V` is the mean value of the stored actions. Near 1, the best.
        separate_losses: Whether only the actor's loss trains a trunk that the networks share.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps ``"entropy"``, as a
            non-tensor entry. Otherwise it is left out.
        use_prioritized_weights: Whether to weigh by ``"priority_weight"``. ``"auto"``: if present.

    Keys:
        As for :class:`IQLLoss`. ``"action"`` is ``[*batch]``, or ``[*batch, n]`` if one-hot.

    Examples:
        The observation serves as the Q-values and as the policy's odds, and :math:`V` is its mean.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import ProbabilisticActor, SafeModule, ValueOperator
        >>> from torchrl_modules_ref.objectives import DiscreteIQLLoss
        >>> network = SafeModule(torch.log, ["observation"], ["logits"])
        >>> categorical = torch.distributions.Categorical
        >>> actor = ProbabilisticActor(network, ["logits"], distribution_class=categorical)
        >>> critic = SafeModule(torch.clone, ["observation"], ["state_action_value"])
        >>> value = ValueOperator(lambda x: x.mean(-1, keepdim=True))
        >>> loss = DiscreteIQLLoss(actor, critic, value, num_qvalue_nets=1, expectile=0.75)
        >>> data = TensorDict(observation=[[2.0, 6.0]], action=[0], batch_size=[1])
        >>> data["next"] = {"observation": [[4.0, 8.0]], "reward": [[1.0]], "done": [[False]]}
        >>> out = loss.make_value_estimator(gamma=0.5)(data)
        >>> out["loss_qvalue"].item(), abs(2 - (1 + 0.5 * 6)) - 0.5
        (1.5, 1.5)
        >>> out["loss_value"].item(), (1 - 0.75) * (2 - 4) ** 2
        (1.0, 1.0)
        >>> out["loss_actor"], -torch.tensor(2.0 - 4).exp() * torch.tensor(2 / 8).log()
        (tensor(0.1876), tensor(0.1876))
    """

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Networks,
        value_network: nn.Module,
        *,
        action_space: str | TensorSpec | None = None,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        temperature: float = 1.0,
        expectile: float = 0.5,
        separate_losses: bool = False,
        reduction: str | None = None,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__(
            actor_network,
            qvalue_network,
            value_network,
            num_qvalue_nets=num_qvalue_nets,
            loss_function=loss_function,
            temperature=temperature,
            expectile=expectile,
            separate_losses=separate_losses,
            reduction=reduction,
            scalar_output_mode=scalar_output_mode,
            use_prioritized_weights=use_prioritized_weights,
        )
        self.action_space = None if action_space is None else action_space_of(action_space)
        check_choice("action_space", self.action_space, (None, "categorical", "one_hot"))

    def stored_log_prob(self, step: Step) -> Tensor:
        """Returns the actor's log-probability of the stored action, or 0 if that is masked."""
        log_pi = super().stored_log_prob(step)
        return log_pi.masked_fill(log_pi.isneginf(), 0)

    def stored_values(self, critics: NetworkView, step: Step) -> Tensor:
        """Returns each critic's value of the stored action, ``[critics, *batch]``."""
        action, q = step.action, critics.read(step)
        one_hot = (
            self.action_space == "one_hot" if self.action_space else action.shape == q.shape[1:]
        )
        return torch.stack([action_value(each, action, one_hot) for each in q])
