"""Small networks and batches for the losses of either package: 3 observations and 2 or 4 actions."""

import torch
from tensordict.nn import TensorDictSequential
from torch import distributions, nn

from tests.steps import random_steps


class FixedNoise(distributions.Independent):
    """A normal whose draws are a function of its parameters, so that both packages draw alike."""

    def __init__(self, loc, scale):
        super().__init__(
            distributions.Normal(loc, scale, validate_args=False), 1, validate_args=False
        )

    def rsample(self, sample_shape=()):
        normal = self.base_dist
        value = normal.loc + normal.scale * (3 * normal.loc.detach() + 1).sin()
        return value.expand(*sample_shape, *value.shape)

    def sample(self, sample_shape=()):
        return self.rsample(sample_shape).detach()

    @property
    def deterministic_sample(self):
        return self.base_dist.loc


class Networks:
    """Makes networks, which start with one shared layer if ``trunk`` is true."""

    def __init__(self, package, trunk=False):
        self.p, self.source = package, "hidden" if trunk else "observation"
        self.trunk = (
            package.SafeModule(nn.Linear(3, 3), ["observation"], ["hidden"]) if trunk else None
        )
        self.spec = package.Bounded(-1, 1, (2,))

    def mlp(self, inputs, outputs):
        return self.p.MLP(inputs, outputs, num_cells=[5])

    def on_trunk(self, head):
        return head if self.trunk is None else TensorDictSequential(self.trunk, head)

    def probabilistic(self, network, keys, distribution, spec, **options):
        head = self.on_trunk(self.p.SafeModule(network, [self.source], keys))
        return self.p.ProbabilisticActor(
            head, keys, spec=spec, distribution_class=distribution, **options
        )

    def gaussian(self, distribution=FixedNoise, **options):
        network = nn.Sequential(self.mlp(3, 4), self.p.NormalParamExtractor())
        return self.probabilistic(network, ["loc", "scale"], distribution, self.spec, **options)

    def critic(self, outputs=1):
        return self.on_trunk(self.p.ValueOperator(self.mlp(5, outputs), [self.source, "action"]))

    def value(self):
        return self.on_trunk(self.p.ValueOperator(self.mlp(3, 1), [self.source]))


def continuous_steps(*batch):
    return random_steps(*batch).set("action", torch.rand(*batch, 2) * 1.8 - 0.9)


def trunk_of(loss):
    """Returns the layer that the networks of `Networks(..., trunk=True)` share."""
    return next(layer for layer in loss.actor_network.modules() if isinstance(layer, nn.Linear))
