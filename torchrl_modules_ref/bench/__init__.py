"""Benchmarks: the same code timed on this package and on TorchRL, side by side."""

from torchrl_modules_ref.bench.harness.machine import describe_machine
from torchrl_modules_ref.bench.harness.measure import run_family
from torchrl_modules_ref.bench.harness.row import Row
from torchrl_modules_ref.bench.reporting.report import format_rows, plot_rows

__all__ = ["Row", "describe_machine", "format_rows", "plot_rows", "run_family"]
