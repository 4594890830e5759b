"""A critic's encoder runs once for the live and the frozen call, and only where nobody could tell."""

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from tests.objectives.cases import call, gathered, gradients
from tests.objectives.networks import Networks
from tests.parity.packages import OURS as rl
from torchrl_modules_ref.objectives.toolkit import Network

NAMES = ["DDPGLoss", "TD3Loss", "TD3BCLoss", "SACLoss", "REDQLoss", "TQCLoss"]
each_loss = pytest.mark.parametrize("case", [gathered()[name] for name in NAMES], ids=NAMES)


class Own(nn.Linear):
    pass


def hooked():
    (layer := nn.Linear(3, 3)).register_forward_hook(lambda *_: None)
    return layer


ENCODERS = {
    "plain": lambda: nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.ReLU(inplace=True)),
    "dropout": lambda: nn.Sequential(nn.Linear(3, 3), nn.Dropout()),
    "batch norm": lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)),
    "subclass": lambda: Own(3, 3),
    "hook": hooked,
}


def build(case, encoder="plain", shared=False, **options):
    torch.manual_seed(0)
    networks = Networks(rl)
    trunk = rl.SafeModule(ENCODERS[encoder](), ["observation"], ["hidden"])

    def on_trunk(head):
        own = rl.SafeModule(ENCODERS[encoder](), ["observation"], ["hidden"])
        return TensorDictSequential(trunk if shared else own, head)

    networks.source, networks.on_trunk = "hidden", on_trunk
    return case.make(networks, **options)


class Products(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func is nn.functional.linear
        return func(*args, **kwargs or {})


def results(loss, steps):
    with Products() as products:
        out = call(loss, steps)
    each = {term: gradients(out[term], loss) for term in loss.trained_terms}
    return products.count, (out.to_dict(), each, loss.state_dict())


@each_loss
@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize(
    "sharing", [{}, {"shared": True}, {"shared": True, "separate_losses": True}]
)
def test_no_result_changes(case, encoder, sharing, monkeypatch):
    steps = case.steps(6)
    count, found = results(build(case, encoder, **sharing), steps)
    monkeypatch.setattr(Network, "encode", lambda self, step: step)
    full_count, expected = results(build(case, encoder, **sharing), steps)
    assert_close(found, expected)
    assert count < full_count if encoder == "plain" else count == full_count


@each_loss
def test_an_input_with_a_gradient_gets_it_from_the_frozen_critic_too(case, monkeypatch):
    def gradient():
        return torch.autograd.grad(build(case)(steps.copy())["loss_actor"], steps["observation"])

    steps = case.steps(6)
    steps["observation"].requires_grad_()
    found = gradient()
    monkeypatch.setattr(Network, "encode", lambda self, step: step)
    assert_close(found, gradient())


@pytest.mark.parametrize("in_place", [False, True])
def test_an_override_may_change_the_batch_between_the_parts(in_place):
    def augmenting(batch):
        batch.set("observation", batch["observation"] + 1, inplace=in_place)
        return torch.zeros(6)

    case = gathered()["SACLoss"]
    loss, steps = build(case), case.steps(6)
    expected = build(case)(steps.copy().set("observation", steps["observation"] + 1))
    loss.compute_target = augmenting
    assert_close(loss(steps)["loss_actor"], expected["loss_actor"])


CHANGES = {
    "in place": lambda layer: layer.weight.detach().mul_(3),
    "through data": lambda layer: layer.weight.data.mul_(3),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.data.flip(0)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(3 * layer.weight)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("sharing", [{}, {"shared": True, "separate_losses": True}])
def test_an_override_may_change_the_weights_between_the_parts(change, sharing):
    def update(loss):
        change(next(x for x in loss.qvalue_network.modules() if isinstance(x, nn.Linear)))
        return torch.zeros(6)

    case = gathered()["SACLoss"]
    loss, before, steps = build(case, **sharing), build(case, **sharing), case.steps(6)
    update(before)
    loss.compute_target, before.compute_target = lambda _: update(loss), lambda _: torch.zeros(6)
    assert_close(call(loss, steps).to_dict(), call(before, steps).to_dict())
