"""Looks for an operation that pairs every step with every other.

The values cannot show it: noise and batch statistics tie the steps together too. But given a number of
rows that no other size is a multiple of, the shapes do.
"""

import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchrl_modules_ref.objectives.checking.trial import Trial

# Attention and contrastive losses pair the rows with these, and nobody does by accident.
PRODUCTS = {"matmul", "mm", "bmm", "baddbmm", "einsum", "linear", "cdist", "outer"}
PRODUCTS |= {"multi_head_attention_forward"}
# These broadcast, and then reduce the evidence away.
DISTANCES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}
LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parent)


def broadcast(trial: Trial) -> Iterator[str]:
    loss = trial.copy()
    with (survey := _Watch()):
        trial.call(loss, trial.plain)
    primes = (n for n in itertools.count(5) if all(n % k for k in range(2, n)))
    rows = next(n for n in primes if all(size % n for size in survey.sizes if size))
    batch, loss = trial.plain[torch.arange(rows) % len(trial.plain)], trial.copy()
    advice = "Give both the same shape, with squeeze(-1) or aligned()."
    try:
        with (watch := _Watch(rows)):
            trial.call(loss, batch)
    except RuntimeError as error:
        yield (
            f"The loss runs on a batch of shape {list(trial.plain.shape)}, but on {list(batch.shape)} "
            f"it raises {str(error)!r}. Two tensors may fit only by chance. {advice}"
        )
    for found in watch.found[:1]:
        yield f"{found} pairs each of B steps with all the others. {advice}"


class _Watch(TorchFunctionMode):
    """Notes every size, and each operation whose result has the rows in two dimensions."""

    def __init__(self, rows: int | None = None) -> None:
        super().__init__()
        self.rows, self.sizes, self.found = rows, set[int](), list[str]()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "").strip("_")
        made = list(_tensors([result]))
        shapes = [x.shape for x in _tensors([args, list((kwargs or {}).values())])]
        self.sizes.update(*shapes, *(x.shape for x in made))
        given = [shape for shape in shapes if self._count(shape)]
        if name in PRODUCTS or len(given) < 2 or max(map(self._count, given)) > 1:
            return result
        results = [x.shape for x in made if x.is_floating_point()]
        results += [torch.broadcast_shapes(*given)] if name in DISTANCES else []
        if any(self._count(shape) > 1 for shape in results):
            operands = " and ".join(dict.fromkeys(map(self._shown, given)))
            self.found.append(f"In {_caller()}, {name} of {operands}")
        return result

    def _count(self, shape: torch.Size) -> int:
        return sum(size > 0 and size % self.rows == 0 for size in shape) if self.rows else 0

    def _shown(self, shape: torch.Size) -> str:
        return f"[{', '.join('B' if self._count(torch.Size([n])) else str(n) for n in shape)}]"


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, Tensor) and not (
            value.is_nested or torch.nn.parameter.is_lazy(value)
        ):
            yield value


def _caller() -> str:
    frames = reversed(traceback.extract_stack())
    frame = next(x for x in frames if not any(map(Path(x.filename).is_relative_to, LIBRARIES)))
    return f"{frame.name} ({Path(frame.filename).name}, line {frame.lineno})"
