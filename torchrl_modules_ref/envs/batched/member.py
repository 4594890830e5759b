"""One environment of a batch, and the requests that it answers wherever it runs."""

from typing import Any

import torch
from tensordict import TensorDictBase

from torchrl_modules_ref.envs.batched.creator import EnvCreator


class Member:
    """Holds an environment. Its methods run with torch's generator in the member's own state."""

    def __init__(self, create: EnvCreator, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        self.env = create()

    def describe(self) -> dict[str, Any]:
        env = self.env
        return {
            "specs": env.specs.clone(),
            "device": env.device,
            "masks": dict(env._action_masks()),
            "starts": env._starts,
            "reads_only_inputs": env._reads_only_inputs(),
            "allow_done_after_reset": env._allow_done_after_reset,
        }

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.env._next(self._on_device(tensordict))

    def reset(self, tensordict: TensorDictBase | None, kwargs: dict[str, Any]) -> TensorDictBase:
        return self.env._first(None if tensordict is None else self._on_device(tensordict), kwargs)

    def look_up(self, name: str) -> tuple[str, object]:
        if not hasattr(self.env, name):
            return "missing", None
        value = getattr(self.env, name)
        is_method = callable(value) and not isinstance(value, torch.nn.Module)
        return ("method", None) if is_method else ("value", value)

    def invoke(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        result = getattr(self.env, name)(*args, **kwargs)
        return None if result is self.env else result

    def close(self) -> None:
        self.env.close()

    def _on_device(self, tensordict: TensorDictBase) -> TensorDictBase:
        device = self.env.device
        return tensordict if device in (None, tensordict.device) else tensordict.to(device)
