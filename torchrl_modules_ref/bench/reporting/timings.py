"""What a comparison needs of a run, from our files or pytest-benchmark's."""

import math
import operator
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from torchrl_modules_ref.bench.harness import documents, results
from torchrl_modules_ref.bench.harness.contestant import YARDSTICK
from torchrl_modules_ref.bench.harness.documents import Node
from torchrl_modules_ref.bench.workloads.workload import OURS

# What we take from pytest-benchmark's machine_info, by our name for it.
CONTEXT = {
    "cpu": ("cpu", "brand_raw"),
    "cores": ("cpu", "count"),
    "system": ("system",),
    "python": ("python_version",),
}


@dataclass(frozen=True)
class Timing:
    """One row, with a figure for each process. Times are seconds per call."""

    typical: list[float]  # the median
    means: list[float]
    slowest: list[float]
    spreads: list[float]  # the samples' standard deviation over their mean
    relative: list[float] = field(default_factory=list)  # the median, in times of the yardstick
    turns: list[list[float]] = field(default_factory=list)

    @property
    def ops(self) -> float:
        return 1 / statistics.geometric_mean(self.typical)

    @property
    def spread(self) -> float:
        return math.sqrt(statistics.fmean(x**2 for x in self.spreads))

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(*(x + vars(other)[name] for name, x in vars(self).items()))


@dataclass
class Timings:
    rows: dict[str, Timing]
    context: dict[str, str]
    run: str = ""
    warnings: list[str] = field(default_factory=list)


def read(path: Path) -> Timings:
    """Reads a file, or a folder whose JSON files are runs of the same code."""
    if not path.is_dir():
        return _of_file(path)
    if not (files := sorted(path.rglob("*.json"))):
        raise ValueError(f"The folder {path} has no .json file.")
    merged = _of_file(files[0])
    for file in files[1:]:
        more, merged.run = _of_file(file), ""
        for name, timing in more.rows.items():
            merged.rows[name] = merged.rows[name] + timing if name in merged.rows else timing
        merged.warnings += more.warnings
        if more.context != merged.context:
            merged.warnings.append(f"{files[0]} and {file} differ in hardware or versions.")
    return merged


def _of_file(file: Path) -> Timings:
    document = documents.load(file)
    if "format" in document.of(dict):
        return _of_ours(document)
    if "benchmarks" in document.of(dict):
        return _of_pytest_benchmark(document)
    raise document.fault("is from neither torchrl-ref bench nor pytest-benchmark")


def _of_ours(document: Node) -> Timings:
    run = results.parse(document)
    # Our own version is what is being compared, and the peer's is not.
    context = {k: x for k, x in (run.hardware | run.versions).items() if k not in (OURS, "torchrl")}
    context |= {name: str(run.settings.get(name)) for name in ("device", "threads")}
    timings = Timings({}, context, run.run)
    if not run.complete:
        timings.warnings.append(f"{document.file} is from a run that was interrupted.")
    for node, record in zip(document["rows"].items(), run.rows, strict=True):
        name = f"{record.family}: {record.name}"
        if processes := record.samples.get("ours"):
            timing = Timing(
                [statistics.median(turns) for turns in processes],
                [statistics.fmean(turns) for turns in processes],
                [max(turns) for turns in processes],
                [statistics.pstdev(turns) / statistics.fmean(turns) for turns in processes],
                _relative(processes, record.samples.get(YARDSTICK, [])),
                processes,
            )
            _add(timings, name, timing, node)
            if record.note and "TorchRL" not in record.note:
                timings.warnings.append(f"{name}: {record.note}")
    return timings


def _relative(processes: list[list[float]], yardsticks: list[list[float]]) -> list[float]:
    if list(map(len, processes)) != list(map(len, yardsticks)):
        return []
    pairs = zip(processes, yardsticks, strict=True)
    return [statistics.median(map(operator.truediv, *pair)) for pair in pairs]


def _of_pytest_benchmark(document: Node) -> Timings:
    timings = Timings({}, {})
    for name, path in CONTEXT.items():
        value = document.get("machine_info", {}).of(dict)
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, str | int):
            timings.context[name] = str(value)
    for row in document["benchmarks"].items():
        name, stats = (
            row["fullname" if "fullname" in row.of(dict) else "name"].of(str),
            row["stats"],
        )
        median, mean, slowest = (stats[key].seconds() for key in ("median", "mean", "max"))
        timing = Timing([median], [mean], [slowest], [stats["stddev"].seconds(least=0) / mean])
        _add(timings, name, timing, row)
    return timings


def _add(timings: Timings, name: str, timing: Timing, place: Node) -> None:
    if name in timings.rows:
        raise place.fault(f"repeats the name {name!r}")
    timings.rows[name] = timing
