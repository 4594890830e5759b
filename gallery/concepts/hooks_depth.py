"""
Why hooks must not pile up
==========================

A loss runs its networks with exploration off. Something must switch it off before ``forward`` and
back on afterwards, so ``forward`` gets wrapped. *When* it gets wrapped decides whether a long
hyperparameter search ends in a ``RecursionError``.
"""

import sys
import traceback

import matplotlib.pyplot as plt

from torchrl_modules_ref.envs import exploration_type, set_exploration_type
from torchrl_modules_ref.objectives import LossModule


def stack_depth():
    return len(list(traceback.walk_stack(sys._getframe())))


# %%
# The tempting place is the constructor. But ``forward`` belongs to the class, so each new instance
# wraps the wrapper that the last one left.


class NaiveLoss:
    def __init__(self):
        type(self).forward = set_exploration_type("deterministic")(type(self).forward)

    def forward(self):
        return exploration_type(), stack_depth()


# %%
# :class:`~torchrl_modules_ref.objectives.LossModule` wraps each definition once, when the class
# is made, and never wraps an inherited one.


class OurLoss(LossModule):
    def forward(self):
        return exploration_type(), stack_depth()


# %%
# Build losses one after another, and see how many frames lie between the caller and ``forward``.


def depths(loss_class, count):
    found, here = [], stack_depth()
    for built in range(1, count + 1):
        try:
            mode, depth = loss_class().forward()
        except RecursionError:
            print(f"{loss_class.__name__}: RecursionError at instance {built}")
            return found
        assert mode == "deterministic"
        found.append(depth - here)
    print(f"{loss_class.__name__}: {found[0]} frames at first, {found[-1]} at instance {count}")
    return found


count = sys.getrecursionlimit() + 200
naive, ours = depths(NaiveLoss, count), depths(OurLoss, count)
assert len(naive) < count, "the naive wrapper should overflow"
assert ours == ours[:1] * count, "our depth should not change"

_, axes = plt.subplots(figsize=(7, 4), layout="constrained")
axes.plot(range(1, count + 1), ours, label="LossModule: wrapped once for each definition")
axes.plot(range(1, len(naive) + 1), naive, label="wrapped once for each instance")
axes.plot(len(naive), naive[-1], "kx", markersize=10, label="RecursionError")
axes.set(xlabel="losses built", ylabel="stack frames down to forward")
axes.legend()
plt.show()

# %%
# The naive loss gives right answers all along, and only gets slower, so tests with a few instances
# never notice. Ours also keeps the previous mode in the call and sets the new one for the calling
# thread alone, so calls may nest, raise, or run beside a thread that explores.
