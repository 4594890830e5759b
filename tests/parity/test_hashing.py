import os
import subprocess
import sys

import pytest
import torch
from tensordict import TensorDict

from tests.parity.packages import BOTH, OURS, THEIRS
from tests.steps import assert_same

# TorchRL's SipHash has a zero key only under PYTHONHASHSEED=0, which needs a new process.
UNDER_A_ZERO_KEY = """
import torch, torchrl.data as theirs, torchrl_modules_ref.data as ours
from tensordict import TensorDict
torch.manual_seed(0)
x = torch.randint(-99, 99, (50, 3, 20)) / 8
for rows in (x, x.long(), x.bfloat16(), x[:, 0, 0], x > 0):
    assert torch.equal(ours.SipHash()(rows), theirs.SipHash()(rows))
used, fresh = theirs.RandomProjectionHash(), ours.RandomProjectionHash()
expected = used(x[:, 0])
fresh.load_state_dict(used.state_dict())
assert torch.equal(fresh(x[:, 0]), expected)
data = TensorDict(a=x[:, 0, :1] > 0, b=x[:, 1, :2] > 0, batch_size=[50])
for keys in (["a"], ["a", "b"]):
    assert (ours.QueryModule(keys)(data.clone()) == theirs.QueryModule(keys)(data.clone())).all()
"""


def test_siphash_projections_and_queries():
    env = os.environ | {"PYTHONHASHSEED": "0"}
    run = subprocess.run(
        [sys.executable, "-c", UNDER_A_ZERO_KEY], env=env, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("seed", [None, "salt"])
def test_one_string_and_torchrls_table(seed):
    ours, theirs = (package.Hash(["s"], ["h"], seed=seed, repertoire={}) for package in BOTH)
    assert_same(*(transform(TensorDict(s="naïve ♞")).select("h") for transform in (ours, theirs)))
    loaded = OURS.Hash(["s"], ["h"], seed=seed)
    loaded.load_state_dict(theirs.state_dict())
    assert loaded.repertoire == ours.repertoire == theirs.state_dict()["_repertoire"]


def test_binary_to_decimal():
    bits = torch.randint(2, (9, 8), dtype=torch.int32)
    torch.testing.assert_close(
        *(package.BinaryToDecimal(4, "cpu", torch.int32)(bits) for package in BOTH)
    )


def test_tokenizer():
    ours = OURS.Tokenizer(["t"], ["ids"], max_length=6)
    theirs = THEIRS.Tokenizer(["t"], ["ids"], max_length=6, tokenizer=ours.tokenizer)
    assert_same(
        *(transform(TensorDict(t="Hello world")).exclude("t") for transform in (ours, theirs))
    )
