"""Random batches of steps."""

import torch
from tensordict import TensorDict


def random_steps(*batch, encoding="categorical", observations=3, actions=4):
    done = torch.rand(*batch, 1) < 0.3
    action = torch.randint(actions, batch)
    return TensorDict(
        observation=torch.randn(*batch, observations),
        action=action if encoding == "categorical" else torch.eye(actions).long()[action],
        next={
            "observation": torch.randn(*batch, observations),
            "reward": torch.randn(*batch, 1),
            "done": done,
            "terminated": done & (torch.rand(*batch, 1) < 0.6),
        },
        batch_size=batch,
    )


def assert_same(actual, expected, **tolerances):
    """Compares two tensordicts: keys, shapes, dtypes and values."""
    assert actual.batch_size == expected.batch_size
    torch.testing.assert_close(
        dict(actual.items(True, True)), dict(expected.items(True, True)), **tolerances
    )


def end_at_padding(steps):
    """TorchRL's traces run on through padding, so it needs a flag where ours stop by the mask."""
    padding = ~steps["collector", "mask"]
    steps["next", "done"] = steps["next", "done"] | (padding | padding.roll(-1, -1)).unsqueeze(-1)
