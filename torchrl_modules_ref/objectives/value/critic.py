"""Runs an estimator's critic, whose weights get no gradient."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_modules_ref._core.compat.modules import buffer_slots, parameter_slots, swapped
from torchrl_modules_ref._core.compat.tracing import is_traced
from torchrl_modules_ref._core.keys import key_path
from torchrl_modules_ref._core.twins.kinds import Frozen
from torchrl_modules_ref.objectives.toolkit import Network, NetworkView, States
from torchrl_modules_ref.objectives.toolkit.stored import has_gradients


class Critic:
    def __init__(self, module: nn.Module) -> None:
        self.module, self.network = module, Network(module, "value")

    def __call__(self, states: States, params: TensorDictBase | None) -> Tensor:
        """Returns the values, on the critic's own weights or on ``params``."""
        if params is None:
            needs_graph = torch.is_grad_enabled() and has_gradients(states.data)
            return (self.network.frozen if needs_graph else self.network.target).read(states)
        # The params of a loss's critic leave out the trunk that was put before it.
        head = self.module[-1] if self.network.features else self.module  # type: ignore[index]
        given = []
        for key, weight in params.items(True, True):
            *path, name = key_path(key)
            layer = head.get_submodule(".".join(path))
            slots = parameter_slots if name in parameter_slots(layer) else buffer_slots
            given.append((slots(layer), name, weight.detach()))
        if is_traced():  # where a swap happens only in the trace
            with swapped(given):
                return self.network.read(states)
        twin = Frozen([self.module], given={slots[name]: x for slots, name, x in given})
        return NetworkView(self.network, twin).read(states)
