"""A transform made of any function."""

from collections.abc import Callable
from typing import Any

from tensordict.utils import is_non_tensor

from torchrl_modules_ref.envs.transforms.base import KeyList, Transform


class UnaryTransform(Transform):
    """Applies a function to each of some entries.

    Args:
        in_keys: The entries to read.
        out_keys: Where to write each result.
        in_keys_inv: Where :meth:`~Transform.inv` writes.
        out_keys_inv: What :meth:`~Transform.inv` reads.
        fn: The function, or a module.
        inv_fn: Its inverse.
        use_raw_nontensor: Whether to pass strings and other objects in tensordict's wrappers.
            Otherwise the function gets the object, or a nested list for a batch.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.envs import UnaryTransform
        >>> square = UnaryTransform("x", "y", "x", "y", fn=torch.square, inv_fn=torch.sqrt)
        >>> square(TensorDict(x=[3.0]))["y"], square.inv(TensorDict(y=[16.0]))["x"]
        (tensor([9.]), tensor([4.]))
    """

    def __init__(
        self,
        in_keys: KeyList,
        out_keys: KeyList,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
        *,
        fn: Callable[[Any], Any],
        inv_fn: Callable[[Any], Any] | None = None,
        use_raw_nontensor: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        if not callable(fn):
            raise TypeError(f"fn must be callable, got {fn!r}.")
        if self.in_keys_inv and inv_fn is None:
            raise ValueError("in_keys_inv needs an inverse function. Pass one, or omit the keys.")
        self.fn, self.inv_fn, self.use_raw_nontensor = fn, inv_fn, use_raw_nontensor

    def _apply_transform(self, value: Any) -> Any:
        return self.fn(self._unwrapped(value))

    def _inv_apply_transform(self, value: Any) -> Any:
        assert self.inv_fn is not None
        return self.inv_fn(self._unwrapped(value))

    def _unwrapped(self, value: Any) -> Any:
        return value.tolist() if is_non_tensor(value) and not self.use_raw_nontensor else value
