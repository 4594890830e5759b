"""Class by class: TorchRL's state dict loads into ours, which then gives the same outputs."""

import pytest
import torch

from tests.modules.cases import gathered, run
from tests.parity.packages import OURS, THEIRS, TOLERANCE

CASES = {name: case for name, case in gathered("CASES").items() if not case.no_parity}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_same_outputs_from_torchrls_state(case):
    theirs, ours = case.make(THEIRS), case.make(OURS)
    run(theirs, case)
    for parameter in theirs.parameters():  # away from constant initial values
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    ours.load_state_dict(theirs.state_dict())
    for name in ("in_keys", "out_keys"):
        assert set(getattr(ours, name, ())) == set(getattr(theirs, name, ()))
    torch.testing.assert_close(run(ours, case), run(theirs, case), **TOLERANCE)
