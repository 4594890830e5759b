"""Numbers the trajectories of collected steps, and gives each a row of its own."""

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_modules_ref._core.compat.entries import choose
from torchrl_modules_ref._core.trees import put_together, take_apart
from torchrl_modules_ref.collectors.runner import Collected

IDS, MASK = ("collector", "traj_ids"), ("collector", "mask")


class Numbering:
    """Hands out ids in one place, so that no two workers can use the same."""

    def __init__(self, count: int = 0, running: dict[int, list[int]] | None = None) -> None:
        self.count = count
        self.running = dict(running or {})  # the id of each lane of each worker

    def ids(self, worker: int, collected: Collected) -> Tensor:
        ends = collected.ends.reshape(-1, collected.ends.shape[-1]).T
        if collected.restarted or worker not in self.running:
            self.running[worker] = list(range(self.count, self.count + ends.shape[1]))
            self.count += ends.shape[1]
        new = np.where(ends, self.count - 1 + ends.cumsum().reshape(ends.shape), 0)
        ids = np.maximum.accumulate(np.vstack([self.running[worker], new]))
        self.count, self.running[worker] = self.count + int(ends.sum()), ids[-1].tolist()
        return torch.from_numpy(ids[:-1].T.reshape(collected.ends.shape).copy())


def split(steps: TensorDictBase) -> TensorDictBase:
    """Returns ``[trajectories, time]``, padded with zeros, and with a mask of the real steps."""
    ids = steps.get(IDS).flatten()
    lengths = ids.unique_consecutive(return_counts=True)[1][:, None]
    time = torch.arange(int(lengths.max()), device=ids.device)
    places, real = (lengths.cumsum(0) - lengths + time).clamp(max=len(ids) - 1), time < lengths
    node, leaves = take_apart(steps, steps.ndim)
    for path, leaf in leaves.items():
        index = places.to(leaf.device) if isinstance(leaf, Tensor) else places.numpy(force=True)
        leaves[path] = leaf.reshape(len(ids), *leaf.shape[steps.ndim :])[index]
    result = choose(real, put_together(node, leaves, real.shape, steps.device), None)
    return result.set(MASK, real).refine_names(None, "time")
