"""Networks, policies and batches in plain torch. The oracles use nothing else."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import distributions, nn
from torch.nn import functional as F

BATCH, OBSERVATION, ACTION, CHOICES, WIDTH = (3, 5), 3, 2, 4, 6
GAMMA, ALPHA, LOW, HIGH = 0.9, 0.4, -0.8, 1.1
DISTANCES = {"l1": F.l1_loss, "l2": F.mse_loss, "smooth_l1": F.smooth_l1_loss}


class InputDropout(nn.Module):
    """Dropout whose mask is a function of its input, so that the order of calls has no effect."""

    def forward(self, x):
        return x * ((100 * x.detach()).sin() > -0.7) / 0.75 if self.training else x


class BatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(0, -2)).reshape(x.shape).clone()


class Layers(nn.Module):
    """Two linear layers, with what the recipe asks for around them. An action joins the first."""

    def __init__(self, recipe, inputs, outputs, is_head=False, end=None):
        super().__init__()
        dropout = nn.Dropout(0.25) if recipe.random else InputDropout()
        # A leaky unit shows if it has run twice on the same tensor, where a ReLU would not.
        self.before = nn.LeakyReLU(0.3, recipe.in_place) if is_head else nn.Identity()
        self.first = nn.Linear(inputs, WIDTH)
        self.between = nn.Sequential(
            BatchNorm(WIDTH) if recipe.batch_norm else nn.Identity(),
            nn.ELU(inplace=recipe.in_place),
            dropout if recipe.dropout else nn.Identity(),
        )
        self.last, self.end = nn.Linear(WIDTH, outputs), end
        self.closure = (lambda x: self.last(x)) if recipe.closure else None

    def forward(self, x, *action):
        x = self.between(self.first(torch.cat([self.before(x), *action], -1)))
        x = (self.closure or self.last)(x)
        return self.end(x) if self.end else x


class Net(nn.Module):
    def __init__(self, trunk, head, trains_trunk):
        super().__init__()
        self.trunk, self.head, self.trains_trunk = trunk, head, trains_trunk

    def forward(self, state, *action):
        features = self.trunk(state)
        return self.head(features if self.trains_trunk else features.detach(), *action)


@dataclass(frozen=True)
class Shape:
    outputs: int
    action: int = 0  # the width of a second input
    end: Callable | None = None
    count: int | None = None  # the size of an ensemble


def loc_and_scale(x):
    loc, raw = x.chunk(2, -1)
    return loc, F.softplus(raw) + 0.1


GAUSSIAN, DETERMINISTIC = Shape(2 * ACTION, end=loc_and_scale), Shape(ACTION, end=torch.tanh)
PER_CHOICE, VALUE, TWO_CRITICS = Shape(CHOICES), Shape(1), Shape(1, ACTION, count=2)


class Model(nn.Module):
    """A network or a list for each role. Unless they are separate, all have the actor's trunk."""

    def __init__(self, recipe, shapes, scalars):
        super().__init__()
        self.random = recipe.random
        shares = recipe.sharing != "separate" and "actor" in shapes
        shared = Layers(recipe, OBSERVATION, WIDTH) if shares else None

        def net(role, shape):
            head = Layers(recipe, WIDTH + shape.action, shape.outputs, True, shape.end)
            borrows = shares and recipe.separate_losses and role != "actor"
            return Net(shared or Layers(recipe, OBSERVATION, WIDTH), head, not borrows)

        for role, shape in shapes.items():
            members = [net(role, shape) for _ in range(shape.count or 1)]
            self.add_module(role, nn.ModuleList(members) if shape.count else members[0])
        for name in scalars:
            self.register_parameter(name, nn.Parameter(torch.zeros(())))

    @property
    def alpha(self):
        return self.log_alpha.detach().exp()

    def policy(self, state):
        return (squashed if self.random else Gaussian)(*self.actor(state))

    def draw(self, state, *count):
        policy = self.policy(state)
        action = policy.rsample(count)
        return action, policy.log_prob(action)


class Gaussian(distributions.Independent):
    """A normal whose noise is a function of its mean and of the draw's number."""

    def __init__(self, loc, scale):
        super().__init__(distributions.Normal(loc, scale), 1)

    def rsample(self, sample_shape=()):
        shape = torch.Size(sample_shape)
        number = torch.arange(shape.numel()).view(shape + (1,) * self.mean.ndim)
        return self.mean + self.stddev * (5 * self.mean.detach() + 2 * number + 1).sin()

    def sample(self, sample_shape=()):
        return self.rsample(sample_shape).detach()

    @property
    def deterministic_sample(self):
        return self.mean


def squashed(loc, scale):
    normal = distributions.Independent(distributions.Normal(loc, scale), 1)
    return distributions.TransformedDistribution(normal, distributions.TanhTransform(cache_size=1))


class Batch:
    """Steps ``s, a, r, s2``, with time last. Nothing has a trailing dimension of size 1."""

    def __init__(self, recipe, discrete):
        self.s, self.s2 = torch.randn(2, *BATCH, OBSERVATION)
        self.a = torch.randint(CHOICES, BATCH) if discrete else torch.rand(*BATCH, ACTION) - 0.5
        self.r, self.advantage, self.value_target, self.old_value = torch.randn(4, *BATCH)
        kind = torch.randperm(self.r.numel()).view(BATCH) % 5
        self.done, self.terminated = kind < 2, kind < 1
        self.old_loc, self.old_scale = (
            torch.randn(*BATCH, ACTION) / 3,
            torch.rand(*BATCH, ACTION) + 0.5,
        )
        self.old_log_prob = torch.randn(BATCH) / 2 - 1.7
        self.other_a = torch.rand(*BATCH, ACTION)
        ones = torch.ones(BATCH, dtype=torch.long)
        self.mask = torch.rand(BATCH) < 0.7 if recipe.mask else ones.bool()
        self.weight = torch.rand(BATCH) + 0.1 if recipe.weight else ones.double()
        self.steps = torch.randint(1, 4, BATCH) if recipe.n_step else ones
        self.discount = GAMMA**self.steps * ~self.terminated

    def mean(self, x):
        weight = self.weight * self.mask
        return (weight * x).sum() / weight.sum()


@contextmanager
def frozen(*networks):
    for network in networks:
        network.requires_grad_(False)
    yield
    for network in networks:
        network.requires_grad_(True)


def values(critics, *inputs):
    return torch.stack([critic(*inputs) for critic in critics]).squeeze(-1)


def chosen(per_choice, action):
    return (per_choice * F.one_hot(action, CHOICES)).sum(-1)


def distance(name, x, y):
    return DISTANCES[name](x, y.expand_as(x), reduction="none")
