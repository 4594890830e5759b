"""The storage that keeps each frame once."""

import copy
import tracemalloc
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from tests.steps import assert_same
from torchrl_modules_ref import data, envs
from torchrl_modules_ref.collectors import Collector
from torchrl_modules_ref.data.replay_buffers.storages import frame_pool

GOLDEN = Path(__file__).parents[2] / "golden" / "frame_buffer_v1"


def film(start, stop, size=3, dtype=torch.int32):
    """Steps whose frames each show their own time."""
    times = torch.arange(start, stop)[:, None] + torch.arange(5)
    frames = times[..., None, None].expand(-1, -1, size, size).to(dtype)
    later = {"pixels": frames[:, 1:]}
    return TensorDict(pixels=frames[:, :4], t=times[:, 0], next=later, batch_size=stop - start)


def buffer_of(size, **options):
    return data.ReplayBuffer(storage=data.LazyFrameStorage(size, **options))


@pytest.mark.parametrize("reach", [None, 3])
def test_the_stacks_are_the_games_own_across_resets_and_the_cursor(reach):
    game = envs.SerialEnv(2, lambda: envs.atari_env("ALE/Pong-v5", max_episode_steps=120))
    game.set_seed(0)
    ours, plain = (
        data.ReplayBuffer(
            storage=kind(90, ndim=2), transform=reach and envs.MultiStepTransform(reach, 0.9)
        )
        for kind in (data.LazyFrameStorage, data.LazyTensorStorage)
    )
    collector, ends = Collector(game, frames_per_batch=14, total_frames=280), 0
    for steps in collector:
        ours.extend(steps.clone()), plain.extend(steps.clone())
        assert_same(ours[:], plain[:], rtol=0, atol=0)
        ends += steps["next", "done"].sum()
    collector.shutdown()
    assert ends >= 8
    assert 45 < ours.storage.frame_count <= 90 + 2 * 9


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from("wwwseclm"), st.integers(0, 40), st.integers(1, 25))))
def test_any_writes_read_as_in_a_plain_storage(changes):
    ours, plain = buffer_of(10), data.ReplayBuffer(storage=data.LazyTensorStorage(10))
    for kind, start, count in [("w", 0, 3), *changes]:
        steps = film(start, start + count)
        for buffer in (ours, plain):
            if kind == "w":
                buffer.extend(steps)
            elif kind == "s":
                buffer[count % len(buffer)] = steps[0]
            elif kind == "e":
                buffer.set_at_("pixels", steps["pixels"][0], count % len(buffer))
            elif kind == "m":
                buffer.empty()
                buffer.add(steps[0])
        if kind == "c":
            ours = copy.deepcopy(ours)
        if kind == "l":
            state, ours = ours.state_dict(), buffer_of(10)
            ours.load_state_dict(state)
        assert_same(stored := ours[:], plain[:], rtol=0, atol=0)
        both = torch.cat([stored["pixels"], stored["next", "pixels"]])
        assert ours.storage.frame_count == len(both.unique())


def test_frames_with_one_checksum_stay_apart(monkeypatch):
    monkeypatch.setattr(frame_pool.zlib, "crc32", lambda frame: 0)
    (buffer := buffer_of(7)).extend(film(0, 21))
    assert_same(buffer[:], film(14, 21))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float64])
def test_frames_keep_their_dtype(dtype):
    (buffer := buffer_of(9)).extend(steps := film(0, 5, dtype=dtype))
    assert_same(buffer[:], steps, rtol=0, atol=0)
    assert buffer[torch.zeros(0, dtype=torch.long)]["pixels"].shape == (0, 4, 3, 3)


def test_a_full_ring_and_its_checkpoint_take_one_frame_for_each_step(tmp_path):
    size, frame_bytes = 1000, 42 * 42 * 4
    tracemalloc.start()
    try:
        buffer = buffer_of(size)
        for start in range(0, 3 * size, 20):
            buffer.extend(film(start, start + 20, size=42))
        tracemalloc.reset_peak()
        buffer.dumps(tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size * frame_bytes < peak < 1.2 * size * frame_bytes
    assert sum(x.stat().st_size for x in tmp_path.iterdir()) < 1.05 * size * frame_bytes


def test_a_plain_checkpoint_loads_but_not_the_other_way():
    ours, plain = buffer_of(9), data.ReplayBuffer(storage=data.LazyTensorStorage(9))
    plain.extend(film(0, 6))
    ours.load_state_dict(plain.state_dict())
    assert_same(ours[:], film(0, 6))
    assert ours.storage.frame_count == 10
    with pytest.raises(ValueError, match="Load it into a LazyFrameStorage"):
        plain.load_state_dict(ours.state_dict())
    with pytest.raises(ValueError, match="frame_dims=2"):
        buffer_of(9, frame_dims=1).load_state_dict(ours.state_dict())


def test_a_state_with_an_unknown_frame_changes_nothing():
    (buffer := buffer_of(9)).extend(film(0, 6))
    state = buffer.state_dict()
    state["storage"]["columns"]["pixels",][2, 1] = 10_000
    with pytest.raises(ValueError, match="does not fit the saved frames"):
        buffer.load_state_dict(state)
    assert_same(buffer[:], film(0, 6))


def test_the_stored_checkpoint_opens():
    (buffer := buffer_of(6)).loads(GOLDEN)
    assert_same(buffer[:], torch.cat([film(6, 8), film(2, 6)]))


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        ({"observation": torch.zeros(4, 3, 3)}, KeyError, "lacks 'pixels'"),
        ({"pixels": torch.zeros(3)}, ValueError, "frames of 2 dimensions"),
        ({"pixels": "a text"}, ValueError, "must be a tensor"),
        ({"pixels": torch.zeros(84, 84, 4)}, ValueError, "channels last"),
    ],
)
def test_what_has_no_frames_is_refused(step, error, message):
    with pytest.raises(error, match=message):
        (buffer := buffer_of(5)).add(TensorDict(step))
    buffer.extend(film(0, 2))
    assert len(buffer) == 2
