"""The ``torchrl-ref`` command."""

import argparse
import io
import platform
import sys
from collections.abc import Sequence
from importlib.metadata import version

from torchrl_modules_ref import __version__, _examples
from torchrl_modules_ref.bench.commands import declare_bench, declare_compare
from torchrl_modules_ref.bench.reporting.tables import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    parser = argparse.ArgumentParser(prog="torchrl-ref")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    summary = "run every docstring example against the installed torch and tensordict"
    verify = commands.add_parser("verify", help=summary, description=summary)
    verify.add_argument("names", nargs="*", help="run only the examples with one of these names")
    verify.add_argument("-v", "--verbose", action="store_true", help="also list those that pass")
    verify.set_defaults(run=_verify)
    for name, summary, declare in (
        ("bench", "time the workloads, alone, beside TorchRL or against a revision", declare_bench),
        ("compare", "say which rows have changed between two runs of benchmarks", declare_compare),
    ):
        declare(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every code page has γ and λ
    try:
        return args.run(args)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"torchrl-ref: {printable(str(error))}", file=sys.stderr)
        return 2


def _verify(args: argparse.Namespace) -> int:
    examples = list(_examples.docstring_examples())
    if not examples:
        print("The package has no docstrings here. Run Python without -OO.", file=sys.stderr)
        return 2
    for name in args.names:
        if not any(name in test.name.split(".") for test, _ in examples):
            print(f"No example is named {name!r}. Give a class or a function.", file=sys.stderr)
            return 2
    if args.names:
        examples = [pair for pair in examples if set(args.names) & set(pair[0].name.split("."))]
    stack = ", ".join(f"{name} {version(name)}" for name in ("torch", "tensordict", "numba"))
    print(f"torchrl_modules_ref {__version__} on Python {platform.python_version()}, {stack}")
    report = _examples.run(examples)
    for name in report.passed if args.verbose else ():
        print(f"passed {name}")
    for name, packages in report.skipped.items():
        print(f"skipped {name}: needs {', '.join(packages)}")
    for name, failure in report.failed.items():
        print(f"FAILED {name}\n{failure}")
    counts = len(report.passed), len(report.failed), len(report.skipped)
    print("examples: {} passed, {} failed, {} skipped".format(*counts))
    return int(bool(report.failed))
