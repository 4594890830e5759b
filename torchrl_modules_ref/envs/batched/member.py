"""One environment of a batch, and the requests that it answers wherever it runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase

from torchrl_modules_ref._core.sharing.pooling import Changes, Copies, Entry
from torchrl_modules_ref._core.sharing.state import Shared
from torchrl_modules_ref.envs.base import EnvBase, TransformedEnv
from torchrl_modules_ref.envs.batched.creator import EnvCreator
from torchrl_modules_ref.envs.compose import making_member
from torchrl_modules_ref.envs.transforms.normalization import ObservationNorm


def simulators(env: EnvBase) -> list[object]:
    """Returns what holds an environment's episodes, below its transforms and wrappers."""
    bases = [x for x in env.modules() if isinstance(x, EnvBase) and type(x) is not TransformedEnv]
    shown = (vars(x).get(x._shows or "") for x in bases)
    return [*bases, *(getattr(x, "unwrapped", x) for x in shown if x is not None)]


def repeaters(members: list[list[int | None]]) -> list[int]:
    """Returns the members that have a simulator, by its address, which an earlier one has."""
    seen, found = set[int | None](), []
    for i, addresses in enumerate(members):
        if seen.intersection(addresses) - {None}:
            found.append(i)
        seen.update(addresses)
    return found


class Member:
    """Holds an environment. Its methods run with torch's generator in the member's own state."""

    weights: Sequence[Shared] = ()  # those that follow the parent's

    def __init__(
        self, create: EnvCreator, seed: int, address: Callable[[object], int | None]
    ) -> None:
        torch.default_generator.manual_seed(seed)
        with making_member():
            self.env, self._address = create(), address

    def introduce(self) -> tuple[list[Entry], list[int | None]]:
        """Returns its copies of shared state, and the addresses of its simulators."""
        self.env._specs()  # on seeing these, a transform may draw a matrix or learn its shapes
        self.copies = Copies(self.env, weights=self.weights)
        return self.copies.entries(self._address), list(map(self._address, simulators(self.env)))

    def with_news(
        self, news: Changes, method: str, args: tuple[object, ...]
    ) -> tuple[Any, Changes]:
        return self.copies.around(news, getattr(self, method), *args)

    def set_seed(self, seed: int | None, static_seed: bool) -> int | None:
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        return self.env.set_seed(seed, static_seed)

    def describe(self) -> dict[str, Any]:
        env = self.env
        for part in env.modules():
            if isinstance(part, ObservationNorm):  # its bounds follow from the pooled statistics
                part.empty_cache()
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
        if isinstance(value, torch.nn.Module):
            return "module", (value, self.copies.numbers_in(value))
        return ("method", None) if callable(value) else ("value", value)

    def invoke(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        result = getattr(self.env, name)(*args, **kwargs)
        return None if result is self.env else result

    def close(self) -> None:
        self.env.close()

    def _on_device(self, tensordict: TensorDictBase) -> TensorDictBase:
        device = self.env.device
        return tensordict if device in (None, tensordict.device) else tensordict.to(device)
