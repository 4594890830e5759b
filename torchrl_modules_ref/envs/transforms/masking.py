"""Legal actions."""

from tensordict import NestedKey, TensorDictBase

from torchrl_modules_ref._core.keys import as_key
from torchrl_modules_ref.data import Composite
from torchrl_modules_ref.data.specs.discrete import ChoiceSpec
from torchrl_modules_ref.envs.transform import Masks, Transform


class ActionMask(Transform):
    """Makes an observed mask the action spec's mask, so that random actions are legal ones.

    It changes no data, so stored steps pass through it.

    Args:
        action_key: The key of a discrete action.
        mask_key: The key of the mask, which is true for the legal actions.

    Keys:
        Reads ``"action_mask"``, ``[*batch, n]``.

    Examples:
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.data import Binary, Categorical, Composite
        >>> from torchrl_modules_ref.envs import ActionMask, EnvBase
        >>> class OneWay(EnvBase):
        ...     def _reset(self, tensordict):
        ...         return TensorDict(action_mask=[False, False, True])
        >>> env = OneWay()
        >>> env.action_spec, env.observation_spec = Categorical(3), Composite(action_mask=Binary(3))
        >>> env = env.append_transform(ActionMask())
        >>> env.rand_action(env.reset())["action"], env.action_spec.rand()
        (tensor(2), tensor(2))
    """

    def __init__(
        self, action_key: NestedKey = "action", mask_key: NestedKey = "action_mask"
    ) -> None:
        super().__init__(as_key(mask_key, "mask_key"))
        self.action_key, self.mask_key = as_key(action_key, "action_key"), self.in_keys[0]

    def _bind(self, inputs: Composite, outputs: Composite, masks: Masks) -> None:
        super()._bind(inputs, outputs, masks)
        self._specs_at(outputs, self.in_keys)
        (spec,) = self._specs_at(inputs, [self.action_key])
        if not isinstance(spec, ChoiceSpec):
            raise TypeError(
                f"ActionMask needs a discrete action, but {self.action_key!r} is {spec}."
            )
        masks[self.action_key] = self.mask_key

    def _call(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict  # the environment applies the mask, after any partial reset
