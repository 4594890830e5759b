"""Stand-ins for the two models of ``ppo_text.py``, so that the build downloads nothing."""

from pathlib import Path

import tokenizers
import torch
import transformers

PROMPTS = "The film meal hotel book trip concert game course was turned out seemed to me"
OTHERS = "good bad fine dull long short warm cold and very not quite"


def save_tiny_models(folder):
    """Saves a random language model and a random judge, and returns the script's options."""
    words = ["<end>", *PROMPTS.split(), *OTHERS.split()]
    numbers = {f"▁{word}" if place else word: place for place, word in enumerate(words)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<end>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    splitter.decoder = tokenizers.decoders.Replace("▁", " ")
    vocabulary = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="<end>")
    sizes = {"vocab_size": len(words), "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 32}
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **ids))
        # Large weights give the judge strong tastes.
        tastes = transformers.GPT2Config(**sizes, **ids, initializer_range=0.3)
        judge = transformers.GPT2ForSequenceClassification(tastes)
    for name, network in {"model": model, "judge": judge}.items():
        network.save_pretrained(Path(folder, name))
        vocabulary.save_pretrained(Path(folder, name))
    return [f"--{name}={Path(folder, name)}" for name in ("model", "judge")]
