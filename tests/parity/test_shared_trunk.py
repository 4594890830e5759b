"""A trunk that every loss trains. TorchRL gives each critic its own copy, and we keep one."""

import pytest
import torch
from torch.testing import assert_close

from tests.objectives.cases import call, gathered, gradients, total
from tests.objectives.networks import trunk_of
from tests.parity.packages import THEIRS, TOLERANCE

CASES = gathered()
TRUNK = "qvalue_network_params.module.0.module."


@pytest.mark.parametrize("name", ["SAC", "DiscreteSAC", "REDQ", "CrossQ", "TQC"])
def test_its_gradient_is_the_sum_over_torchrls_copies(name):
    case = CASES[f"{name}Loss"]
    theirs, ours, steps = case.build(THEIRS, trunk=True), case.build(trunk=True), case.steps(4, 6)
    with pytest.raises(RuntimeError, match="one shared weight here, but differ"):
        ours.load_state_dict(theirs.state_dict())

    state, trunk = theirs.state_dict(), {}
    for kind in ("weight", "bias"):
        key = f"actor_network_params.module.0.module.0.module.{kind}"
        trunk[kind] = key = key if key in state else key.replace("module.0.", "", 1)
        for role in ("", "target_"):
            if role + TRUNK + kind in state:
                state[role + TRUNK + kind].copy_(state[key])
    ours.load_state_dict(state)
    out, expected = (call(loss, steps).exclude(*case.differs) for loss in (ours, theirs))
    assert_close(out.to_dict(), expected.to_dict(), **TOLERANCE)
    found = gradients(total(expected), theirs)
    for kind, key in trunk.items():
        (gradient,) = torch.autograd.grad(
            total(out), getattr(trunk_of(ours), kind), retain_graph=True
        )
        assert_close(gradient, found[key] + found[TRUNK + kind].sum(0), **TOLERANCE)
