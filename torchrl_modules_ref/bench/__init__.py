"""Benchmarks: the same code timed on this package and on TorchRL, side by side."""

from torchrl_modules_ref.bench.machine import describe_machine
from torchrl_modules_ref.bench.measure import run_family
from torchrl_modules_ref.bench.report import format_rows, plot_rows
from torchrl_modules_ref.bench.row import Row

__all__ = ["Row", "describe_machine", "format_rows", "plot_rows", "run_family"]
