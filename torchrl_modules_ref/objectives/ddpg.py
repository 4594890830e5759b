"""Deep deterministic policy gradient."""

from dataclasses import dataclass

from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref.functional import distance_loss
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.toolkit import (
    Action,
    Key,
    NetworkView,
    Part,
    States,
    Step,
    StepKeys,
    offer,
    takes_tensors,
)


class DDPGLoss(LossModule):
    r"""Deep deterministic policy gradient (Lillicrap et al., 2016).

    With the actor :math:`\mu`, the critic :math:`Q`, and their targets :math:`\mu'` and :math:`Q'`:

    .. math::

        L_Q = \ell\Big(Q(s, a),\; r + \gamma \, Q'\big(s', \mu'(s')\big)\Big), \qquad
        L_\mu = -Q\big(s, \mu(s)\big)

    The action is whatever the actor writes and the critic reads, under one key or several.

    Args:
        actor_network: A policy whose actions are differentiable.
        value_network: A critic of a state and an action.
        loss_function: The distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        delay_actor: Whether to keep a target actor, as the paper does. If not, :math:`\mu' = \mu`.
        delay_value: Whether to keep a target critic.
        separate_losses: Whether only the actor's loss trains a trunk that the networks share.
        reduction: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        use_prioritized_weights: Whether to weigh by ``"priority_weight"``. ``"auto"``: if present.

    Keys:
        Reads the networks' inputs, and under ``"next"`` those but the action, ``"reward"``,
        ``"done"`` and ``"terminated"`` (``[*batch, 1]``). Writes the squared error into its input as
        ``"td_error"`` (``[*batch]``). Returns ``"loss_actor"`` and ``"loss_value"``, and for the
        logs ``"td_error"``, ``"pred_value"`` and ``"target_value"`` (``[*batch]``),
        ``"pred_value_max"`` and ``"target_value_max"``.

    Examples:
        Here :math:`\mu(s) = 0.5 s` and :math:`Q(s, a) = s a`.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import Actor, ValueOperator
        >>> from torchrl_modules_ref.objectives import DDPGLoss
        >>> network = torch.nn.Linear(1, 1, bias=False)
        >>> network.weight.data = torch.tensor([[0.5]])
        >>> loss = DDPGLoss(Actor(network), ValueOperator(torch.mul, ["observation", "action"]))
        >>> data = TensorDict(observation=[3.0], action=[2.0])
        >>> data["next"] = {"observation": [4.0], "reward": [1.0], "done": [False]}
        >>> out = loss.make_value_estimator(gamma=0.25)(data)
        >>> out["loss_value"].item(), (3 * 2 - (1 + 0.25 * 4 * (0.5 * 4))) ** 2
        (9.0, 9.0)
        >>> out["loss_actor"].item(), -3 * (0.5 * 3)
        (-4.5, -4.5)

        The actor's gradient is :math:`-s^2`. None comes from its action in the critic's target.

        >>> (out["loss_actor"] + out["loss_value"]).backward()
        >>> network.weight.grad.item(), data["td_error"].item()
        (-9.0, 9.0)
    """

    @dataclass
    class default_keys(StepKeys):
        state_action_value: Key = "state_action_value"
        priority: Key = "td_error"
        priority_weight: Key = "priority_weight"

    tensor_keys: default_keys
    SUPPORTED_VALUE_ESTIMATORS = LossModule.TD_ESTIMATORS

    def __init__(
        self,
        actor_network: nn.Module,
        value_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_actor: bool = False,
        delay_value: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__()
        if isinstance(value_network, list | tuple):
            raise TypeError("DDPGLoss takes one value_network. TD3Loss takes several.")
        self.configure(reduction, use_prioritized_weights, loss_function)
        self.delay_actor, self.delay_value = delay_actor, delay_value
        self.actor = self.add_network("actor_network", actor_network, None, target=delay_actor)
        self.critic = self.add_network(
            "value_network",
            value_network,
            "state_action_value",
            target=delay_value,
            actor=self.actor,
            separate=separate_losses,
        )
        written, read = self.actor.out_keys, self.critic.in_keys
        both = [key for key in written if self.critic.reads(key)]
        # A trunk may overwrite the observation, and an actor may read its last action.
        self._actions = [key for key in both if key not in self.actor.in_keys] or both
        if not self._actions:
            raise ValueError(
                f"value_network reads {read}, and none of the actor's outputs, {written}. Add the "
                "action to its in_keys."
            )
        metrics = ["pred_value", "target_value", "pred_value_max", "target_value_max"]
        self.declare_outputs(["loss_actor", "loss_value", *metrics])
        self.make_value_estimator()

    @property
    def action_keys(self) -> list[Key]:
        """The keys that the actor writes and the critic reads."""
        return self._actions

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes both terms, and writes the priorities into ``tensordict``."""
        step = self.critic.encode(Step(self, tensordict))
        loss_value, metrics = offer(self.loss_value, tensordict, encoded=step)
        loss_actor, more = offer(self.loss_actor, tensordict, encoded=step)
        return self.pack({"loss_actor": loss_actor, "loss_value": loss_value, **metrics, **more})

    def compute_target(self, tensordict: TensorDictBase) -> Tensor:
        """Returns the critic's target, of shape ``[*batch]``."""
        step = Step(self, tensordict)
        action = self._action(self.actor.target, step.next)
        return step.td_target(self.critic.target(step.next, action))

    def loss_value(self, tensordict: TensorDictBase, *, encoded: Step | None = None) -> Part:
        """Returns the critic's loss and the metrics, and writes the priorities.

        Examples:
            Both episodes end, so each target is a reward. Here :math:`Q(s, a) = s a`.

            >>> import torch
            >>> from tensordict import TensorDict
            >>> from torchrl_modules_ref.modules import Actor, ValueOperator
            >>> from torchrl_modules_ref.objectives import DDPGLoss
            >>> loss = DDPGLoss(Actor(torch.clone), ValueOperator(torch.mul, ["observation", "action"]))
            >>> s = torch.tensor([[1.0], [3.0]], requires_grad=True)
            >>> data = TensorDict(observation=s, action=[[2.0], [2.0]], batch_size=[2])
            >>> data["next"] = {"observation": s, "reward": [[5.0], [4.0]], "done": [[True], [True]]}
            >>> _, metrics = loss.loss_value(data)
            >>> metrics["td_error"], metrics["pred_value_max"], metrics["target_value_max"]
            (tensor([9., 4.]), tensor(6.), tensor(5.))
        """
        step, y = encoded or Step(self, tensordict), self.compute_target(tensordict).detach()
        q = self.critic(step)
        loss, q = step.reduce(distance_loss(q, y, self.loss_function)), q.detach()
        step.write(self.tensor_keys.priority, error := (q - y).square())
        metrics = {"td_error": error, "pred_value": q, "target_value": y}
        return loss, metrics | {"pred_value_max": q.max(), "target_value_max": y.max()}

    def loss_actor(self, tensordict: TensorDictBase, *, encoded: Step | None = None) -> Part:
        """Returns the actor's loss, and an empty dictionary.

        Examples:
            A shared trunk gives :math:`h = w s`. The action is :math:`h`, and :math:`Q = v h a`. With
            ``separate_losses``, only the actor's loss reaches :math:`w`. It never reaches :math:`v`.

            >>> import torch
            >>> from tensordict import TensorDict
            >>> from torchrl_modules_ref import modules, objectives
            >>> w, v = (torch.nn.Linear(1, 1, bias=False) for _ in range(2))
            >>> w.weight.data, v.weight.data = torch.tensor([[2.0]]), torch.tensor([[3.0]])
            >>> trunk = modules.SafeModule(w, ["observation"], ["h"])
            >>> product = modules.SafeModule(torch.mul, ["h", "action"], ["ha"])
            >>> actor = modules.SafeSequential(trunk, modules.Actor(torch.clone, ["h"]))
            >>> head = modules.SafeModule(v, ["ha"], ["state_action_value"])
            >>> critic = modules.SafeSequential(trunk, product, head)
            >>> loss = objectives.DDPGLoss(actor, critic, separate_losses=True)
            >>> data = TensorDict(observation=[1.0], action=[1.0])
            >>> data["next"] = {"observation": [1.0], "reward": [0.0], "done": [True]}
            >>> for term, _ in (loss.loss_actor(data), loss.loss_value(data)):
            ...     print(torch.autograd.grad(term, [w.weight, v.weight], allow_unused=True))
            (tensor([[-6.]]), None)
            (None, tensor([[24.]]))
            >>> [x.requires_grad for x in loss.value_network_params.values(True, True)]
            [False, True]
            >>> loss.target_actor_network_params.requires_grad  # with no target, the actor's own
            False
        """
        step = encoded or Step(self, tensordict)
        action = self.actor.differentiable(step, self._action(self.actor, step))
        return step.reduce(-self.critic.frozen(step, action)), {}

    def _action(self, actor: NetworkView, states: States) -> Action:
        outputs = actor.outputs(states)
        return {key: outputs.read(key) for key in self.action_keys}
