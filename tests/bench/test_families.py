import pytest
import torch

from tests.objectives.cases import gradients, total
from torchrl_modules_ref.bench import agents, families, floors, run_family, timing
from torchrl_modules_ref.bench.workload import Side, Workload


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


def test_a_peer_that_cannot_run_is_listed_with_the_reason(monkeypatch):
    def prepare(side):
        return {"plain": lambda: torch.ones(2) @ torch.ones(3 if side.package == "torchrl" else 2)}

    monkeypatch.setitem(families.FAMILIES, "half", lambda: [Workload("product", prepare)])
    (row,) = run_family("half", peer=True, rounds=1, seconds=1e-4)
    assert (row.peer, len(row.ours), "inconsistent tensor size" in row.note) == ({}, 1, True)


def test_peak_memory_counts_what_is_held_at_once():
    def call():
        return [torch.empty(1000).sum() for _ in range(3)]

    assert 4000 <= timing.peak_bytes(call, torch.device("cpu")) < 4100


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("algorithm", floors.FLOORS)
def test_a_floor_computes_what_our_loss_does(algorithm, shared):
    side = Side("torchrl_modules_ref", torch.device("cpu"))
    loss, data = (
        agents.make_loss(side, algorithm, shared),
        agents.make_batch(algorithm, side.device),
    )
    results = []
    for call in (floors.FLOORS[algorithm](loss, data), lambda: total(loss(data))):
        torch.manual_seed(0)
        results.append((value := call(), gradients(value, loss)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "only"), [("losses", "shared, eager, forward"), ("policies", "batch 1")]
)
def test_families_agree_with_the_peer(family, only):
    rows = run_family(family, peer=True, only=only, rounds=1, seconds=1e-5)
    assert [len(row.ratios) for row in rows] == [1] * 9


@pytest.mark.parametrize(
    ("family", "only", "count"),
    [
        ("replay", "tensor, random", 3),
        ("replay", "memmap, 8", 1),
        ("collectors", "Pole, single", 1),
    ],
)
def test_buffers_and_collectors_agree_with_the_peer(family, only, count):
    rows = run_family(family, peer=True, only=only, rounds=1, seconds=1e-5)
    assert [len(row.ratios) for row in rows] == [1] * count
