"""What a benchmark is: code written once, which takes the package as a parameter."""

import importlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch


@dataclass
class Side:
    """One of the two packages, with the device to run on, and what to close afterwards."""

    package: str
    device: torch.device
    cleanup: ExitStack = field(default_factory=ExitStack)

    def module(self, path: str) -> ModuleType:
        return importlib.import_module(f"{self.package}.{path}")


@dataclass(frozen=True)
class Workload:
    """One row of a family.

    ``prepare`` builds the inputs and returns the calls to time, by the name of their variant. The
    first result of each call is compared across the variants and the packages, after ``answer``
    has picked out what must agree. Where that cannot show much, ``proof`` computes what must agree
    instead. Our side may add a ``"floor"``: the same work in plain torch.
    """

    name: str
    prepare: Callable[[Side], dict[str, Callable[[], Any]]]
    answer: Callable[[Any], Any] = lambda result: result
    proof: Callable[[Side], Any] | None = None
    measures_memory: bool = False
