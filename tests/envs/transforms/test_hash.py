import hashlib

import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict
from tensordict.nn import TensorDictSequential

from torchrl_modules_ref.envs import Hash, UnaryTransform


@pytest.mark.parametrize("shape", [(8,), (32,), (2, 16)])
@pytest.mark.parametrize("seed", [None, "é", 0])
def test_one_digest_for_each_row(shape, seed):
    texts = [f"row {i} ♞" for i in range(torch.Size(shape).numel())]
    data = TensorDict(text=NonTensorStack(*texts), batch_size=[len(texts)]).reshape(shape)
    digests = Hash(["text"], ["digest"], seed=seed)(data)["digest"]
    assert digests.shape == (*shape, 32)
    prefix = "" if seed is None else str(seed)
    expected = [hashlib.sha256((prefix + text).encode()).digest() for text in texts]
    assert [bytes(row) for row in digests.view(-1, 32)] == expected


def test_one_string_shared_by_a_batch():
    data = TensorDict(text=NonTensorData("a", batch_size=[3]), batch_size=[3])
    assert Hash(["text"], ["digest"])(data)["digest"].shape == (3, 32)


def test_in_a_sequence_of_modules():
    chain = TensorDictSequential(
        UnaryTransform("text", "lower", fn=str.lower), Hash("lower", "digest")
    )
    assert bytes(chain(TensorDict(text="ABC"))["digest"]) == hashlib.sha256(b"abc").digest()


def test_an_error_writes_nothing():
    data = TensorDict(text="a")
    with pytest.raises(KeyError, match="Hash needs the key 'other'"):
        Hash(["text", "other"], ["a", "b"])(data)
    assert list(data.keys()) == ["text"]
    with pytest.raises(ValueError, match="one output key for each"):
        Hash(["text"], ["a", "b"])
