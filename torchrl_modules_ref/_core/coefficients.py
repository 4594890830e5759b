"""Coefficients as buffers that a cast of their module does not round."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchrl_modules_ref._core.compat.modules import buffer_slots
from torchrl_modules_ref._core.keys import Key

if TYPE_CHECKING:
    # mypy sees nothing of tensordict, and would let any attribute of a subclass pass.
    class TensorDictModuleBase(torch.nn.Module):
        out_keys: list[Key]
        out_keys_source: list[Key]

        @staticmethod
        def is_tdmodule_compatible(module: object) -> bool: ...
else:
    from tensordict.nn import TensorDictModuleBase


class ModuleWithCoefficients(TensorDictModuleBase):
    """A module whose coefficients follow it between devices, but keep their precision.

    As buffers they can be scheduled without recompiling. They are float64 because bfloat16 turns
    γ = 0.999 into 1, and float32 cannot subtract 1e-8 from ε = 1. A scalar tensor does not widen
    the tensors that it multiplies.
    """

    _coefficients: tuple[str, ...] = ()

    def _register_coefficient(
        self,
        name: str,
        value: float | Tensor,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if isinstance(value, torch.nn.Parameter):
            self.register_parameter(name, value)
            return
        device = getattr(value, "device", None) if device is None else device
        value = torch.as_tensor(value, dtype=dtype or _widest(device), device=device)
        self.register_buffer(name, value.clone())
        self._coefficients = (*self._coefficients, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._coefficients and isinstance(value, int | float):
            buffer_slots(self)[name].fill_(value)
        else:
            super().__setattr__(name, value)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in self._coefficients:  # one saved number serves each element
            saved, own = state.get(prefix + name), buffer_slots(self)[name]
            if isinstance(saved, Tensor) and own.ndim and not saved.ndim:
                state[prefix + name] = saved.expand(own.shape).clone()
        super()._load_from_state_dict(state, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        exact = {id(buffer_slots(self)[name]) for name in self._coefficients}

        def move(tensor: Tensor) -> Tensor:
            if id(tensor) not in exact:
                return fn(tensor)
            probe = fn(tensor.new_empty(0, dtype=torch.float32))
            if probe.dtype == torch.float32 and probe.device == tensor.device:
                # Neither a cast nor a move, unless it is float(): share_memory(), for one.
                return same if (same := fn(tensor)).dtype == tensor.dtype else tensor
            dtype = _widest(probe.device) if tensor.dtype == torch.float64 else tensor.dtype
            if tensor.is_meta:
                return torch.empty_like(tensor, dtype=dtype, device=probe.device)
            return tensor.to(probe.device, dtype)

        return super()._apply(move, recurse)


def _widest(device: torch.device | str | int | None) -> torch.dtype:
    on_mps = device is not None and torch.device(device).type == "mps"
    return torch.float32 if on_mps else torch.float64
