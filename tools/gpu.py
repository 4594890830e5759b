"""Runs the tests that need a GPU, and times the main benchmarks on it beside TorchRL.

Run it from the root of a clone, as `python -m tools.gpu`. It installs and fetches nothing.
"""

import argparse
import importlib.util
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
NEEDS = ("torch", "tensordict", "numba", "torchrl", "gymnasium", "pytest")
# The files whose tests need more, and are left out without it.
NEEDS_MORE = {
    "tests/collectors/test_single.py": ("psutil",),
    "tests/gallery/test_devices.py": ("matplotlib", "tqdm"),
    "tests/gallery/test_training.py": ("matplotlib", "tqdm"),
}
# Families, and patterns for their rows. The time may run out, so the most important come first.
PROFILE = (
    ("updates", r"(SAC|PPO|DQN|TD3), (eager|replayed)"),
    ("training", r".*"),
    ("values", r"GAE (300×500|32×512, γ a number)|TD\(λ\).*"),
    ("replay", r"sample, tensor, (random|without replacement|8 slices)|add, tensor, random"),
    ("losses", r"(DQN|SAC shared|PPO shared), eager, with backward"),
    ("updates", r".*, (eager|replayed).*"),
)
TESTS_SHARE = 0.4  # of the time, at most
GRACE = 10  # seconds in which interrupted tests report their failures


def absent(modules):
    return [module for module in modules if importlib.util.find_spec(module) is None]


def pytest_command():
    """Names the files, because most of the others import packages that no GPU test needs."""
    files = []
    for file in sorted(ROOT.glob("tests/**/test_*.py")):
        name = file.relative_to(ROOT).as_posix()
        if not re.search(r"pytest\.mark\.gpu\b", file.read_text("utf-8")):
            continue
        if missing := absent(NEEDS_MORE.get(name, ())):
            print(f"Leaving out {name}, which needs {' and '.join(missing)}.", flush=True)
        else:
            files.append(name)
    without_plugins = "addopts=--import-mode=importlib --strict-markers"
    options = ["-m", "gpu", "-o", without_plugins, "-q", "--tb=short", "--disable-warnings"]
    return [sys.executable, "-m", "pytest", *options, "--continue-on-collection-errors", *files]


def run_tests(command, seconds):
    """Returns what went wrong, or nothing."""
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])  # for the tests' own processes
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    with subprocess.Popen(command, cwd=ROOT, env=environment) as tests:
        try:
            return "The tests failed." if tests.wait(seconds) else ""
        except subprocess.TimeoutExpired:
            tests.send_signal(signal.SIGINT)
            try:
                tests.wait(GRACE)
            except subprocess.TimeoutExpired:
                tests.kill()
            return f"The tests were stopped after {seconds:.0f} s. Give more --minutes."


def profile():
    from torchrl_modules_ref.bench.workloads.families import FAMILIES

    rows = {
        (family, workload.name): (family, workload)
        for family, pattern in PROFILE
        for workload in FAMILIES[family]()
        if re.fullmatch(pattern, workload.name)
    }
    return list(rows.values())


def check_machine(device):
    """Returns the name of the card. Loads no more than torch, so that a refusal is quick."""
    if missing := absent(NEEDS):
        raise ValueError(f"This needs {', '.join(missing)}, which this Python lacks.")
    import torch

    if device == "cpu":
        return None
    if not torch.backends.cuda.is_built():
        raise ValueError(
            f"There is no GPU to use: torch {torch.__version__} is built without CUDA."
        )
    if not torch.cuda.is_available():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "See `nvidia-smi`." if hidden is None else f"CUDA_VISIBLE_DEVICES is {hidden!r}."
        raise ValueError(f"There is no GPU to use: torch {torch.__version__} finds none. {hint}")
    return torch.cuda.get_device_name()


def choose_output(card, args):
    if args.output is None and card is None:
        raise ValueError("A trial on the CPU is not for the Performance page. Name an --output.")
    name = "-".join(re.findall(r"[a-z0-9]+", f"cuda {card}".lower()))
    output = args.output or ROOT / "docs" / "results" / f"{name}.json"
    if output.exists() and not (args.force and output.is_file()):
        raise ValueError(f"{output} exists. Name another --output, or replace a file with --force.")
    if not os.access(output.parent, os.W_OK):
        raise ValueError(f"{output.parent} is not a folder that can be written to.")
    return output


def test_and_measure(args):
    start, seconds = time.monotonic(), 60 * args.minutes
    output = choose_output(check_machine(args.device), args)
    from torchrl_modules_ref.bench.commands import INTERRUPTED, carry_out
    from torchrl_modules_ref.bench.harness.runner import Run, Settings
    from torchrl_modules_ref.bench.reporting import report
    from torchrl_modules_ref.bench.workloads.workload import OURS

    def announce(row, total):
        print(f"{time.monotonic() - start:4.0f} s  {row}", file=sys.stderr, flush=True)

    failure = run_tests(pytest_command(), TESTS_SHARE * seconds)
    run = Run(Settings(args.device), output, peer=True, against=None)
    if not carry_out(run, lambda: run.execute(profile(), announce, start + seconds)):
        return INTERRUPTED
    results = run.results[OURS]
    print(report.render(results, markdown=False), end="\n\n")
    compared = sum(bool(record.row().peer) for record in results.rows)
    print(f"{compared} of {len(results.rows)} rows were timed beside TorchRL.", end=" ")
    print(f"{len(run.faults)} failed. {failure or 'No test failed.'}")
    return int(bool(failure or run.faults or not compared))


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tools.gpu", description=__doc__)
    add = parser.add_argument
    add("-o", "--output", type=Path, metavar="FILE", help="default: docs/results/cuda-<card>.json")
    add("--force", action="store_true", help="replace the output file if it exists")
    add("--minutes", type=float, default=9, help="when to stop measuring (default: 9)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries the command out")
    args = parser.parse_args(argv)
    if not 0 < args.minutes <= 600:
        parser.error(f"--minutes must be over 0 and at most 600, got {args.minutes:g}")
    try:
        return test_and_measure(args)
    except (ValueError, OSError) as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # not every code page has γ and λ
    sys.exit(main())
