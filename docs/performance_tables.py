"""Turns the files of `make bench` into the tables of the Performance page."""

import collections

from torchrl_modules_ref.bench import format_rows
from torchrl_modules_ref.bench.harness import documents, results
from torchrl_modules_ref.bench.reporting import report
from torchrl_modules_ref.bench.workloads.families import FAMILIES


def performance_tables(folder):
    runs = {
        file.stem: results.parse(documents.load(file)) for file in sorted(folder.glob("*.json"))
    }
    for name, run in runs.items():
        if not run.complete:
            raise ValueError(
                f"The run in {name}.json was interrupted. Finish it, or restore the file."
            )
    gpus = [run for run in runs.values() if "gpu" in run.hardware]
    tables = {
        "machine": _origin(runs["cpu"]),
        "gpu": " ".join(f"GPU: {_origin(run)}" for run in gpus) or "No GPU has been measured.",
        "goals": report.goals_table(runs["cpu"], markdown=True),
    }
    for family in FAMILIES:
        parts = []
        for run in (runs["cpu"], *gpus):
            rows = report.families_of(run).get(family, [])
            title = f"{len(rows)} rows on {run.hardware.get('gpu', 'the CPU')}"
            table = format_rows(rows, markdown=True, costs=True)
            parts.append(
                f'<details class="rows"><summary>{title}</summary>\n\n{table}\n\n</details>'
            )
        tables[f"rows_{family}"] = "\n\n".join(parts)
    return tables


def _origin(run):
    later = collections.Counter(row.commit[:7] for row in run.rows if row.commit)
    again = "".join(f", and {count} rows at `{commit}`" for commit, count in later.items())
    return f"{report.describe(run)}. The run is at commit `{run.commit[:7]}`{again}."
