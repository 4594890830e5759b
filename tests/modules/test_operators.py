import copy

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel

from tests.modules.cases.policies import CASES
from tests.parity.packages import OURS
from torchrl_modules_ref.modules import ActorCriticOperator, LMHeadActorValueOperator


def test_the_parts_share_the_trunk_and_give_the_wholes_outputs():
    whole, data = CASES["ActorValueOperator"].make(OURS), CASES["ActorValueOperator"].inputs()
    policy, critic = whole.get_policy_operator(), whole.get_value_operator()
    assert set(policy.parameters()) & set(critic.parameters()) == set(whole[0].parameters())
    expected = whole(data.clone())
    assert_close(policy.get_dist(data.clone()).deterministic_sample, expected["action"])
    assert_close(critic(data.clone())["state_value"], expected["state_value"])
    assert "state_value" not in policy(data)
    assert policy.spec["action"] == whole.spec["action"]
    with pytest.raises(ValueError, match="use ActorValueOperator"):
        ActorCriticOperator(*whole.module)


def test_a_language_model_ignores_padding_on_either_side():
    sizes = {"vocab_size": 7, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    ids = torch.tensor([[0, 0, 3, 5], [3, 5, 0, 0]])
    data = TensorDict(input_ids=ids, attention_mask=ids > 0, batch_size=[2])
    operator = LMHeadActorValueOperator(model)
    expected = model(ids[1:, :2]).logits[:, -1].expand(2, -1)
    assert_close(operator(data.clone())["logits"], expected)
    assert_close(copy.deepcopy(operator).double()(data[0])["logits"].float(), expected[0])
