"""Transforms in a row."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, Self

from tensordict import NestedKey, TensorDictBase
from torch import nn

from torchrl_modules_ref.data import Composite
from torchrl_modules_ref.envs.cloning import Tie
from torchrl_modules_ref.envs.transform import Transform, TransformLike

_MAKING_MEMBER = contextvars.ContextVar("making_member", default=False)


class Compose(Transform):
    """Applies transforms in order, and their inverses in reverse. It is used like a list.

    Args:
        *trsfs: Transforms or functions of a tensordict, or one list of them.

    Examples:
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.envs import Compose, RewardClipping, RewardScaling
        >>> both = Compose(RewardScaling(loc=0, scale=2), RewardClipping(-5, 5))
        >>> both(TensorDict(reward=[1.0, 4.0]))["reward"], len(both)
        (tensor([2., 5.]), 2)
    """

    def __init__(self, *trsfs: TransformLike | Sequence[TransformLike]) -> None:
        super().__init__()
        listed = trsfs[0] if len(trsfs) == 1 and isinstance(trsfs[0], list | tuple) else trsfs
        transforms = [as_transform(transform) for transform in listed]
        for transform in transforms:
            transform._check_free()
        self.transforms = nn.ModuleList()
        for transform in transforms:
            self.append(transform)

    def append(self, transform: TransformLike) -> Self:
        """Adds a transform at the end."""
        return self.insert(len(self), transform)

    def insert(self, index: int, transform: TransformLike) -> Self:
        """Adds a transform before the one at ``index``."""
        if not -len(self) <= index <= len(self):
            raise IndexError(f"index={index} is out of range for {len(self)} transforms.")
        transform = as_transform(transform)
        transform._attach(self)
        self.transforms.insert(index + len(self) * (index < 0), transform)
        self._changed()
        return self

    def pop(self, index: int = -1) -> Transform:
        """Removes a transform, and returns it."""
        transform: Any = self.transforms.pop(index)
        transform.reset_parent()
        self._changed()
        return transform

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Transforms stored data with each transform in turn. An error changes nothing."""
        result = tensordict.copy()
        for transform in self:
            result = transform(result)
        if result.batch_size != tensordict.batch_size:
            return result
        return tensordict.clear().update(result)

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        """Returns the specs of the outputs, after every transform."""
        for transform in self:
            output_spec = transform.transform_output_spec(output_spec)
        return output_spec

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        """Returns the specs of the inputs, after every transform."""
        for transform in self:
            input_spec = transform.transform_input_spec(input_spec)
        return input_spec

    def __len__(self) -> int:
        return len(self.transforms)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.transforms)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Compose(*(transform.clone() for transform in list(self)[index]))
        return self.transforms[index]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_tie": Tie(self, self)}

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        for transform in reversed(list(self)):
            tensordict = transform._inv_call(tensordict)
        return tensordict

    def _links(self) -> Sequence[Transform]:
        return [link for transform in self for link in transform._links()]

    def _release(self) -> list[Transform]:
        """Lets another container take the transforms. They stay listed here, and count as taken."""
        for transform in self:
            transform.reset_parent()
        return list(self)

    def _holder(self) -> nn.Module | None:
        holders = [self.container, *(x.container for x in self if x.container is not self)]
        return next((holder for holder in holders if holder is not None), None)

    def _changed(self) -> None:
        ins: dict[NestedKey, None] = {}
        outs: dict[NestedKey, None] = {}
        for link in self._links():
            ins |= {key: None for key in link.in_keys if key not in outs}
            outs |= dict.fromkeys(link.out_keys)
        self.in_keys, self.out_keys = list(ins), list(outs)
        self.empty_cache()


class _Function(Transform):
    def __init__(self, function: TransformLike) -> None:
        super().__init__()
        self.function = function

    def _call(self, tensordict: TensorDictBase) -> TensorDictBase:
        result = self.function(tensordict)
        return tensordict if result is None else result

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self._call(tensordict_reset)


@contextlib.contextmanager
def making_member() -> Iterator[None]:
    """Lets each member's function use one and the same transform, as it could in a worker."""
    token = _MAKING_MEMBER.set(True)
    try:
        yield
    finally:
        _MAKING_MEMBER.reset(token)


def as_transform(transform: object) -> Transform:
    if isinstance(transform, Transform):
        is_taken = _MAKING_MEMBER.get() and transform._holder() is not None
        return transform._copy(as_member=True) if is_taken else transform
    if isinstance(transform, type) or not callable(transform):
        raise TypeError(f"Expected a transform or a function of a tensordict, got {transform!r}.")
    return _Function(transform)
