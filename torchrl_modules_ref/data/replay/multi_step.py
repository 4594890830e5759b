"""N-step returns."""

import torch
from tensordict import TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor, nn

from torchrl_modules_ref._core.checks import check_positive_int, check_unit_interval, require


class MultiStep(nn.Module):
    r"""Makes each step reach up to :math:`n` steps ahead. Use it as a collector's ``postproc``.

    .. math:: R_t = \sum_{k=0}^{m-1} \gamma^k r_{t+k}

    Here :math:`m \le n` stops at the end of the episode, the trajectory or the batch. A loss then
    bootstraps with :math:`\gamma^m` from the state :math:`m` steps later, unless that is terminal.

    Args:
        gamma: The discount, which should be the loss's.
        n_steps: :math:`n`. With 1, the rewards and observations stay as they are.

    Keys:
        Time is the last batch dimension. Returns a shallow copy in which ``("next", "reward")`` is
        :math:`R_t`, and the rest of ``"next"`` is that of step :math:`t + m - 1`. Only ``"done"`` and
        ``"truncated"`` stay, to tell the episodes apart. It adds ``("next", "original_reward")``, and
        as ``[*batch]``, ``"steps_to_next_obs"`` (:math:`m`), ``"gamma"`` (:math:`\gamma^m`) and
        ``"nonterminal"`` (:math:`m > 1`).

    Examples:
        >>> from tensordict import TensorDict
        >>> from torchrl_modules_ref.data import MultiStep
        >>> later = {"x": [1, 2, 3], "reward": [[1.0], [2.0], [4.0]], "done": [[False], [False], [True]]}
        >>> out = MultiStep(gamma=0.5, n_steps=2)(TensorDict(next=later, batch_size=[3]))
        >>> out["next", "reward"].flatten(), out["next", "x"], out["steps_to_next_obs"]
        (tensor([2., 4., 4.]), tensor([2, 3, 3]), tensor([2, 2, 1]))
        >>> out["next", "terminated"].flatten()
        tensor([False,  True,  True])
    """

    def __init__(self, gamma: float, n_steps: int) -> None:
        super().__init__()
        check_unit_interval("gamma", gamma)
        self.gamma, self.n_steps = float(gamma), check_positive_int("n_steps", n_steps)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Returns the steps with their n-step rewards and next states."""
        if not tensordict.ndim:
            raise ValueError("MultiStep needs steps in order. Set batch_size to [*batch, time].")
        if "steps_to_next_obs" in tensordict:
            raise ValueError("These steps have been through MultiStep already.")
        ends, later = _ends(tensordict, self).flatten(), tensordict.get("next").reshape(-1)
        if "terminated" not in later:
            later["terminated"] = later["done"] & ~later.get("truncated", torch.tensor(False))
        rewards = [key for key in later.keys(True, True) if _name(key) == "reward"]
        if not rewards:
            require(tensordict, ("next", "reward"), self, "Add it.")
        totals = {key: later.get(key) * 1.0 for key in rewards}
        last = first = torch.arange(len(ends), device=ends.device)
        for k in range(1, min(self.n_steps, tensordict.shape[-1])):
            goes_on = ~ends[last]
            last = last + goes_on
            for key, total in totals.items():
                more = total + self.gamma**k * later.get(key)[last]
                totals[key] = torch.where(expand_as_right(goes_on, total), more, total)
        out = later[last]
        for key in later.keys(True, True):
            if _name(key) in ("done", "truncated"):
                out.set(key, later.get(key))
            elif key in totals:
                original = "original_reward" if key == "reward" else (*key[:-1], "original_reward")
                out.set(key, totals[key]).set(original, later.get(key))
        steps = (last - first + 1).view(tensordict.shape)
        discount = (self.gamma ** steps.double()).to(totals[rewards[0]].dtype)
        extra = {"steps_to_next_obs": steps, "gamma": discount, "nonterminal": steps > 1}
        return tensordict.exclude("next").update(extra).set("next", out.reshape(tensordict.shape))


def _name(key: str | tuple[str, ...]) -> str:
    return key if isinstance(key, str) else key[-1]


def _ends(steps: TensorDictBase, reader: object) -> Tensor:
    """Whether each step is the last that an earlier one may reach."""
    done = require(steps, ("next", "done"), reader, "It tells the episodes apart.")
    ends = done.reshape(*steps.shape, done.shape[steps.ndim :].numel()).any(-1)
    ends[..., -1:] = True
    for key in (("collector", "traj_ids"), ("collector", "mask")):
        if (marks := steps.get(key, None)) is not None:
            ends[..., :-1] |= marks[..., 1:] != marks[..., :-1]
    return ends
