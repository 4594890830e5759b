"""C51 apart from the other losses, because TorchRL's takes only one batch dimension."""

import pytest
import torch
from torch.testing import assert_close

from tests.objectives.cases import gathered, gradients
from tests.parity.packages import THEIRS, TOLERANCE
from tests.parity.test_loss_cases import as_ours
from tests.steps import random_steps


@pytest.mark.parametrize(
    ("options", "extra"),
    [
        ({}, None),
        ({"encoding": "one_hot", "delay_value": False, "reduction": "sum"}, None),
        ({"reduction": "none"}, "steps_to_next_obs"),
        ({}, "priority_weight"),
    ],
)
def test_loss_priorities_and_gradients(options, extra):
    case = gathered()["DistributionalDQNLoss"]
    theirs, ours = case.build(THEIRS, gamma=0.7, **options), case.build(**options)
    steps = random_steps(24, encoding=options.get("encoding", "categorical"))
    steps["next", "reward"] *= 3
    if extra:
        steps[extra] = torch.randint(1, 4, (24, 1) if extra == "steps_to_next_obs" else (24,))
    for weight in theirs.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    ours.load_state_dict(theirs.state_dict())
    actual, expected = ours(mine := steps.clone())["loss"], theirs(steps)["loss"]
    assert_close((actual, mine["td_error"]), (expected, steps["td_error"]), **TOLERANCE)
    wanted = as_ours(theirs, gradients(expected.sum(), theirs), ours)
    assert_close(gradients(actual.sum(), ours), wanted, **TOLERANCE)
