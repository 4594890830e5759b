"""The base class of the transforms."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch

from torchrl_modules_ref._core.checks import require
from torchrl_modules_ref._core.keys import as_keys

KeyList: TypeAlias = Sequence[NestedKey] | NestedKey | None


class Transform(TensorDictModuleBase):
    """The base class of the transforms. A subclass implements ``_apply_transform(value)``.

    To be invertible, it also implements ``_inv_apply_transform(value)``.

    Args:
        in_keys: The entries to read.
        out_keys: Where to write each result. Defaults to ``in_keys``.
        in_keys_inv: Where :meth:`inv` writes.
        out_keys_inv: What :meth:`inv` reads. Defaults to ``in_keys_inv``.

    Examples:
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.envs import Transform
        >>> class Double(Transform):
        ...     def _apply_transform(self, value):
        ...         return 2 * value
        >>> Double(["x"], ["y"])(TensorDict(x=[1, 2]))["y"]
        tensor([2, 4])
    """

    def __init__(
        self,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = _paired(in_keys, out_keys, "")
        self.in_keys_inv, self.out_keys_inv = _paired(in_keys_inv, out_keys_inv, "_inv")

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Writes the results into ``tensordict``, and returns it."""
        return self._call(tensordict)

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Returns a shallow copy of ``tensordict``, with the inverse applied."""
        return self._inv_call(tensordict.copy())

    def _call(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._map(self._apply_transform, tensordict, self.in_keys, self.out_keys)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._map(self._inv_apply_transform, tensordict, self.out_keys_inv, self.in_keys_inv)

    def _apply_transform(self, value: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must implement _apply_transform(value).")

    def _inv_apply_transform(self, value: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no inverse. Omit in_keys_inv.")

    def _map(
        self,
        function: Callable[[Any], Any],
        tensordict: TensorDictBase,
        sources: list[NestedKey],
        destinations: list[NestedKey],
    ) -> TensorDictBase:
        """Computes every result before writing any, so that an error changes nothing."""
        results = [function(require(tensordict, key, self, "Check its keys.")) for key in sources]
        for key, result in zip(destinations, results, strict=True):
            tensordict.set(key, result)
        return tensordict


def _paired(ins: KeyList, outs: KeyList, suffix: str) -> tuple[list[NestedKey], list[NestedKey]]:
    sources = as_keys(ins, f"in_keys{suffix}")
    destinations = as_keys(sources if outs is None else outs, f"out_keys{suffix}")
    if len(sources) != len(destinations):
        raise ValueError(
            f"in_keys{suffix}={sources} and out_keys{suffix}={destinations} differ in length. "
            "Give one output key for each input key."
        )
    return sources, destinations
