"""What a buffer hands out knows which of its rows follow each other."""

import pytest
import torch
from hypothesis import given, settings
from torch.testing import assert_close

from tests.order.episodes import IDS, episode, episodes
from torchrl_modules_ref import data, envs, modules, objectives
from torchrl_modules_ref.objectives import value

BUFFERS = [data.ReplayBuffer, data.TensorDictReplayBuffer]
STORAGES = [data.ListStorage, data.LazyTensorStorage]
CRITIC = modules.ValueOperator(lambda s: 10 * s.sum(-1, keepdim=True))


def three_steps(parts):
    """Each episode by itself, so that no order is in question."""
    return torch.cat([data.MultiStep(0.9, 3)(part) for part in parts])


def assert_among(batch, wanted):
    rows = torch.searchsorted(wanted["serial"], batch["serial"].flatten().contiguous())
    got = batch.reshape(-1).exclude("index", "index_generation", "priority_weight")
    assert set(got.keys(True, True)) == set(wanted.keys(True, True))
    for key in got.keys(True, True):
        assert_close(got[key], wanted[key][rows])


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("kind", BUFFERS)
@settings(max_examples=8)
@given(episodes())
def test_multi_step_reads_the_stored_steps_after_each_drawn_one(kind, storage, parts):
    buffer = kind(storage=storage(100), transform=data.MultiStep(0.9, 3))
    for piece in torch.cat(parts).split(4):
        buffer.extend(piece)
    for batch in (buffer.sample(50), buffer[:], buffer[1], buffer[torch.tensor([[0, 2], [4, 1]])]):
        assert_among(batch, three_steps(parts))
    assert buffer[1].shape == ()


@pytest.mark.parametrize("prefetch", [None, 2])
def test_multi_step_stops_at_the_newest_step_of_each_lane(prefetch):
    parts = [episode(9, number=number) for number in range(2)]
    buffer = data.TensorDictPrioritizedReplayBuffer(
        alpha=1.0,
        beta=1.0,
        storage=data.LazyTensorStorage(12, ndim=2),
        transform=data.MultiStep(0.9, 3),
        batch_size=100,
        prefetch=prefetch,
    )
    for piece in torch.stack(parts).split(3, 1):
        buffer.extend(piece)
    batch = buffer.sample()
    assert len(batch["serial"].unique()) == 12
    assert_among(batch, three_steps(parts))
    buffer.update_tensordict_priority(batch.set("td_error", (batch["serial"] == 5) * 1e6))
    assert (buffer.sample(20)["serial"] == 5).all()


def test_transforms_before_multi_step_act_on_each_reward_and_those_after_on_the_sum():
    steps = episode(5).set(("next", "reward"), torch.full((5, 1), 7.0))
    buffer = data.TensorDictReplayBuffer(transform=envs.RewardClipping(-1, 1))
    buffer.append_transform(data.MultiStep(1.0, 3)).append_transform(envs.RewardScaling(100, 1))
    buffer.extend(steps)
    assert buffer[:]["next", "reward"].flatten().tolist() == [103, 103, 103, 102, 101]


def test_multi_step_refuses_a_buffer_of_tensors():
    buffer = data.ReplayBuffer(transform=data.MultiStep(0.9, 3))
    buffer.extend(torch.zeros(4))
    with pytest.raises((TypeError, KeyError), match=r"trajectories|tensordicts"):
        buffer.sample(2)


@pytest.mark.parametrize("layout", ["flat", "batch_time"])
@pytest.mark.parametrize("kind", BUFFERS)
def test_each_slice_is_estimated_by_itself(kind, layout):
    sampler = data.SliceSampler(slice_len=4, output_layout=layout)
    buffer = kind(storage=data.LazyTensorStorage(50), sampler=sampler)
    buffer.extend(steps := episode(12))
    gae = value.GAE(gamma=0.9, lmbda=0.9, value_network=CRITIC)
    for row in gae(buffer.sample(80)).reshape(-1, 4):
        assert_close(row["advantage"], gae(steps[row["serial"]])["advantage"])


def test_slices_stay_inside_rollouts_that_end_without_a_flag():
    buffer = data.ReplayBuffer(sampler=data.SliceSampler(slice_len=3))
    for number in range(4):
        buffer.extend(episode(4, number=number).exclude("collector"))
    serials = buffer.sample(300)["serial"].view(-1, 3)
    assert (serials.diff() == 1).all()
    assert len(serials[:, 0].unique()) == 8


@pytest.mark.parametrize("options", [{}, {"output_layout": "batch_time", "strict_length": False}])
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("kind", BUFFERS)
def test_slices_that_are_written_back_cut_no_episode(kind, storage, options):
    steps = torch.cat([episode(9, "terminated"), episode(2 if options else 3, "terminated", 1)])
    steps = steps.exclude("collector", ("next", "truncated")).set(
        "is_init", steps["serial"] % 1000 == 0
    )
    buffer = kind(storage=storage(20), sampler=data.SliceSampler(slice_len=3, **options))
    buffer.extend(steps)
    batch, info = buffer.sample(300, return_info=True)
    buffer[info["index"]] = batch.set("action", batch["action"] + 5)
    assert_close(
        buffer[:].exclude("index").to_dict(), steps.set("action", steps["action"] + 5).to_dict()
    )


@pytest.mark.parametrize("kind", BUFFERS)
def test_slices_can_be_added_to_the_buffer_that_they_came_from(kind):
    buffer = kind(storage=data.LazyTensorStorage(20), sampler=data.SliceSampler(slice_len=3))
    buffer.extend(episode(6))
    buffer.extend(buffer.sample(6))
    assert buffer[IDS].shape == (12,)
    assert buffer["next", "done"][6:].flatten().tolist() == [False, False, True] * 2


def test_a_loss_weighs_the_sample_of_a_plain_prioritized_buffer():
    buffer = data.PrioritizedReplayBuffer(alpha=1.0, beta=1.0, storage=data.LazyTensorStorage(9))
    buffer.update_priority(buffer.extend(episode(2)), torch.tensor([1.0, 4.0]))
    batch, info = buffer.sample(64, return_info=True)
    actor = modules.QValueActor(torch.nn.Linear(2, 2), action_space="categorical")
    loss = objectives.DQNLoss(actor, action_space="categorical")
    errors = loss(batch.exclude("priority_weight")), loss(batch)
    weights = torch.where(batch["serial"] == 0, 1.0, 0.25)
    assert_close(batch["priority_weight"], weights)
    assert errors[1]["loss"] != errors[0]["loss"]

    buffer[info["index"]] = batch.exclude("td_error")
    buffer.update_priority(info["index"], (batch["serial"] == 0) * 1e6)
    assert (buffer.sample(20)["serial"] == 0).all()
