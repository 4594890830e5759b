"""
How fast is hashing?
====================

This page times ``Hash`` on the FEN strings of chess positions, and ``SipHash`` on rows of floats,
beside TorchRL's. It then sets ``Hash`` beside a bare loop over hashlib, and shows how the time grows
with the batch. Everything runs on one thread.
"""

import hashlib
import statistics
import timeit

import matplotlib.pyplot as plt
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from torchrl_modules_ref.bench import describe_machine, run_family
from torchrl_modules_ref.data import SipHash
from torchrl_modules_ref.envs import Hash

torch.set_num_threads(1)

# %%
# Beside TorchRL
# --------------
# TorchRL's ``Hash`` takes no batch, so it is timed in two loops: over the tensordicts of the rows,
# and over the bare strings with ``call_hash_fn``. A ratio is over the faster loop. It is the median
# of nine turns, with their range.

for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
    rows = run_family("hashing", device=device)
    print(describe_machine(device))
    for row in rows:
        line = f"{row.name:38} {1e3 * statistics.median(row.ours):7.2f} ms"
        if row.peer:
            line += f" {row.speedup:6.1f}×  ({min(row.ratios):.1f} to {max(row.ratios):.1f})"
        print(line)
    if rows[0].peer:
        print(f"{'geometric mean':49} {statistics.geometric_mean(r.speedup for r in rows):6.1f}×")
if not torch.cuda.is_available():
    print("No GPU was measured.")

# %%
# Beside hashlib, up to a million rows
# ------------------------------------
# A flat line means that the time is linear in the rows. The bare loop starts from a list, and ends
# with a list of ``bytes``. Each point is the best of three turns.


def contenders(count):
    texts = [f"rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 {i}" for i in range(count)]
    strings = TensorDict(x=NonTensorStack(*map(NonTensorData, texts)), batch_size=[count])
    floats = TensorDict(x=torch.randn(count, 16), batch_size=[count])
    return {
        "Hash with a table, strings": lambda: Hash("x", "h", repertoire={})(strings),
        "Hash, strings": lambda: Hash("x", "h")(strings),
        "bare hashlib, strings": lambda: [hashlib.sha256(x.encode()).digest() for x in texts],
        "Hash, 16 floats": lambda: Hash("x", "h")(floats),
        "SipHash, 16 floats": lambda: SipHash()(floats["x"]),
    }


sizes, times = [10**3, 10**4, 10**5, 10**6], {}
for count in sizes:
    for name, call in contenders(count).items():
        times.setdefault(name, []).append(
            min(timeit.repeat(call, number=1, repeat=3)) / count * 1e9
        )

_, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
print(f"{'nanoseconds per row':28}", *(f"{count:>10,}" for count in sizes))
for name, values in times.items():
    axes.loglog(sizes, values, marker="o", label=name)
    print(f"{name:28}", *(f"{value:10.0f}" for value in values))
axes.set(xlabel="rows", ylabel="nanoseconds per row (lower is better)")
axes.figure.legend(loc="outside right upper")
plt.show()

# %%
# SHA-256 itself is hashlib's, so the bare loop is about the least that ``Hash`` could cost. The rest
# is reading the strings out of the tensordict, and the table. ``SipHash`` is one compiled pass over
# the tensor's memory.
