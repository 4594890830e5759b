"""Runs a family of workloads."""

import importlib.util
import platform
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import torch

from torchrl_modules_ref._core.checks import check_choice, check_positive_int
from torchrl_modules_ref.bench import collectors, envs, hashing, losses, policies, replay, values
from torchrl_modules_ref.bench.timing import interleaved, peak_bytes, thread_count
from torchrl_modules_ref.bench.workload import Side, Workload

FAMILIES = {
    "values": values.workloads,
    "envs": envs.workloads,
    "step_mdp": envs.step_mdp_workloads,
    "hashing": hashing.workloads,
    "policies": policies.workloads,
    "losses": losses.workloads,
    "replay": replay.workloads,
    "replay_scaling": replay.scaling_workloads,
    "collectors": collectors.workloads,
}


@dataclass(frozen=True)
class Row:
    """The timings of one workload.

    Args:
        name: The workload's name.
        ours: Our seconds per call, in each round.
        peer: The same for each of TorchRL's variants. Empty if TorchRL was not timed.
        first_call: The seconds that our first call took, with any compilation.
        floor: The seconds per call of the same work in plain torch, where that was timed.
        memory: The most bytes of tensors that a call adds, for ``"ours"`` and each of TorchRL's
            variants, where that was measured.
        note: Why a variant of TorchRL's could not run, if one could not.

    Examples:
        The speed-up is over the peer's faster variant: the median of 8, 10 and 6.

        >>> from torchrl_modules_ref.bench import Row
        >>> peer = {"plain": [50.0, 50.0, 50.0], "vec": [8.0, 10.0, 12.0]}
        >>> row = Row("GAE", ours=[1.0, 1.0, 2.0], peer=peer, first_call=3.0)
        >>> row.ratios, row.speedup
        ([8.0, 10.0, 6.0], 8.0)
    """

    name: str
    ours: list[float]
    peer: dict[str, list[float]]
    first_call: float
    floor: list[float] = field(default_factory=list)
    memory: dict[str, int] = field(default_factory=dict)
    note: str = ""

    @property
    def ratios(self) -> list[float]:
        """For each round, the time of the peer's faster variant over ours."""
        if not self.peer:
            raise ValueError(f"TorchRL was not timed on {self.name!r}, so there is no ratio.")
        fastest = min(self.peer.values(), key=statistics.median)
        return [theirs / ours for theirs, ours in zip(fastest, self.ours, strict=True)]

    @property
    def speedup(self) -> float:
        """The median of :attr:`ratios`."""
        return statistics.median(self.ratios)


def run_family(
    family: str,
    *,
    device: torch.device | str = "cpu",
    peer: bool | None = None,
    only: str = "",
    rounds: int = 9,
    seconds: float = 0.05,
) -> list[Row]:
    """Times a family of workloads on one thread, after checking that all sides agree.

    Args:
        family: The family's name. :doc:`/performance` lists them.
        device: Where to run.
        peer: Whether to time TorchRL too. Defaults to whether it is installed.
        only: Runs only the workloads whose names contain this text.
        rounds: How many turns each side gets.
        seconds: Roughly how long a turn lasts.

    Examples:
        >>> from torchrl_modules_ref.bench import run_family
        >>> rows = run_family("values", peer=False, only="TD(λ)", rounds=3, seconds=0.001)
        >>> [(row.name, len(row.ours)) for row in rows]
        [('TD(λ) 300×500', 3)]
    """
    check_choice("family", family, FAMILIES)
    rounds = check_positive_int("rounds", rounds)
    installed = importlib.util.find_spec("torchrl") is not None
    if peer and not installed:
        raise ModuleNotFoundError("peer=True needs TorchRL: pip install torchrl==0.15.0")
    packages = ["torchrl_modules_ref"] + ["torchrl"] * (installed if peer is None else peer)
    workloads = list(FAMILIES[family]())
    if not (chosen := [workload for workload in workloads if only in workload.name]):
        raise ValueError(f"only={only!r} matches none of {[w.name for w in workloads]}.")
    with thread_count(1), torch.random.fork_rng(devices=[]):
        return [_run(w, packages, torch.device(device), rounds, seconds) for w in chosen]


def _run(
    workload: Workload, packages: list[str], device: torch.device, rounds: int, seconds: float
) -> Row:
    with ExitStack() as cleanup:
        calls: dict[str, Callable[[], object]] = {}
        proofs: dict[str, object] = {}
        failure = ""
        for package in packages:
            torch.default_generator.manual_seed(0)
            try:
                variants = dict(workload.prepare(side := Side(package, device, cleanup)))
            except RuntimeError as error:
                if package != "torchrl":
                    raise
                failure = f"TorchRL raised {error!r}"
                continue
            if package != "torchrl":
                variants["ours"] = variants.pop("plain")
                variants = {name: variants[name] for name in ("ours", "floor") if name in variants}
            calls |= variants
            proofs |= dict.fromkeys(variants, workload.proof and workload.proof(side))
        start = time.perf_counter()
        expected = workload.answer(calls["ours"]())
        first_call = time.perf_counter() - start
        for name in calls.keys() - {"ours", "floor"}:
            try:
                answer = workload.answer(calls[name]())
            except RuntimeError as error:
                failure = f"TorchRL's {name} variant raised {error!r}"
                del calls[name]
                continue
            pair = (proofs[name], proofs["ours"]) if workload.proof else (answer, expected)
            note = f"{workload.name}: TorchRL's {name} variant and ours give different answers."
            torch.testing.assert_close(*pair, rtol=1e-4, atol=1e-4, msg=note)
        samples = interleaved(calls, device, rounds, seconds)
        measured = calls.keys() - {"floor"} if workload.measures_memory else ()
        memory = {name: peak_bytes(calls[name], device) for name in measured}
    ours, floor = samples.pop("ours"), samples.pop("floor", [])
    return Row(workload.name, ours, samples, first_call, floor, memory, failure)


def describe_machine(device: torch.device | str = "cpu") -> str:
    """Names the hardware and the versions that a timing belongs to.

    Args:
        device: The device that was timed.

    Examples:
        >>> import torch
        >>> from torchrl_modules_ref.bench import describe_machine
        >>> f"torch {torch.__version__}" in describe_machine()
        True
    """
    hardware = platform.processor() or platform.machine()
    if torch.device(device).type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    elif (cpuinfo := Path("/proc/cpuinfo")).exists():
        names = (line for line in cpuinfo.read_text().splitlines() if line.startswith("model name"))
        hardware = next(names, f":{hardware}").partition(":")[2].strip()
    parts = [hardware, f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    if importlib.util.find_spec("torchrl") is not None:
        parts.append(f"TorchRL {version('torchrl')}")
    return ", ".join(parts)
