"""Decides which rows have changed between two runs. docs/guides/benchmarks.md has the method."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from torchrl_modules_ref._core.extras import import_extra
from torchrl_modules_ref.bench.reporting.timings import Timing, Timings

FALSE_ALARMS = 0.05  # the chance of marking any unchanged row, however many there are
BORROWED = 4  # a row's own variance is blended with the run's, which counts as this many processes
# A busy machine slows some code more than the yardstick, and some less. So this share of a
# correction by the yardstick is added to the interval.
DOUBT = 0.5
FEWEST_ROWS = 8  # to read the noise off the rows, where each side has one process


@dataclass(frozen=True)
class Change:
    """A row of both runs. Changes are shares of the baseline's calls per second."""

    name: str
    old: Timing
    new: Timing
    change: float
    interval: tuple[float, float] | None
    verdict: str  # "improved", "worsened" or ""


@dataclass(frozen=True)
class Comparison:
    rows: list[Change]
    added: list[str]
    missing: list[str]
    warnings: list[str]
    threshold: float
    corrected: bool  # by the yardstick

    def marked(self, verdict: str) -> list[Change]:
        return [row for row in self.rows if row.verdict == verdict]


@dataclass(frozen=True)
class _Estimate:
    gain: float  # the logarithm of the old time over the new
    weight: float  # the gain's variance, in variances of one process
    squares: float  # of the processes about their mean
    freedom: int
    within: float  # the gain's variance, if a whole process were as noisy as one of its samples
    doubt: float = 0.0


def compare(old: Timings, new: Timings, threshold: float) -> Comparison:
    stats = import_extra("scipy.stats", "bench", "Comparing benchmarks")
    names = [name for name in new.rows if name in old.rows]
    paired = bool(old.run) and old.run == new.run
    # The yardstick's own time depends on the hardware and on torch, so it serves only within those.
    timings = [side.rows[name] for side in (old, new) for name in names]
    corrected = not paired and old.context == new.context
    corrected &= all(len(timing.relative) == len(timing.typical) for timing in timings)
    estimates = [_estimate(old.rows[name], new.rows[name], paired, corrected) for name in names]
    rows, warnings = [], _differences(old, new)
    for name, estimate, noise in zip(names, estimates, _noises(estimates), strict=True):
        change, interval, verdict = math.expm1(estimate.gain), None, ""
        if noise is not None:
            variance, freedom = noise
            quantile = stats.t.isf(FALSE_ALARMS / 2 / len(names), freedom)
            margin = min(quantile * math.sqrt(variance) + estimate.doubt, 50)
            interval = math.expm1(estimate.gain - margin), math.expm1(estimate.gain + margin)
            if abs(estimate.gain) > margin and abs(change) > threshold:
                verdict = "improved" if change > 0 else "worsened"
        rows.append(Change(name, old.rows[name], new.rows[name], change, interval, verdict))
    if names and not any(estimate.freedom for estimate in estimates):
        warnings.append(_one_process_warning(rows))
    return Comparison(
        rows,
        [name for name in new.rows if name not in old.rows],
        [name for name in old.rows if name not in new.rows],
        warnings,
        threshold,
        corrected,
    )


def _estimate(old: Timing, new: Timing, paired: bool, corrected: bool) -> _Estimate:
    before, after = ([math.log(x) for x in side.typical] for side in (old, new))
    within = old.spread**2 + new.spread**2
    if paired and len(before) == len(after):
        gains = [x - y for x, y in zip(before, after, strict=True)]
        if old.turns and list(map(len, old.turns)) == list(map(len, new.turns)):
            gains = list(map(_gain_by_turns, old.turns, new.turns))
        count = len(gains)
        return _Estimate(statistics.fmean(gains), 2 / count, _squares(gains) / 2, count - 1, within)
    gain = measured = statistics.fmean(before) - statistics.fmean(after)
    if corrected:
        before, after = ([math.log(x) for x in side.relative] for side in (old, new))
        gain = statistics.fmean(before) - statistics.fmean(after)
    return _Estimate(
        gain,
        1 / len(before) + 1 / len(after),
        _squares(before) + _squares(after),
        len(before) + len(after) - 2,
        within,
        DOUBT * abs(gain - measured),
    )


def _gain_by_turns(before: list[float], after: list[float]) -> float:
    """The mean of the middle half. Neighbouring turns have met the machine in the same state."""
    gains = sorted(math.log(x / y) for x, y in zip(before, after, strict=True))
    return statistics.fmean(gains[len(gains) // 4 : len(gains) - len(gains) // 4])


def _squares(values: list[float]) -> float:
    mean = statistics.fmean(values)
    return sum((x - mean) ** 2 for x in values)


def _noises(estimates: list[_Estimate]) -> list[tuple[float, float] | None]:
    """Returns the variance of each gain and its degrees of freedom, where they can be known."""
    freedom = sum(x.freedom for x in estimates)
    if not freedom:
        if len(estimates) < FEWEST_ROWS:
            return [None] * len(estimates)
        # Most rows are taken to be unchanged. The median of |N(0, σ²)| is 0.6745 σ, and as an
        # estimate of σ it is worth 37% of the rows.
        usual = (statistics.median(abs(x.gain) for x in estimates) / 0.6745) ** 2
        return [(max(usual, x.within), 0.37 * len(estimates)) for x in estimates]
    pooled, noises = sum(x.squares for x in estimates) / freedom, list[Any]()
    for x in estimates:
        if x.freedom:
            borrowed = min(BORROWED, freedom - x.freedom)
            variance = (borrowed * pooled + x.squares) / (borrowed + x.freedom)
            noises.append((x.weight * variance, borrowed + x.freedom))
        else:
            noises.append((max(x.weight * pooled, x.within), min(2 * BORROWED, freedom)))
    return noises


def _one_process_warning(rows: list[Change]) -> str:
    if rows[0].interval is None:
        cause = f"With under {FEWEST_ROWS} rows, the noise is unknown and no row is judged."
    else:
        usual = statistics.median(row.change for row in rows)
        cause = (
            "The noise is read off the rows, so a change to most of them would pass for noise. "
            f"The median row moved by {usual:+.1%}."
        )
    return f"Each side is one process. {cause} For a better verdict, give each a folder of runs."


def _differences(old: Timings, new: Timings) -> list[str]:
    found = [*old.warnings, *new.warnings]
    for name in old.context | new.context:
        before, after = old.context.get(name), new.context.get(name)
        if before != after:
            found.append(f"{name} differs: {before or 'unknown'}, and now {after or 'unknown'}.")
    return found
