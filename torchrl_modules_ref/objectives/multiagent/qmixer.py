"""Q-learning for a team, whose value is mixed from its agents' values."""

from dataclasses import dataclass

from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref.data import TensorSpec
from torchrl_modules_ref.functional import distance_loss
from torchrl_modules_ref.objectives.common import LossModule
from torchrl_modules_ref.objectives.toolkit import Greedy, Key, ReplayKeys, Step, takes_tensors


class QMixerLoss(LossModule):
    r"""The loss of QMIX (Rashid et al., 2018) and of VDN (Sunehag et al., 2018).

    A mixer :math:`f` makes the team's value from each agent's :math:`Q_i`. With primes for targets:

    .. math::

        L = \ell\Big(f\big(Q_1(o_1, a_1), \dots, Q_n(o_n, a_n), s\big),\;
        r + \gamma f'\big(\max_a Q'_1(o'_1, a), \dots, \max_a Q'_n(o'_n, a), s'\big)\Big)

    An agent with no legal action has :math:`Q_i = 0`. A step in which one took a masked action,
    though it had a legal one, does not count.

    Args:
        local_value_network: The agents' greedy policy, such as a
            :class:`~torchrl_modules_ref.modules.QValueActor` with keys under ``"agents"``.
        mixer_network: A tensordict module from ``("agents", "chosen_action_value")``, and any state,
            to ``"chosen_action_value"``.
        loss_function: The distance :math:`\ell`: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        delay_value: Whether to keep targets of both networks.
        action_space: ``"categorical"``, ``"one_hot"``, ``"mult_one_hot"`` or a spec. Defaults to
            the policy's.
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

    @dataclass
    class default_keys(ReplayKeys):
        action: Key = ("agents", "action")
        action_value: Key = ("agents", "action_value")
        local_value: Key = ("agents", "chosen_action_value")
        global_value: Key = "chosen_action_value"
        advantage: Key = "advantage"
        value_target: Key = "value_target"

    tensor_keys: default_keys
    SUPPORTED_VALUE_ESTIMATORS = LossModule.TD_ESTIMATORS

    def __init__(
        self,
        local_value_network: nn.Module,
        mixer_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        action_space: str | TensorSpec | None = None,
        use_prioritized_weights: bool | str = "auto",
    ) -> None:
        super().__init__()
        self.configure(None, use_prioritized_weights, loss_function)
        self.agents = self.add_network(
            "local_value_network", local_value_network, "action_value", target=delay_value
        )
        self.mixer = self.add_network(
            "mixer_network", mixer_network, "global_value", target=delay_value
        )
        self.greedy = Greedy(local_value_network, action_space)
        self.action_space, self.delay_value = self.greedy.action_space, delay_value
        self.declare_outputs(["loss"])
        self.make_value_estimator()

    @property
    def network_keys(self) -> list[Key]:
        """The keys that the networks read, but for what the agents pass to the mixer."""
        state = [key for key in self.mixer.in_keys if key not in self.agents.out_keys]
        return list(dict.fromkeys([*self.agents.in_keys, *state]))

    @takes_tensors
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Computes the loss, and writes the priorities into ``tensordict``."""
        step, keys = Step(self, tensordict), self.tensor_keys
        # Under any other key, the mixer would quietly get greedy or stored values.
        if not (
            keys.local_value in self.agents.out_keys and keys.local_value in self.mixer.in_keys
        ):
            raise KeyError(
                f"The agents must write {keys.local_value!r} and the mixer must read it, but they "
                f"write {self.agents.out_keys} and it reads {self.mixer.in_keys}. Call "
                "set_keys(local_value=...)."
            )
        agents = self.agents.outputs(step)
        values = agents.read(keys.action_value)
        taken, legal = (
            self.greedy.value(values, step.action),
            self.greedy.allows(values, step.action),
        )
        taken = taken if legal is None else taken.where(legal, 0)
        q = self.mixer(agents.with_entries({keys.local_value: taken.unsqueeze(-1)}))
        y = self.compute_target(tensordict).detach()
        if legal is not None:
            legal = legal.reshape(*q.shape, -1).all(-1)
            q = q.where(legal, y)
        loss = step.reduce(distance_loss(q, y, self.loss_function), legal)
        step.write(keys.priority, (q.detach() - y).square().unsqueeze(-1))
        return self.pack({"loss": loss})

    def compute_target(self, tensordict: TensorDictBase) -> Tensor:
        """Returns the target of the team's value, of shape ``[*batch]``."""
        step = Step(self, tensordict)
        return step.td_target(self.mixer.target(self.agents.target.outputs(step.next)))
