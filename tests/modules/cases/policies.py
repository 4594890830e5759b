import torch
from torch import nn

from tests.modules.cases import Case, data

OBSERVED = data(observation=3)

CASES = {
    "MLP": Case(lambda p: p.MLP(3, 2, num_cells=[4]), lambda: torch.randn(5, 3), exports=True),
    "MLP lazy": Case(lambda p: p.MLP(None, 2, num_cells=[4]), lambda: torch.randn(5, 3)),
    "ValueOperator": Case(lambda p: p.ValueOperator(nn.Linear(3, 1)), OBSERVED, exports=True),
    "QValueModule": Case(lambda p: p.QValueModule("one_hot"), data(action_value=3), exports=True),
    "QValueActor": Case(
        lambda p: p.QValueActor(nn.Linear(3, 4), spec=p.OneHot(4)), OBSERVED, exports=True
    ),
    "EGreedyModule": Case(
        lambda p: p.EGreedyModule(p.Bounded(-1, 1, (2,)), 0.0, 0.0), data(action=2)
    ),
}
