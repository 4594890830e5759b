"""Networks from 5 numbers to 1 that reach their weights in every way that Python allows."""

import functools
import types
import warnings

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from torchrl_modules_ref.modules import MLP


class Around(nn.Module):
    """Two layers. `reach` makes, from the module, the function that stands for the second."""

    def __init__(self, reach):
        super().__init__()
        self.first, self.last = nn.Linear(5, 4), nn.Linear(4, 1)
        self.head = reach(self)

    def forward(self, x):
        return self.head(self.first(x).tanh())

    def by_method(self, x):
        return self.last(x)


def over_parameter(net):
    weight, bias = net.last.weight, net.last.bias
    return lambda x: x @ weight.T + bias


def in_a_list(net):
    layers = [{"last": net.last}]
    return lambda x: layers[0]["last"](x)


def through_a_helper(net):
    helper = types.SimpleNamespace(layers=(net.last,))
    return lambda x: helper.layers[0](x)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ x


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(5, 1)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 1)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.lstm(x[None])[0][0]


def twice():
    layer = nn.Linear(5, 5)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(5, 1))


def tied():
    net = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 1))
    net[2].weight = net[0].weight
    return net


def own_hook():
    net = nn.Linear(5, 1)
    net.register_forward_hook(lambda _, x, out: out * net.bias)
    return net


def pruned():
    return prune.l1_unstructured(nn.Linear(5, 1), "weight", 2)


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(nn.Linear(5, 1))


def plain():
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 1))


def scripted(how):
    with warnings.catch_warnings(action="ignore"):
        return how(plain())


NETWORKS = {
    "plain": lambda: MLP(5, 1, num_cells=[4]),
    "closure over the module": lambda: Around(lambda net: lambda x: net.last(x)),
    "closure over a parameter": lambda: Around(over_parameter),
    "default argument": lambda: Around(lambda net: lambda x, layer=net.last: layer(x)),
    "bound method": lambda: Around(lambda net: net.by_method),
    "partial": lambda: Around(
        lambda net: functools.partial(
            nn.functional.linear, weight=net.last.weight, bias=net.last.bias
        )
    ),
    "containers": lambda: Around(in_a_list),
    "helper object": lambda: Around(through_a_helper),
    "checkpoint": lambda: Around(
        lambda net: lambda x: checkpoint(net.last, x, use_reentrant=False)
    ),
    "autograd function": lambda: Around(
        lambda net: lambda x: Product.apply(x, net.last.weight) + net.last.bias
    ),
    "buffer that counts": Counting,
    "LSTM": Recurrent,
    "layer registered twice": twice,
    "tied weights": tied,
    "hook over its own layer": own_hook,
    "pruned": pruned,
    "weight_norm": old_weight_norm,
    "parametrized": lambda: parametrizations.weight_norm(nn.Linear(5, 1)),
    "TorchScript": lambda: scripted(torch.jit.script),
    "traced": lambda: scripted(lambda net: torch.jit.trace(net, torch.ones(1, 5))),
    "fx graph": lambda: torch.fx.symbolic_trace(plain()),
}
