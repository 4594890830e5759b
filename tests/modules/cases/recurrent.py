import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from tests.modules.cases import Case, data

KEYS = {"in_key": "x", "out_key": "y"}


def sequences():
    return torch.randn(2, 4, 3)


def steps(batch, **states):
    """Steps whose stored state is 0 at the resets, where TorchRL would use a stale one."""

    def draw():
        out = data(batch, x=3)().set("is_init", torch.arange(5).expand(batch)[..., None] == 2)
        for key, shape in states.items():
            out[f"recurrent_state{key}"] = torch.randn(*batch, *shape) * ~out["is_init"][..., None]
        return out

    return draw


def planned():
    is_init, counter = torch.tensor([[True], [False], [False]]), torch.tensor([[1], [1], [2]]).int()
    chunks = TensorDict(is_init=is_init, counter=counter, action_orig=torch.randn(3, 3, 2))
    return data((3,), x=3)().update(chunks)


def chunked(p, **options):
    planner = nn.Sequential(nn.Linear(3, 6), nn.Unflatten(-1, (3, 2)))
    return p.MultiStepActorWrapper(TensorDictModule(planner, ["x"], ["action"]), 3, **options)


GRU_STATE, LSTM_STATE = {"": (2, 4)}, {"_h": (2, 4), "_c": (2, 4)}
ALL_STATES = "TorchRL writes zeros for most next states. tests/parity/test_recurrent.py compares."

CASES = {
    "GRUCell": Case(lambda p: p.GRUCell(3, 4), lambda: (torch.randn(5, 3), torch.randn(5, 4))),
    "LSTMCell": Case(lambda p: p.LSTMCell(3, 4), lambda: torch.randn(5, 3), exports=True),
    "GRU": Case(lambda p: p.GRU(3, 4, 2), sequences, exports=True),
    "GRU masked": Case(
        lambda p: p.GRU(3, 4, 2),
        lambda: (sequences(), torch.randn(2, 2, 4), torch.rand(2, 4) < 0.6),
    ),
    "LSTM": Case(lambda p: p.LSTM(3, 4, 2), sequences),
    "GRUModule": Case(
        lambda p: p.GRUModule(3, 4, 2, **KEYS), steps((5,), **GRU_STATE), exports=True
    ),
    "LSTMModule": Case(
        lambda p: p.LSTMModule(3, 4, 2, **KEYS), steps((5,), **LSTM_STATE), exports=True
    ),
    "LSTMModule projected": Case(
        lambda p: p.LSTMModule(3, 4, bias=False, proj_size=2, **KEYS),
        steps((5,), _h=(1, 2), _c=(1, 4)),
        no_parity="TorchRL fails on a stored state with proj_size.",
    ),
    "LSTMModule given": Case(
        lambda p: p.LSTMModule(lstm=nn.LSTM(3, 4, 2, batch_first=True), **KEYS),
        steps((2, 5), **LSTM_STATE),
    ),
    "LSTMModule sequences": Case(
        lambda p: p.LSTMModule(3, 4, default_recurrent_mode=True, **KEYS),
        steps((2, 5), _h=(1, 4), _c=(1, 4)),
        exports=True,
        no_parity=ALL_STATES,
    ),
    "ConsistentDropout": Case(lambda p: p.ConsistentDropout(0.3), sequences),
    "ConsistentDropoutModule": Case(
        lambda p: p.ConsistentDropoutModule(0.3, ["x", "mask"], ["y", "mask"]),
        data(x=3, mask=3),
        exports=True,
    ),
    "MultiStepActorWrapper": Case(chunked, planned),
    "MultiStepActorWrapper early": Case(
        lambda p: chunked(p, replan_interval=2, keep_dim=True), planned
    ),
}
