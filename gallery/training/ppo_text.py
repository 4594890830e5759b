"""
PPO teaches a language model to cheer up
========================================

A language model finishes the first words of a review, and a classifier judges how positive the result
is. PPO raises that reward, while a penalty keeps the model near the one that it started as (Ziegler et
al., 2019). An episode is one reply, and an action is one token. It needs the extra ``transformers``,
and downloads two models of about 300 MB each.
"""

import argparse
import copy
import sys

import matplotlib.pyplot as plt
import torch
from tensordict import NonTensorStack, TensorDict
from tensordict.nn import TensorDictModule
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from torchrl_modules_ref.envs import Hash, Tokenizer
from torchrl_modules_ref.functional import generalized_advantage_estimate
from torchrl_modules_ref.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl_modules_ref.objectives import ClipPPOLoss, Update
from torchrl_modules_ref.record import Checkpointer, CSVLogger
from torchrl_modules_ref.record.loggers import generate_exp_name

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--judge", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
parser.add_argument("--rate", type=float, default=3e-5, help="the language model's learning rate")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--steps", type=int, default=960, help="replies to train on")
parser.add_argument("--episodes", type=int, default=256, help="replies to evaluate on")
parser.add_argument("--folder", help="for the log and the checkpoint; an earlier run's resumes it")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)
folder = args.folder or f"runs/{generate_exp_name('ppo', 'text')}"
torch.manual_seed(args.seed)
torch.set_num_threads(1)

# %%
# The models
# ----------
# The reference is a frozen copy of the model. Dropout stays off, or PPO would compare an action's
# probability under two different networks. Prompts are padded on the left, so that all replies start
# in one column.

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device).eval()
reference = copy.deepcopy(model).requires_grad_(False)
judge = AutoModelForSequenceClassification.from_pretrained(args.judge).to(args.device).eval()

vocabulary = AutoTokenizer.from_pretrained(args.model, padding_side="left")
tokenize = Tokenizer(["prompt"], ["prompt_ids"], ["reply"], ["action"], tokenizer=vocabulary)
judges_vocabulary = AutoTokenizer.from_pretrained(args.judge)
for_judge = Tokenizer(["text"], ["input_ids"], tokenizer=judges_vocabulary, add_special_tokens=True)
fingerprint = Hash(["text"], ["digest"], output="word")

ENDINGS = "was", "turned out", "seemed to me"
TRAINING = [f"The {x} {y}" for x in ("film", "meal", "hotel", "book", "trip") for y in ENDINGS]
UNSEEN = [f"The {x} {y}" for x in ("concert", "game", "course") for y in ENDINGS]
LENGTH = 10

# %%
# The policy
# ----------
# One pass over a prompt and its reply gives the logits of all the reply's tokens. So a row of a batch is
# a whole reply, whose entries have a dimension for its tokens. The critic is a small network on the
# reference's features, which are computed once.


class Reader(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, prompt_ids, prompt_mask, reply_ids):
        ids = torch.cat([prompt_ids, reply_ids[:, :-1]], 1)
        mask = torch.nn.functional.pad(prompt_mask, (0, LENGTH - 1), value=1)
        places = (mask.cumsum(1) - 1).clamp(min=0)
        inputs = {"attention_mask": mask, "position_ids": places, "logits_to_keep": LENGTH}
        out = self.model(ids, **inputs, use_cache=False, output_hidden_states=True)
        return out.logits, out.hidden_states[-1][:, -LENGTH:]


READ = ["prompt_ids", "attention_mask", "reply_ids"]
actor = ProbabilisticActor(
    TensorDictModule(Reader(model), READ, ["logits", "_"]),
    in_keys=["logits"],
    distribution_class=torch.distributions.Categorical,
    return_log_prob=True,
)
width = model.config.hidden_size
head = torch.nn.Sequential(torch.nn.LayerNorm(width), MLP(width, 1, num_cells=[64]))
critic = ValueOperator(head, ["features"]).to(args.device)

loss = ClipPPOLoss(
    actor, critic, entropy_bonus=False, loss_critic_type="l2", normalize_advantage=True
)
rates = [{"params": model.parameters(), "lr": args.rate}, {"params": head.parameters(), "lr": 1e-3}]
optimizer = torch.optim.Adam(rates, fused=True)
update = Update(loss, optimizer)

