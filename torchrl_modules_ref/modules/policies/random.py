"""The policy that looks at nothing."""

from tensordict import NestedKey, TensorDictBase

from torchrl_modules_ref._core.keys import as_key
from torchrl_modules_ref.data import Composite, TensorSpec
from torchrl_modules_ref.envs import EnvBase
from torchrl_modules_ref.modules.policies.output_specs import write_random


class RandomPolicy:
    """Draws actions from their spec, one for each batch element.

    A discrete ``"action"`` obeys the ``"action_mask"`` beside it, and otherwise its spec's mask.

    Args:
        action_spec: The action's spec, or a composite with those of several. Without one, call
            :meth:`set_action_spec_from_env` first.
        action_key: Where to write the action of a spec that is not a composite.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.data import Categorical
        >>> from torchrl_modules_ref.modules import RandomPolicy
        >>> only_two = Categorical(3, mask=torch.tensor([False, False, True]))
        >>> RandomPolicy(only_two)(TensorDict(batch_size=[4]))["action"]
        tensor([2, 2, 2, 2])
    """

    def __init__(
        self, action_spec: TensorSpec | None = None, action_key: NestedKey = "action"
    ) -> None:
        if not isinstance(action_spec, TensorSpec | None):
            raise TypeError(f"action_spec must be a spec, got {type(action_spec).__name__}.")
        self.action_spec, self.action_key = action_spec, as_key(action_key, "action_key")

    def set_action_spec_from_env(self, env: EnvBase) -> None:
        """Takes the environment's action spec, unless the policy has one."""
        if self.action_spec is None:
            self.action_spec = env.full_action_spec

    def __call__(self, td: TensorDictBase) -> TensorDictBase:
        if (spec := self.action_spec) is None:
            raise RuntimeError(
                "RandomPolicy has no spec. Pass one, or call set_action_spec_from_env."
            )
        return write_random(
            spec if isinstance(spec, Composite) else Composite({self.action_key: spec}), td
        )
