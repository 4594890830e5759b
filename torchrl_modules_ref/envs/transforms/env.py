"""An environment seen through transforms."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from tensordict import NestedKey, TensorDictBase

from torchrl_modules_ref.data import Composite, TensorSpec
from torchrl_modules_ref.envs.base import EnvBase, is_ours
from torchrl_modules_ref.envs.layout import Layout, complete_done_spec
from torchrl_modules_ref.envs.transforms.base import Transform
from torchrl_modules_ref.envs.transforms.compose import Compose, as_transform


class TransformedEnv(EnvBase):
    """An environment with transforms, which act on its outputs in order, and on actions in reverse.

    Its specs follow from those of the base environment, and other attributes are the base's.

    Args:
        base_env: The environment.
        transform: A transform, or a function of a tensordict. Defaults to an empty :class:`Compose`.
        cache_specs: A speed hint without effect: specs are worked out again only after a change.
        auto_unwrap: Whether to merge with a base that has transforms already, by copying those.
        device: Where to move the base environment and the transforms.

    Examples:
        >>> from torchrl_modules_ref.envs import PendulumEnv, StepCounter, TransformedEnv
        >>> env = TransformedEnv(PendulumEnv(), StepCounter(max_steps=3))
        >>> env.rollout(100)["next", "truncated"].tolist()
        [[False], [False], [True]]
    """

    _shows = "base_env"

    def __init__(
        self,
        base_env: EnvBase,
        transform: Transform | Callable[..., Any] | None = None,
        cache_specs: bool = True,
        *,
        auto_unwrap: bool = True,
        device: Any = None,
    ) -> None:
        if not isinstance(base_env, EnvBase):
            raise TypeError(
                f"base_env must be an EnvBase, got {type(base_env).__name__}. Wrap a Gymnasium "
                "environment in GymWrapper."
            )
        super().__init__(
            device=base_env.device,
            batch_size=base_env.batch_size,
            allow_done_after_reset=base_env._allow_done_after_reset,
        )
        self.batch_locked = base_env.batch_locked
        self._derived_from: Layout | None = None
        transform = Compose() if transform is None else as_transform(transform)
        if auto_unwrap and type(base_env) is TransformedEnv:
            transform._check_free()
            earlier = [link.clone() for link in base_env.transform._links()]
            later = transform._release() if isinstance(transform, Compose) else [transform]
            base_env, transform = base_env.base_env, Compose(*earlier, *later)
        self.base_env: EnvBase = base_env
        self.transform: Any = transform
        if device is not None:
            self.to(device)

    def append_transform(self, transform: Any) -> Self:
        """Adds a transform after the others, and returns this environment."""
        self._composed().append(transform)
        return self

    def insert_transform(self, index: int, transform: Any) -> Self:
        """Adds a transform before the one at ``index``, and returns this environment."""
        self._composed().insert(index, transform)
        return self

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seeds the base environment, and returns a seed for the next environment."""
        return self.base_env.set_seed(seed, static_seed)

    def _close(self) -> None:
        self.base_env.close()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Moves the base environment and the transforms to a device."""
        self.base_env.to(*args, **kwargs)
        return super().to(*args, **kwargs)

    def empty_cache(self) -> None:
        """Has the specs worked out again. A transform calls it when its effect on them changes."""
        self._derived_from = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "transform":
            value = as_transform(value)
            previous: Any = self._modules.get(name)
            if value is not previous:
                value._attach(self)
                if previous is not None and previous.container is self:
                    previous.reset_parent()
            self.empty_cache()
        super().__setattr__(name, value)

    def _composed(self) -> Compose:
        if not isinstance(self.transform, Compose):
            self.transform.reset_parent()
            self.transform = Compose(self.transform)
        return self.transform

    def _links(self) -> Sequence[Transform]:
        return self.transform._links()

    def _specs(self) -> tuple[Composite, Composite]:
        base: Any = self._modules["base_env"]
        if base._layout() is not self._derived_from:
            self._derive(base)
        return self._inputs, self._outputs

    def _layout(self) -> Layout:
        self._specs()
        return super()._layout()

    def _derive(self, base: EnvBase) -> None:
        """Works out the specs, and chains the transforms around the base's step and reset."""
        inputs, outputs = (spec.clone() for spec in base._specs())
        step: Any = base._next
        reset: Any = base._first
        masks = dict(base._action_masks())
        for link in self._links():
            link._bind(inputs, outputs, masks)
            outputs, inputs = link.transform_output_spec(outputs), link.transform_input_spec(inputs)
            complete_done_spec(outputs["full_done_spec"])
            step, reset = partial(link._step_around, step), partial(link._reset_around, reset)
        self._inputs, self._outputs, self._plan = inputs.lock_(), outputs.lock_(), None
        self._step_chain, self._reset_chain, self._masks = step, reset, masks
        self._ours = is_ours(self) and all(map(is_ours, self._links()))
        self._derived_from = base._layout()

    def _set_part(self, part: str, spec: TensorSpec) -> None:
        raise AttributeError(
            f"The {part} spec of a TransformedEnv follows from its transforms. Set it on base_env."
        )

    def _action_masks(self) -> dict[NestedKey, NestedKey]:
        self._specs()
        return self._masks

    def _reads_only_inputs(self) -> bool:
        self._specs()
        return self._ours and self.base_env._reads_only_inputs()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._step_chain(tensordict)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        self._specs()
        return self._reset_chain(tensordict, kwargs)


class Upstream(TransformedEnv):
    """The part of an environment that comes before one of its transforms. It owns nothing."""

    def __init__(self, env: TransformedEnv, transform: Transform) -> None:
        super().__init__(env.base_env, auto_unwrap=False)
        links = env._links()
        self._earlier = links[: next(i for i, link in enumerate(links) if link is transform)]

    def _links(self) -> Sequence[Transform]:
        return self._earlier
