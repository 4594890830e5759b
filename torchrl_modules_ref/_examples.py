"""Finds the package's docstring examples, and runs them as a reader would."""

import doctest
import fnmatch
import importlib
import importlib.util
import pkgutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import ModuleType

import torchrl_modules_ref

EXTRAS = ("gymnasium",)
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


@dataclass
class Report:
    """What became of some examples. Each docstring or page counts as one."""

    passed: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, list[str]] = field(default_factory=dict)
    statements: int = 0


def modules() -> Iterator[ModuleType]:
    yield torchrl_modules_ref
    for found in pkgutil.walk_packages(torchrl_modules_ref.__path__, "torchrl_modules_ref."):
        try:
            yield importlib.import_module(found.name)
        except ModuleNotFoundError as error:
            # Some private modules load only with their extra. They have no examples.
            if error.name not in EXTRAS:
                raise


def docstring_examples() -> Iterator[tuple[doctest.DocTest, list[str]]]:
    """Yields each example, with the packages that it declares and that are not installed."""
    for module in modules():
        requirements = getattr(module, "__doctest_requires__", {})
        # An empty namespace, where doctest would hand over the module's globals.
        for test in doctest.DocTestFinder().find(module, globs={}):
            name = test.name.removeprefix(f"{module.__name__}.")
            needed = [
                package
                for patterns, packages in requirements.items()
                for pattern in ([patterns] if isinstance(patterns, str) else patterns)
                for package in packages
                if fnmatch.fnmatch(name, pattern)
            ]
            if test.examples:
                yield test, [p for p in needed if importlib.util.find_spec(p) is None]


def failure_of(test: doctest.DocTest) -> str:
    """Runs an example. Returns doctest's account of what went wrong, or an empty string."""
    lines: list[str] = []
    doctest.DocTestRunner(verbose=False, optionflags=FLAGS).run(test, out=lines.append)
    return "".join(lines)


def run(examples: Iterable[tuple[doctest.DocTest, list[str]]]) -> Report:
    report = Report()
    for test, missing in examples:
        if missing:
            report.skipped[test.name] = missing
        elif failure := failure_of(test):
            report.failed[test.name] = failure
        else:
            report.passed.append(test.name)
            report.statements += len(test.examples)
    return report
