"""Deep deterministic policy gradient."""

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref._core.compat.entries import store, unbatched
from torchrl_modules_ref._core.keys import next_key
from torchrl_modules_ref.objectives._actions import one_each
from torchrl_modules_ref.objectives._calls import takes_tensors
from torchrl_modules_ref.objectives._deterministic import CRITIC_KEYS, acted, critic_target
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.value.choice import TD_ESTIMATORS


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

    default_keys = CRITIC_KEYS
    SUPPORTED_VALUE_ESTIMATORS = TD_ESTIMATORS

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
        self._configure(reduction, use_prioritized_weights, loss_function)
        self.delay_actor, self.delay_value = delay_actor, delay_value
        self._add_network("actor_network", actor_network, delay_actor)
        self._add_network("value_network", value_network, delay_value, separate_losses)
        written, read = self.actor_network.out_keys, self.value_network.in_keys
        self._action_keys = [key for key in written if key in read]
        if not self._action_keys:
            raise ValueError(
                f"value_network reads {read}, and none of the actor's outputs, {written}. Add the "
                "action to its in_keys."
            )
        figures = ["pred_value", "target_value", "pred_value_max", "target_value_max"]
        self.out_keys = ["loss_actor", "loss_value", *figures]
        self.make_value_estimator()

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        keys, inputs = self.tensor_keys, self._inputs()
        later = [key for key in inputs if key not in self._action_keys]
        return [*inputs, *map(next_key, [*later, keys.reward, keys.done, keys.terminated])]

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes both terms, and writes the priorities into ``tensordict``."""
        loss_value, figures = self.loss_value(tensordict)
        loss_actor, more = self.loss_actor(tensordict)
        return unbatched({"loss_actor": loss_actor, "loss_value": loss_value, **figures, **more})

    def loss_actor(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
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
        states, key = (
            acted(self, tensordict, self._action_keys),
            self.tensor_keys.state_action_value,
        )
        q = self._values("value_network", states, key, held_out=True)[0]
        return self._reduce(-q.squeeze(-1), tensordict), {}

    def loss_value(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the critic's loss and the figures, and writes the priorities.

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
            >>> _, figures = loss.loss_value(data)
            >>> figures["td_error"], figures["pred_value_max"], figures["target_value_max"]
            (tensor([9., 4.]), tensor(6.), tensor(5.))
        """
        key = self.tensor_keys.state_action_value
        with torch.no_grad():
            states = acted(self, self._next_states(tensordict), self._action_keys, at_next=True)
            next_value = self._values("value_network", states, key, target=True, at_next=True)[0]
            target = critic_target(self, tensordict, next_value)
        q = one_each(key, self._values("value_network", tensordict, key), target)[0]
        loss, q = self._reduce(self._distance(q, target), tensordict), q.detach()
        error = (q - target).square()
        store(tensordict, self.tensor_keys.priority, error)
        return loss, {
            "td_error": error,
            "pred_value": q,
            "target_value": target,
            "pred_value_max": q.max(),
            "target_value_max": target.max(),
        }
