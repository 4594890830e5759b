"""Buffers and collectors give TorchRL's keys, shapes and values, wherever no draw decides them."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from tests.parity.packages import BOTH, OURS
from tests.steps import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:total_frames")


def episode(length):
    last = (torch.arange(length) == length - 1).unsqueeze(-1)
    later = {"done": last, "terminated": last.clone(), "truncated": last & False}
    return TensorDict(x=torch.arange(length), is_init=last.flip(0), next=later, batch_size=length)


@pytest.mark.parametrize("storage", ["ListStorage", "LazyTensorStorage", "LazyMemmapStorage"])
def test_writes_and_an_ordered_pass(storage):
    results = []
    for p in BOTH:
        sampler = p.SamplerWithoutReplacement(shuffle=False)
        buffer = p.TensorDictReplayBuffer(
            storage=getattr(p, storage)(7), sampler=sampler, batch_size=3
        )
        index = [buffer.extend(episode(5)), buffer.add(episode(2)[1]), buffer.extend(episode(3))]
        results.append((index, [dict(x.items(True, True)) for x in (*buffer, buffer[2:4])]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "options",
    [
        {"slice_len": 3},
        {"num_slices": 2, "truncated_key": None, "init_key": None},
        {"slice_len": 6, "strict_length": False},
        {"slice_len": 6, "strict_length": False, "pad_output": True},
        {"slice_len": 6, "strict_length": False, "output_layout": "batch_time"},
    ],
)
def test_slices_of_one_episode(options):
    batches = []
    for p in BOTH:
        # TorchRL marks the ends of stacked slices only.
        unmarked = {"slice_end_key": None} if p is OURS and "output_layout" not in options else {}
        sampler = p.SliceSampler(**options, **unmarked)
        buffer = p.TensorDictReplayBuffer(storage=p.LazyTensorStorage(9), sampler=sampler)
        buffer.extend(episode(3))
        batches.append(buffer.sample(6))
    assert_same(*batches)


@pytest.mark.parametrize("lanes", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"split_trajs": True},
        {"set_truncated": True},
        {"reset_at_each_iter": True, "track_traj_ids": False},
    ],
)
def test_collected_batches(options, lanes):
    results = []
    for p in BOTH:

        def make(p=p):
            return p.GymEnv("CartPole-v1", categorical_action_encoding=True)

        policy = TensorDictModule(lambda x: (x[..., 2] > 0).long(), ["observation"], ["action"])
        env = p.SerialEnv(lanes, make) if lanes else make()
        settings = {"frames_per_batch": 8, "total_frames": 20, "max_frames_per_traj": 3}
        collector = p.Collector(env, policy, **settings, **options)
        batches = [batch.clone() for batch in collector]
        drawn = ("observation", "action", ("next", "observation"))  # the first states are random
        results.append([b.update({k: torch.zeros_like(b[k]) for k in drawn}) for b in batches])
        collector.shutdown()
    for ours, theirs in zip(*results, strict=True):
        assert_same(ours, theirs)


def test_a_seed_gives_the_same_episodes():
    policy = TensorDictModule(lambda x: (x[..., 2] > 0).long(), ["observation"], ["action"])
    results = []
    for p in BOTH:
        env = p.GymEnv("CartPole-v1", categorical_action_encoding=True)
        seed = env.set_seed(3)
        results.append((seed, p.Collector(env, policy, frames_per_batch=100).next()))
    assert results[0][0] == results[1][0]
    assert_same(results[0][1], results[1][1])


def test_importance_weights():
    try:
        samplers = [p.PrioritizedSampler(9, 0.6, 0.4) for p in BOTH]
    except RuntimeError:
        pytest.skip("TorchRL's sum tree needs torch 2.14")
    weights = []
    for p, sampler in zip(BOTH, samplers, strict=True):
        buffer = p.TensorDictReplayBuffer(storage=p.LazyTensorStorage(9), sampler=sampler)
        buffer.update_priority(buffer.extend(episode(4)), torch.tensor([0.5, 7.0, 2.0, 3.0]))
        buffer.extend(episode(2))
        batch = buffer.sample(2000)
        weights.append(torch.zeros(6).scatter(0, batch["index"], batch["priority_weight"]))
    torch.testing.assert_close(*weights)
