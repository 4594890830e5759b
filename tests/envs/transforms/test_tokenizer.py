import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from transformers import AutoTokenizer

from torchrl_modules_ref.envs import ChessEnv, SerialEnv, Tokenizer, TransformedEnv, check_env_specs

TEXTS = ["hello world", "", "reinforcement learning is fun", "hi"]


@pytest.fixture(scope="module")
def bert():
    return AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")


def texts():
    return TensorDict(text=NonTensorStack(*TEXTS), batch_size=[4]).reshape(2, 2)


def ascii_codes(text):
    return list(text.encode())


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [None, 8])
def test_equals_berts_own_batches_and_decodes_them(bert, monkeypatch, special, side, length):
    monkeypatch.setattr(bert, "padding_side", side)
    options = {"add_special_tokens": special, "max_length": length}
    transform = Tokenizer("text", "ids", "back", "ids", tokenizer=bert, **options)
    expected = bert(TEXTS, padding="max_length" if length else True, return_tensors="pt", **options)
    data = transform(texts())
    assert torch.equal(data["ids"].flatten(0, 1), expected["input_ids"])
    assert torch.equal(data["attention_mask"].flatten(0, 1), expected["attention_mask"])
    assert transform.inv(data).get("back").tolist() == [TEXTS[:2], TEXTS[2:]]


def test_the_default_and_additional_tokens(bert):
    assert Tokenizer("t", "ids")(TensorDict(t="Hello world"))["ids"].tolist() == [7592, 2088]
    more = Tokenizer("t", "ids", tokenizer=bert, additional_tokens=["nf3"])
    assert (more(TensorDict(t="nf3"))["ids"].tolist(), len(bert)) == ([30522], 30522)


def test_special_tokens_survive_truncation(bert):
    options = {
        "max_length": 3,
        "truncation": True,
        "add_special_tokens": True,
        "skip_special_tokens": False,
    }
    transform = Tokenizer("t", "ids", "t", "ids", tokenizer=bert, **options)
    assert transform.inv(transform(TensorDict(t=TEXTS[0])))["t"] == "[CLS] hello [SEP]"


@pytest.mark.parametrize("pretrained", [False, True])
def test_inside_a_batch_of_environments_and_after_it(bert, pretrained):
    def new():
        return Tokenizer("fen", "ids", tokenizer=bert if pretrained else ascii_codes, max_length=90)

    inside = SerialEnv(2, lambda: TransformedEnv(ChessEnv(include_fen=True), new()))
    after = TransformedEnv(SerialEnv(2, lambda: ChessEnv(include_fen=True)), new())
    check_env_specs(inside), check_env_specs(after)
    assert inside.specs == after.specs
    assert torch.equal(inside.reset()["ids"], after.reset()["ids"])
    with pytest.raises(ValueError, match="give this Tokenizer max_length"):
        TransformedEnv(ChessEnv(include_fen=True), Tokenizer("fen", "ids", tokenizer=bert)).reset()


def test_the_base_sees_ids_before_a_reset():
    class Spy(ChessEnv):
        def _reset(self, tensordict):
            seen.append(tensordict["ids"].tolist())
            return super()._reset(None)

    seen, transform = [], Tokenizer("t", "ids", tokenizer=ascii_codes, call_before_reset=True)
    TransformedEnv(Spy(), transform).reset(TensorDict(t="ab"))
    assert seen == [[97, 98]]


def test_each_key_has_its_own_mask_and_a_missing_one_is_passed_over():
    data = Tokenizer(["a", "b", "c"], ["x", "y", "z"], tokenizer=ascii_codes)(
        TensorDict(a="i", b="jk")
    )
    assert set(data.keys()) == {"a", "b", "x", "y", "x_attention_mask", "y_attention_mask"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 5}, "29 tokens, and max_length=5"),
        ({"padding": False}, "needs padding=True"),
        ({"in_keys": "other", "missing_tolerance": False}, "needs the key 'other'"),
        ({"in_keys": "number"}, "holds a Tensor"),
        ({"in_keys_inv": "text"}, "decode"),
        ({"additional_tokens": ["a"]}, "Hugging Face"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        Tokenizer(**{"in_keys": "text", "tokenizer": ascii_codes} | options)(
            texts().set("number", torch.ones(2, 2))
        )


def spelling(key, out, **options):
    def codes(text):
        return [ord(x) for x in text]

    codes.decode = lambda ids: "".join(map(chr, ids))
    return Tokenizer(key, out, key, out, tokenizer=codes, max_length=70, **options)


@pytest.mark.parametrize("suffix", ["_ids", ""], ids=["beside", "in place"])
@pytest.mark.parametrize("group", [(), ("chat",)])
def test_tokenizers_in_a_row_each_have_a_mask(group, suffix):
    texts = {"question": "why not", "answer": "so", "note": "none"}
    links = [spelling([(*group, key)], [(*group, key + suffix)]) for key in texts]
    data = TensorDict({(*group, key): text for key, text in texts.items()})
    for _ in range(2):  # the second time, each finds the masks of the others
        for link in links:
            data = link(data)
        here = data[group] if group else data
        masks = {key: int(x.sum()) for key, x in here.items() if key.endswith("mask")}
        assert masks == {
            "attention_mask": 7,
            f"answer{suffix}_attention_mask": 2,
            f"note{suffix}_attention_mask": 4,
        }
        for link in reversed(links):
            data = link.inv(data)
        assert {key: data[*group, key] for key in texts} == texts


def test_two_tokenizers_in_an_environment():
    env = ChessEnv(include_fen=True, include_san=True)
    for key in ("fen", "san"):
        env = env.append_transform(
            Tokenizer(key, f"{key}_ids", tokenizer=str.encode, max_length=80)
        )
    check_env_specs(env)
    start = env.reset()
    assert start["attention_mask"].sum() == len(start["fen"])
    assert start["san_ids_attention_mask"].sum() == len("<start>")


def test_a_mask_without_its_ids_is_replaced():
    tokenize = spelling("text", "ids")
    data = tokenize(TensorDict(text="long")).exclude("ids").set("text", "a")
    assert tokenize(data)["attention_mask"].sum() == 1
