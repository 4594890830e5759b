"""With its weights renamed, TorchRL's GPT-2 computes what our own layers do."""

import pytest
import torch

from tests.modules.cases.models import SMALL, WINDOWS
from tests.parity.packages import BOTH, THEIRS, TOLERANCE

NAMES = {
    "transformer.wpe": "embed_position",
    "transformer.ln_f": "final_ln",
    "transformer.h.": "blocks.",
    "ln_1": "attention_ln",
    "ln_2": "mlp_ln",
    "attn.c_attn": "attention_in",
    "attn.c_proj": "attention_out",
    "mlp.c_fc": "mlp_in",
    "mlp.c_proj": "mlp_out",
}


@pytest.mark.parametrize(
    ("name", "activation"),
    [("DecisionTransformer", "relu"), ("DTActor", "gelu_new"), ("OnlineDTActor", "silu")],
)
def test_same_outputs_from_renamed_weights(name, activation):
    configs = [p.DecisionTransformer.DTConfig(**SMALL, activation=activation) for p in BOTH]
    ours, theirs = (getattr(p, name)(3, 2, c).eval() for p, c in zip(BOTH, configs, strict=True))
    state = {}
    for key, value in theirs.state_dict().items():
        value.add_(0.3 * torch.randn_like(value))
        if ".c_" in key:  # GPT-2 keeps its matrices transposed
            value = value.t()
        for old, new in NAMES.items():
            key = key.replace(old, new)
        if "wte" not in key:  # a vocabulary of one word, never used
            state[key] = value
    ours.load_state_dict(state)
    windows = WINDOWS()
    torch.testing.assert_close(ours(*windows), theirs(*windows), **TOLERANCE)
    default = getattr(THEIRS, name).default_config()
    assert vars(ours.default_config()) == vars(default)
