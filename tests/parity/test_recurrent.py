"""Sequences, on the slices that TorchRL's own sampler draws and marks."""

import pytest
import torch
from tensordict import TensorDict

from tests.parity.packages import BOTH, THEIRS, TOLERANCE


@pytest.mark.parametrize("name", ["GRUModule", "LSTMModule"])
@pytest.mark.parametrize(
    "options",
    [{}, {"truncated_key": None}, {"init_key": None}, {"output_layout": "batch_time"}],
    ids=str,
)
def test_slices_replay_the_episodes(name, options):
    ours, theirs = (getattr(p, name)(3, 4, 2, in_key="x", out_key="y") for p in BOTH)
    ours.load_state_dict(theirs.state_dict())
    age = torch.arange(24)[:, None] % 8
    flags = {"done": age == 7, "terminated": age == 7, "truncated": age < 0}
    data = TensorDict(x=torch.randn(24, 3), is_init=age == 0, next=flags, batch_size=[24])
    with torch.no_grad(), BOTH[0].set_recurrent_mode(), THEIRS.set_recurrent_mode():
        torch.testing.assert_close(ours(data)["y"], theirs(data.clone())["y"], **TOLERANCE)
        for key in ours.DEFAULT_IN_KEYS:
            data[key] = data["next", key].roll(1, 0) * ~data["is_init"][..., None]
        sampler = THEIRS.SliceSampler(num_slices=6, **options)
        buffer = THEIRS.TensorDictReplayBuffer(
            storage=THEIRS.LazyTensorStorage(24), sampler=sampler
        )
        buffer.extend(data)
        slices = buffer.sample(18)
        torch.testing.assert_close(ours(slices.exclude("y"))["y"], slices["y"], **TOLERANCE)
