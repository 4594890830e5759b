"""
Stopping and resuming
=====================

Does a run that is stopped and resumed end just where it would have? This one saves a checkpoint
halfway and goes on. A second run is built from another seed, loads the checkpoint, and must end with
the same weights, bit for bit. The agent is DDPG (Lillicrap et al., 2016).
"""

import argparse
import sys
import tempfile

import matplotlib.pyplot as plt
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from tqdm import tqdm

from torchrl_modules_ref.collectors import Collector
from torchrl_modules_ref.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl_modules_ref.envs import PendulumEnv, StepCounter
from torchrl_modules_ref.modules import (
    MLP,
    Actor,
    AdditiveGaussianModule,
    TanhModule,
    ValueOperator,
)
from torchrl_modules_ref.objectives import DDPGLoss, SoftUpdate, Update
from torchrl_modules_ref.record import Checkpointer

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--steps", type=int, default=4_500, help="environment steps to train for")
parser.add_argument("--episodes", type=int, default=100, help="episodes to evaluate on")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)
torch.manual_seed(args.seed)
torch.set_num_threads(1)

# %%
# What a run consists of
# ----------------------
# ``PendulumEnv`` keeps its whole state in the tensordict, so its collector can go on in the middle of
# an episode. A Gymnasium simulator's state cannot be saved: there, a resumed run starts new episodes.
# Updates run eagerly, since ``mode="replay"`` does not record a user's function, such as ``observe``.

ROUND = 150


def observe(th, thdot):
    return torch.stack([th.cos(), th.sin(), thdot / 4], -1)


def network(inputs):
    return MLP(inputs, 1, num_cells=[64, 64], activation_class=torch.nn.ReLU, device=args.device)


class Run:
    def __init__(self, seed):
        torch.manual_seed(seed)
        env = PendulumEnv(device=args.device).append_transform(StepCounter(40))
        senses = TensorDictModule(observe, ["th", "thdot"], ["observation"])
        squash = TanhModule(["action"], spec=env.action_spec)
        self.actor = TensorDictSequential(senses, Actor(network(3)), squash).to(args.device)
        noise = AdditiveGaussianModule(env.action_spec, sigma_init=0.5, sigma_end=0.5)
        explorer = TensorDictSequential(self.actor, noise).to(args.device)
        critic = TensorDictSequential(senses, ValueOperator(network(4), ["observation", "action"]))

        self.loss = DDPGLoss(self.actor, critic).make_value_estimator(gamma=0.95)
        self.updater = SoftUpdate(self.loss, tau=0.05)
        self.optimizer = torch.optim.Adam(self.loss.parameters(), 3e-3, fused=True)
        self.update = Update(self.loss, self.optimizer, self.updater)
        storage = LazyTensorStorage(100_000, device=args.device)
        self.buffer = TensorDictReplayBuffer(storage=storage, batch_size=128)
        self.collector = Collector(env, explorer, frames_per_batch=ROUND)
        self.curve = {}

    def train(self, until):
        for frames in tqdm(range(max(self.curve, default=0), until, ROUND), unit="round"):
            steps = self.collector.next()
            self.buffer.extend(steps)
            for _ in range(ROUND // 3):
                self.update(self.buffer.sample())
            self.curve[frames + ROUND] = steps["next", "reward"].mean().item()


# %%
# The checkpoint
# --------------
# The loss has the networks and their targets. The collector has the episode under way, the
# environment's generator and the exploration module. The noise and the buffer's samples come from
# torch's own generators, which a :class:`~torchrl_modules_ref.record.Checkpointer` saves unasked.
# ``Update`` has nothing of its own to save.

PARTS = "loss", "updater", "optimizer", "collector", "buffer", "curve"


def checkpointer(run, folder):
    return Checkpointer(folder, **{part: getattr(run, part) for part in PARTS})


with tempfile.TemporaryDirectory() as folder:
    unbroken = Run(args.seed)
    unbroken.train(args.steps // 2)
    checkpointer(unbroken, folder).save(args.steps // 2)
    unbroken.train(args.steps)

    resumed = Run(args.seed + 1)
    checkpointer(resumed, folder).load()
    resumed.train(args.steps)

# %%
# The result
# ----------
# For the score, both actors play 200 steps from the same starting states. Random torques score about
# −1,200. On a GPU, equal bits also need ``torch.use_deterministic_algorithms(True)``.

pairs = zip(unbroken.loss.state_dict().values(), resumed.loss.state_dict().values(), strict=True)
print(f"Tensors that differ: {sum(not torch.equal(*pair) for pair in pairs)}")

_, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
for name, run, style in (("unbroken", unbroken, "-"), ("resumed", resumed, ".")):
    env = PendulumEnv(seed=args.seed + 1_000, device=args.device)
    starts = env.reset(env.gen_params(batch_size=[args.episodes], device=args.device))
    with torch.no_grad():
        episodes = env.rollout(200, run.actor, auto_reset=False, tensordict=starts)
    print(f"Mean return, {name}: {episodes['next', 'reward'].sum() / args.episodes:.1f}")
    axes.plot(run.curve.keys(), run.curve.values(), style, label=name)
    run.collector.shutdown()
axes.axvline(args.steps / 2, color="gray", linestyle="--", label="checkpoint")
axes.set(xlabel="environment steps", ylabel="mean reward of a step")
axes.legend()
plt.show()
