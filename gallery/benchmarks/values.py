"""
How fast are advantages?
========================

TorchRL has two versions of each return: a Python loop over time, and a ``vec_`` one that trades
the loop for large temporary tensors. Here both names are one function. This page times all three
on the same inputs, taking turns, on one thread, after checking that their answers agree.
"""

import statistics

import matplotlib.pyplot as plt
import numpy as np
import torch

from torchrl_modules_ref.bench import describe_machine, run_family

devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
results = {device: run_family("values", device=device) for device in devices}

# %%
# Time per call
# -------------
# The shapes are trajectories × steps, and a tenth of the steps end an episode. "γ a tensor" has
# one γ for each step. A bar is the median of nine turns, and its whisker their range.

for device, rows in results.items():
    _, axes = plt.subplots(figsize=(7.5, 5), layout="constrained")
    labels = {"ours": "ours", "plain": "TorchRL", "vec": "TorchRL vec_"}
    for place, (side, label) in enumerate(labels.items()):
        timed = {i: (row.peer | {"ours": row.ours}).get(side) for i, row in enumerate(rows)}
        timed = {i: samples for i, samples in timed.items() if samples}
        if timed:
            low, mid, high = 1e6 * np.quantile(list(timed.values()), [0, 0.5, 1], axis=1)
            y = np.array(list(timed)) + 0.27 * (place - 1)
            axes.barh(y, mid, 0.27, xerr=(mid - low, high - mid), label=label)
    axes.set_yticks(range(len(rows)), [row.name for row in rows])
    axes.set(xscale="log", xlabel="microseconds per call (shorter is better)")
    axes.set_title(describe_machine(device), fontsize="small")
    axes.invert_yaxis()
    axes.figure.legend(loc="outside lower center", ncols=3)
plt.show()

# %%
# The speed-up
# ------------
# Each ratio is over whichever of TorchRL's two versions is faster on that row. TD(0) has no
# recurrence to speed up, so it is left out of the mean.

for device, rows in results.items():
    print(
        f"{device}: the first call, which compiles or loads code, took {rows[0].first_call:.1f} s"
    )
    if not rows[0].peer:
        print("Install torchrl to compare with it.")
        continue
    for row in rows:
        print(
            f"{row.name:24} {row.speedup:6.1f}×  ({min(row.ratios):.1f} to {max(row.ratios):.1f})"
        )
    speedups = [row.speedup for row in rows if "TD(0)" not in row.name]
    print(f"{'geometric mean':24} {statistics.geometric_mean(speedups):6.1f}×")
if "cuda" not in results:
    print("No GPU was measured.")

# %%
# On a CPU the work is one compiled pass over the data, so a large batch costs little more than
# reading it. A single short trajectory costs mostly the checks and the call into compiled code.
# :doc:`/guides/returns` explains the method.
