"""Writes a comparison out."""

import statistics

from torchrl_modules_ref.bench.reporting.comparison import FALSE_ALARMS, Change, Comparison
from torchrl_modules_ref.bench.reporting.tables import duration, figure, literal, printable, table

HEAD = ("Name", "Max", "Mean", "Ops", "Baseline Ops", "Change", "Interval", "Verdict")


def render(comparison: Comparison, markdown: bool) -> str:
    text, bullet = (literal, "- ") if markdown else (printable, "  ")
    improved, worsened = comparison.marked("improved"), comparison.marked("worsened")
    totals = f"Total: {len(comparison.rows)}. Improved: {len(improved)}. Worsened: {len(worsened)}."
    parts = [f"**{totals}**" if markdown else totals]
    if comparison.rows:
        others = [row for row in comparison.rows if not row.verdict]
        rows = [[text(row.name), *_cells(row)] for row in worsened + improved + others]
        parts.append(table(HEAD, rows, markdown))
        correction = ", corrected for the machine's speed in each run" * comparison.corrected
        parts.append(
            f"Ops are calls a second, and Change is theirs{correction}.\n"
            f"A row is marked if it moved by more than {100 * comparison.threshold:g}% and its interval "
            f"leaves out zero.\nThe intervals hold together at {1 - FALSE_ALARMS:.0%}."
        )
    lists = {"Added": comparison.added, "Missing": comparison.missing}
    for title, items in (lists | {"Warnings": comparison.warnings}).items():
        if items:
            parts.append("\n".join([f"{title}:", *(bullet + text(item) for item in items)]))
    return "\n\n".join(parts)


def _cells(row: Change) -> list[str]:
    return [
        duration(max(row.new.slowest)),
        duration(statistics.fmean(row.new.means)),
        figure(row.new.ops),
        figure(row.old.ops),
        f"{row.change:+.1%}",
        "{:+.1%} to {:+.1%}".format(*row.interval) if row.interval else "unknown",
        row.verdict,
    ]
