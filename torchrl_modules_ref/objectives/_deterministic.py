"""What DDPG and TD3 share: running a deterministic actor, and the critics' target."""

from collections.abc import Sequence

from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_modules_ref._core.checks import check_same_shape, require
from torchrl_modules_ref._core.compat.entries import put, shallow
from torchrl_modules_ref._core.keys import STEP_KEYS, next_key
from torchrl_modules_ref.objectives._evaluation import evaluate
from torchrl_modules_ref.objectives.common import LossModule

CRITIC_KEYS = STEP_KEYS(
    state_action_value="state_action_value", priority="td_error", priority_weight="priority_weight"
)


def acted(
    loss: LossModule, states: TensorDictBase, keys: Sequence[NestedKey], at_next: bool = False
) -> TensorDictBase:
    """Returns a shallow copy with the actor's actions, which at next states are its target's."""
    actor = loss._target("actor_network") if at_next else loss.actor_network
    outputs, states = evaluate(actor, states, loss, at_next=at_next), shallow(states)
    for key in keys:
        # A stored action would pass for the actor's, if the actor wrote its own elsewhere.
        if key not in actor.out_keys:
            raise KeyError(
                f"The actor writes {actor.out_keys}, not {key!r}. Call set_keys(action=...)."
            )
        put(states, key, outputs.get(key))
    return states


def critic_target(loss: LossModule, tensordict: TensorDictBase, next_value: Tensor) -> Tensor:
    """Returns r + γ Q′ without its last dimension of 1."""
    value, reward = loss.tensor_keys.state_action_value, next_key(loss.tensor_keys.reward)
    check_same_shape(value, next_value, reward, require(tensordict, reward, loss))
    return loss._td_target(tensordict, next_value).squeeze(-1)
