"""The transforms of a buffer."""

from collections.abc import Callable, Iterator
from typing import Any

from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from torch import Tensor, nn


class Chain(nn.Module):
    """Transforms and functions in a row. Its state has the keys that a ``Compose`` would have."""

    def __init__(self) -> None:
        super().__init__()
        self.transforms = nn.ModuleList()
        self._links: list[
            tuple[Callable[[Any], object], bool]
        ] = []  # each transform, and whether it is inverted

    def insert(self, index: int, transform: Any, invert: bool) -> None:
        if isinstance(transform, type) or not callable(transform):
            raise TypeError(f"Expected a transform or a function of a batch, got {transform!r}.")
        if not -len(self) <= index <= len(self):
            raise IndexError(f"index={index} is out of range for {len(self)} transforms.")
        index += len(self) * (index < 0)
        is_composed = hasattr(transform, "_links") and not invert
        for link in reversed(transform._links()) if is_composed else [transform]:
            self.transforms.insert(index, link if isinstance(link, nn.Module) else nn.Identity())
            self._links.insert(index, (link, invert))

    def forward(self, data: Any) -> Any:
        for link, inverted in self._links:
            data = _apply(link, inverted, data)
        return data

    def inv(self, data: Any) -> Any:
        if self._links and isinstance(data, TensorDictBase):
            data = data.copy()  # the caller's keeps its keys
        for link, inverted in reversed(self._links):
            data = _apply(link, not inverted, data)
        return data

    def __len__(self) -> int:
        return len(self._links)

    def __iter__(self) -> Iterator[Any]:
        return (link for link, _ in self._links)

    def __getitem__(self, index: int) -> Any:
        return self._links[index][0]


def _apply(link: Any, backwards: bool, data: Any) -> Any:
    if not hasattr(link, "inv"):
        result = None if backwards else link(data)
        return data if result is None else result
    function: Callable[[Any], Any] = link.inv if backwards else link
    if is_tensor_collection(data):
        return function(data)
    if isinstance(data, list):
        return [_apply(link, backwards, item) for item in data]
    if not isinstance(data, Tensor):
        raise TypeError(
            f"{type(link).__name__} works on tensordicts, and on a tensor under the key 'data', but "
            f"got a {type(data).__name__}. Use a plain function."
        )
    return function(TensorDict(data=data))["data"]
