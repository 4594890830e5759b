"""Loss by loss: from TorchRL's state dict, ours gives the same terms, priorities and gradients."""

import copy
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from tests.objectives.cases import gathered, gradients, total
from tests.parity.packages import THEIRS, TOLERANCE

CASES = {name: case for name, case in gathered().items() if "state" not in case.differs}
VARIANTS = [
    pytest.param(case, options, extra, id=f"{name} {options or extra or ''}")
    for name, case in CASES.items()
    for options, extra in [
        *(({}, extra) for extra in (None, "mask", "weight", "n-step") if extra not in case.differs),
        *((options, None) for options in case.options),
        *[({"trunk": True, "separate_losses": True}, None)]
        * (case.has_trunk and "trunk" not in case.differs),
    ]
]


def as_ours(theirs, found, ours):
    """Gives TorchRL's gradients our names, by loading them as if they were weights."""
    weights = dict(theirs.named_parameters())
    state = {key: found.get(key, torch.zeros_like(weight)) for key, weight in weights.items()}
    twin = copy.deepcopy(ours)
    for weight in twin.parameters():
        weight.data.zero_()
    kept = {key: x for key, x in state.items() if x.any()}
    with mock.patch("torchrl_modules_ref.objectives._state.check_shared_weights"):
        twin.load_state_dict(kept, strict=False)
    return {name: weight.data for name, weight in twin.named_parameters()}


@pytest.mark.parametrize(("case", "options", "extra"), VARIANTS)
def test_terms_priorities_and_gradients(case, options, extra):
    theirs, ours = case.build(THEIRS, **options), case.build(**options)
    steps, counts = case.steps(4, 6), torch.randint(1, 4, (4, 6))
    extras = {
        "mask": (("collector", "mask"), counts > 1),
        "weight": ("priority_weight", counts / 3),
        "n-step": ("steps_to_next_obs", counts),
    }
    if extra:
        steps.set(*extras[extra])
    for name, weight in theirs.named_parameters():  # away from the targets
        if "network" in name or "model" in name:
            weight.data += 0.1 * torch.randn_like(weight.data)
    ours.load_state_dict(theirs.state_dict())

    def run(loss):
        torch.manual_seed(3)
        out = loss(data := steps.clone())
        # Our figures for the logs leave padding out, and TorchRL's do not.
        out = (out.select(*case.reaches) if extra == "mask" else out).exclude(*case.differs)
        written = {key: data[key] for key in case.writes if key not in case.differs}
        return dict(out.items()) | written, gradients(total(out), loss)

    (actual, found), (expected, their_gradients) = run(ours), run(theirs)
    assert_close(actual, expected, check_dtype=False, **TOLERANCE)
    zeros = {name: torch.zeros_like(weight) for name, weight in ours.named_parameters()}
    assert_close(zeros | found, as_ours(theirs, their_gradients, ours), **TOLERANCE)
