"""Made-up runs, with a known change and known noise."""

import json

import numpy as np

from torchrl_modules_ref.bench.harness.results import Record, Results


def results(times, run="", **fields):
    """``times`` has seconds by name: a number, or one for each process."""
    rows = [
        Record("f", name, {"ours": [[0.99 * x, x, 1.02 * x] for x in np.atleast_1d(each).tolist()]})
        for name, each in times.items()
    ]
    usual = {"hardware": {"cpu": "Z80"}, "versions": {"torch": "2.13"}, "complete": True}
    return Results(run, "2026-01-01", "abc", settings={}, rows=rows, **usual | fields)


def saved(file, times, **fields):
    results(times, **fields).write(file)
    return str(file)


def pytest_benchmark(times):
    rows = [
        {
            "name": name,
            "fullname": f"test_x.py::{name}",
            "stats": {"max": 2 * x, "mean": 1.25 * x, "median": x, "stddev": x / 100, "rounds": 9},
        }
        for name, x in times.items()
    ]
    machine = {"python_version": "3.11.7", "cpu": {"brand_raw": "Z80", "count": 2}}
    return json.dumps({"machine_info": machine, "benchmarks": rows}, indent=4, ensure_ascii=False)
