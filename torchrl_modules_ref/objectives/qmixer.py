"""Q-learning for a team, whose value is mixed from its agents' values."""

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import check_same_shape, require
from torchrl_modules_ref._core.keys import STEP_KEYS, next_key
from torchrl_modules_ref.objectives._actions import value_of
from torchrl_modules_ref.objectives._calls import takes_tensors
from torchrl_modules_ref.objectives._evaluation import evaluate
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.dqn import greedy_head
from torchrl_modules_ref.objectives.value.choice import TD_ESTIMATORS


class QMixerLoss(LossModule):
    r"""The loss of QMIX (Rashid et al., 2018) and of VDN (Sunehag et al., 2018).

    A mixer :math:`f` makes the team's value from each agent's :math:`Q_i`. With primes for targets:

    .. math::

        L = \ell\Big(f\big(Q_1(o_1, a_1), \dots, Q_n(o_n, a_n), s\big),\;
        r + \gamma f'\big(\max_a Q'_1(o'_1, a), \dots, \max_a Q'_n(o'_n, a), s'\big)\Big)

    Args:
        local_value_network: The agents' greedy policy, such as a
            :class:`~torchrl_modules_ref.modules.QValueActor` with keys under ``"agents"``.
        mixer_network: A tensordict module from ``("agents", "chosen_action_value")``, and any state,
            to ``"chosen_action_value"``.
        loss_function: The distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        delay_value: Whether to keep targets of both networks.
        action_space: ``"categorical"``, ``"one_hot"`` or ``"mult_one_hot"``. Defaults to the
            policy's.
        use_prioritized_weights: Whether to weigh by ``"priority_weight"``. ``"auto"``: if present.

    Keys:
        Reads the networks' inputs, at the root and under ``"next"``; ``("agents", "action")``
        (``[*batch, agents]``, or ``[*batch, agents, n]`` if one-hot); and the team's ``"reward"``,
        ``"done"`` and ``"terminated"`` under ``"next"`` (``[*batch, 1]``). Writes the squared error
        into its input as ``"td_error"`` (``[*batch, 1]``). Returns ``"loss"``.

    Examples:
        Each of two agents observes its own Q-values, and the mixer adds them.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.modules import QValueActor, SafeModule, VDNMixer
        >>> from torchrl_modules_ref.objectives import QMixerLoss
        >>> agents = QValueActor(
        ...     torch.clone,
        ...     action_space="categorical",
        ...     action_value_key=("agents", "action_value"),
        ...     action_key=("agents", "action"),
        ...     chosen_action_value_key=("agents", "chosen_action_value"),
        ... )
        >>> mixer = SafeModule(VDNMixer(2, "cpu"), [agents.out_keys[-1]], ["chosen_action_value"])
        >>> data = TensorDict(observation=[[1.0, 2.0], [3.0, 9.0]], agents={"action": [1, 0]})
        >>> data["next"] = {"observation": [[4.0, 6.0], [8.0, 5.0]], "reward": [1.0], "done": [False]}
        >>> loss = QMixerLoss(agents, mixer).make_value_estimator(gamma=0.5)
        >>> loss(data)["loss"].item(), data["td_error"].item(), (2 + 3 - (1 + 0.5 * (6 + 8))) ** 2
        (9.0, 9.0, 9.0)
    """

    default_keys = STEP_KEYS(
        action=("agents", "action"),
        action_value=("agents", "action_value"),
        local_value=("agents", "chosen_action_value"),
        global_value="chosen_action_value",
        priority="td_error",
        priority_weight="priority_weight",
        advantage="advantage",
        value_target="value_target",
    )
    SUPPORTED_VALUE_ESTIMATORS = TD_ESTIMATORS

    def __init__(
        self,
        local_value_network: nn.Module,
        mixer_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        action_space: str | None = None,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__()
        self._configure(None, use_prioritized_weights, loss_function)
        self._add_network("local_value_network", local_value_network, delay_value)
        self._add_network("mixer_network", mixer_network, delay_value)
        _, self.action_space = greedy_head(local_value_network, action_space)
        self.delay_value, self.out_keys = delay_value, ["loss"]
        self.make_value_estimator()

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that the loss reads."""
        return self._step_keys()

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes the loss, and writes the priorities into ``tensordict``."""
        keys, policy = self.tensor_keys, self.local_value_network
        # Under any other key, the mixer would quietly get greedy or stored values.
        if not (
            keys.local_value in policy.out_keys and keys.local_value in self.mixer_network.in_keys
        ):
            raise KeyError(
                f"The agents must write {keys.local_value!r} and the mixer must read it, but they "
                f"write {policy.out_keys} and it reads {self.mixer_network.in_keys}. Call "
                "set_keys(local_value=...)."
            )
        action, now = require(tensordict, keys.action, self), evaluate(policy, tensordict, self)
        taken = value_of(
            action, require(now, keys.action_value, self), self.action_space, keys.action
        )
        prediction = self._mixed(self.mixer_network, now.set(keys.local_value, taken))
        reward = next_key(keys.reward)
        check_same_shape(keys.global_value, prediction, reward, require(tensordict, reward, self))
        with torch.no_grad():
            states = self._next_states(tensordict)
            later = evaluate(self._target("local_value_network"), states, self, at_next=True)
            next_value = self._mixed(self._target("mixer_network"), later, at_next=True)
            target = self._td_target(tensordict, next_value)
            priority = (prediction - target).square()
        loss = self._reduce(self._distance(prediction, target).squeeze(-1), tensordict)
        tensordict.set(keys.priority, priority)
        return TensorDict(loss=loss)

    def _mixed(self, mixer: nn.Module, agents: TensorDictBase, at_next: bool = False) -> Tensor:
        outputs = evaluate(mixer, agents, self, at_next=at_next)
        return require(outputs, self.tensor_keys.global_value, self)

    def _inputs(self) -> list[NestedKey]:
        policy = self.local_value_network
        return [k for k in super()._inputs() if k in policy.in_keys or k not in policy.out_keys]