# %%
# Writing and judging
# -------------------
# The model samples from its whole distribution, as the loss assumes. ``Tokenizer`` turns prompts into
# ids, and its inverse turns the actions into a reply. ``Hash`` gives each text a number, so that the
# judge reads equal texts once, and so that we can see whether the model starts to repeat itself.

SAMPLING = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0}
SAMPLING |= {"max_new_tokens": LENGTH, "eos_token_id": None, "pad_token_id": 0}


@torch.no_grad()
def write(model, prompts, count):
    prompts = [prompts[i] for i in torch.randint(len(prompts), (count,))]
    rows = tokenize(TensorDict(prompt=NonTensorStack(*prompts), batch_size=count)).to(args.device)
    ids = model.generate(rows["prompt_ids"], attention_mask=rows["attention_mask"], **SAMPLING)
    rows["action"] = rows["reply_ids"] = ids[:, -LENGTH:]
    replies = tokenize.inv(rows.select("action"))["reply"]
    rows["text"] = NonTensorStack(*map(str.__add__, prompts, replies))

    digests, places = fingerprint(rows)["digest"].unique(return_inverse=True)
    examples = places.new_empty(len(digests)).scatter(0, places, torch.arange(count).to(places))
    read = for_judge(rows.select("text")[examples]).to(args.device)
    verdicts = judge(read["input_ids"], attention_mask=read["attention_mask"]).logits
    return rows.set("positive", verdicts.softmax(-1)[places, -1])


def log_prob(logits, tokens):
    return torch.distributions.Categorical(logits=logits).log_prob(tokens)


# %%
# Training
# --------
# Each token pays β for every nat by which the model finds it likelier than the reference does. The last
# one also earns the judge's probability that the text is positive.

BATCH, MINIBATCH, EPOCHS, BETA = 32, 16, 2, 0.02

logger, curve = CSVLogger("log", folder), {}
run = {"model": args.model, "judge": args.judge, "seed": args.seed}
checkpointer = Checkpointer(folder, run, loss=loss, optimizer=optimizer, curve=curve)
done = checkpointer.load()
progress = tqdm(desc=folder, initial=done, total=args.steps, unit="reply")

for replies in range(done + BATCH, args.steps + BATCH, BATCH):
    rows = write(model, TRAINING, BATCH)
    with torch.no_grad():
        logits, rows["features"] = Reader(reference)(*(rows[key] for key in READ))
        rows["action_log_prob"] = actor.get_dist(rows.copy()).log_prob(rows["action"])
        divergence = rows["action_log_prob"] - log_prob(logits, rows["action"])
        last = (torch.arange(LENGTH, device=args.device) == LENGTH - 1).expand(BATCH, -1)
        reward = last * rows["positive"][:, None] - BETA * divergence
        value = critic(rows)["state_value"]
        rows["advantage"], rows["value_target"] = generalized_advantage_estimate(
            1.0, 0.95, value, value.roll(-1, 1), reward[..., None], last[..., None]
        )
    batch = rows.select(*READ, "features", "action", "action_log_prob", "advantage", "value_target")
    for _ in range(EPOCHS):
        for minibatch in batch[torch.randperm(BATCH, device=args.device)].split(MINIBATCH):
            metrics = update(minibatch)

    curve[replies] = rows["positive"].mean().item()
    found = {"positive": curve[replies], "divergence": divergence.sum(1).mean().item()}
    logger.log_metrics({**metrics, **found}, step=replies)
    progress.set_postfix(found, refresh=False)
    progress.update(BATCH)
    if replies % (10 * BATCH) == 0 or replies >= args.steps:
        checkpointer.save(replies)

progress.close()

# %%
# The result
# ----------
# Both models finish prompts that training has not used. A reward is easy to raise by writing one happy
# sentence again and again, so we count the distinct texts too.

figures = {}
for label, writer in {"untrained": reference, "trained": model}.items():
    rows = write(writer, UNSEEN, args.episodes)
    figures[f"Reward, {label}"] = rows["positive"].mean().item()
    figures[f"Distinct texts, {label}, %"] = 100 * len(rows["digest"].unique()) / len(rows)
    print(f"{label.capitalize()}:", *map(repr, rows[:4]["text"]), sep="\n  ")
for label, value in figures.items():
    print(f"{label}: {value:.2f}")
score = figures["Reward, trained"]

_, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
axes.plot(curve.keys(), curve.values(), ".-")
axes.axhline(figures["Reward, untrained"], color="gray", linestyle="--")
axes.set(xlabel="replies", ylabel="probability of a positive text")
plt.show()
