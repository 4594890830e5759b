import pytest
import torch

from torchrl_modules_ref.bench import families, run_family, timing
from torchrl_modules_ref.bench.workload import Workload


def test_turns_alternate_and_report_seconds_per_call(monkeypatch):
    clock, order = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def costing(name, seconds):
        return lambda: (order.append(name), clock.__setitem__(0, clock[0] + seconds))

    samples = timing.interleaved(
        {"a": costing("a", 1), "b": costing("b", 2)}, torch.device("cpu"), 3, 2
    )
    assert samples == {"a": [1] * 3, "b": [2] * 3}
    assert "".join(order).endswith("aab" + "baa" + "aab")


def test_values_agree_with_the_peer_and_leave_the_random_state_alone():
    state = torch.get_rng_state()
    rows = run_family("values", peer=True, only="GAE 1×512", rounds=2, seconds=1e-4)
    assert [(set(row.peer), len(row.ratios)) for row in rows] == [({"plain", "vec"}, 2)] * 2
    assert torch.equal(state, torch.get_rng_state())


def test_different_answers_are_not_timed(monkeypatch):
    workload = Workload("length", lambda side: {"plain": lambda: len(side.package)})
    monkeypatch.setitem(families.FAMILIES, "broken", lambda: [workload])
    with pytest.raises(AssertionError, match="different answers"):
        run_family("broken", peer=True)


def test_bad_input():
    with pytest.raises(ValueError, match="family must be one of"):
        run_family("value")
    with pytest.raises(ValueError, match="matches none"):
        run_family("values", only="SAC")
