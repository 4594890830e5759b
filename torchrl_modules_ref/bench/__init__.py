"""Benchmarks: the same code timed on this package and on TorchRL, side by side."""

from torchrl_modules_ref.bench.families import Row, describe_machine, run_family

__all__ = ["Row", "describe_machine", "run_family"]
