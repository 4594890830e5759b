import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential

from torchrl_modules_ref.modules import ConsistentDropoutModule


@pytest.mark.parametrize(
    ("keys", "name"),
    [(("x",), "mask_x"), (("x", "y"), "mask_x_y"), ((("agents", "x"),), "mask_agents_x")],
)
def test_a_module_that_is_built_again_finds_the_stored_mask(keys, name):
    first, again = (ConsistentDropoutModule(0.5, *keys) for _ in range(2))
    inputs = TensorDict({keys[0]: torch.rand(200)})
    stored = first(inputs.clone())
    replayed = again(inputs.set(name, stored[name].clone()))
    assert replayed[keys[-1]].equal(stored[keys[-1]])


def test_two_modules_never_share_a_mask_unasked():
    data, first = TensorDict(x=torch.ones(200)), ConsistentDropoutModule(0.5, "x")
    with pytest.raises(
        ValueError, match=r"share the mask 'mask_x'.*in_keys=\['x', 'second_mask'\]"
    ):
        TensorDictSequential(first, ConsistentDropoutModule(0.5, "x"))(data.clone())
    out = TensorDictSequential(first, ConsistentDropoutModule(0.5, ["x", "second_mask"]))(data)
    assert not out["mask_x"].equal(out["second_mask"])
    assert copy.deepcopy(first)(out.copy())["mask_x"].equal(out["mask_x"])
