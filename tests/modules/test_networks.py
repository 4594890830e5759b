import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from torchrl_modules_ref import modules as m
from torchrl_modules_ref.objectives.toolkit import Network


@pytest.mark.parametrize("batch", [(), (1,), (2, 3), (2, 0)])
@pytest.mark.parametrize(
    ("cls", "norm", "image"),
    [(m.ConvNet, nn.BatchNorm2d, (2, 4, 5)), (m.Conv3dNet, nn.BatchNorm3d, (2, 3, 4, 5))],
)
def test_any_batch_shape(cls, norm, image, batch):
    net = cls(2, 1, 3, norm_class=norm, norm_kwargs={"num_features": 3}).eval()
    x = torch.randn(*batch, *image)
    assert_close(net(x), net[:](x.reshape(-1, *image)).view(*batch, 18))


def test_only_the_last_convolution_loses_its_bias():
    net = m.ConvNet(depth=2, bias_last_layer=False, device="meta")
    assert net[0].bias.is_meta
    assert net[2].bias is None


def test_the_atari_network_has_the_papers_size():
    net = m.ConvNet.default_atari_dqn(4)
    assert net(torch.ones(4, 84, 84)).shape == (4,)
    assert sum(p.numel() for p in net.parameters()) == 8224 + 32832 + 36928 + 1606144 + 2052


@pytest.mark.parametrize("cells", [[], [8]])
def test_ddpg_starts_near_zero_also_when_lazy_or_copied(cells):
    actor = m.DdpgMlpActor(50, {"num_cells": cells})
    actor(torch.ones(3))
    copy = Network(actor, count=2).modules[1]
    assert not copy.mlp[-1].weight.equal(actor.mlp[-1].weight)
    for parameter in (*actor.mlp[-1].parameters(), *copy.mlp[-1].parameters()):
        assert 2e-3 < parameter.abs().max() <= 3e-3


@pytest.mark.parametrize(("actions", "value"), [(3, 1), ((2, 3), (2, 1)), ((2, 3), 1)])
def test_each_rows_mean_action_value_is_its_state_value(actions, value):
    net = m.DuelingCnnDQNet(actions, value, {"num_cells": 4}, {"num_cells": 4})
    x = torch.randn(2, 1, 36, 36)
    means = net(x).mean(-1).view(2, -1)
    assert_close(means, net.value(net.features(x)).view(2, -1).expand_as(means))


@pytest.mark.parametrize(
    ("smooth", "shares"), [(False, [0, 0, 1, 1, 1]), (True, [0, 0.5, 1, 1, 1])]
)
def test_renorm_goes_from_batch_to_running_statistics_and_stays(smooth, shares):
    norm = m.BatchRenorm1d(1, momentum=0.0, eps=0.0, warmup_steps=2, smooth=smooth)
    x = torch.tensor([[1.0], [5.0]])
    for share in shares:
        assert_close(norm(x), torch.lerp(torch.tensor([[-1.0], [1.0]]), x, share))


@pytest.mark.parametrize("shape", [(6, 2), (1, 2, 5), (3, 2, 4)])
def test_renorm_warms_up_as_batch_norm(shape):
    ours, plain = m.BatchRenorm1d(2, momentum=0.1), nn.BatchNorm1d(2)
    x = torch.randn(shape)
    assert_close(ours(x), plain(x))
    assert_close(ours.state_dict(), plain.state_dict())


def test_no_gradient_flows_through_renorms_correction():
    x, upstream = torch.randn(8, 2, requires_grad=True), torch.randn(8, 2)
    y = m.BatchRenorm1d(2, eps=0.0, warmup_steps=0)(x)
    std = x.std(0, correction=0)
    expected = (x - x.mean(0)) / std * std.detach().clamp(1 / 3, 3)
    assert_close(torch.autograd.grad(y, x, upstream), torch.autograd.grad(expected, x, upstream))


@pytest.mark.parametrize("mock", [False, True])
@pytest.mark.parametrize(("dim", "summed"), [(None, 0), (0, 1), (-2, 1)])
def test_vmap_hides_one_dimension(dim, summed, mock):
    module = m.VmapModule(TensorDictModule(lambda x: x.cumsum(0), [("a", "x")], [("a", "y")]), dim)
    module.mock_(mock)
    data = TensorDict(a={"x": torch.randn(2, 3)}, batch_size=[2, 3])
    assert module(data) is data
    assert_close(data["a", "y"], data["a", "x"].cumsum(summed))


def called(net, *shapes):
    return [net(torch.ones(shape)) for shape in shapes]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: m.ConvNet(num_cells=8), "needs a depth"),
        (lambda: m.ConvNet(depth=0), "depth must be a positive"),
        (lambda: m.ConvNet(depth=3, strides=[1, 2]), "'strides': 2, 'depth': 3"),
        (lambda: called(m.ConvNet(3), (9, 9, 3)), r"in_features=3.*channels.*\[9, 9, 3\]"),
        (lambda: called(m.ConvNet(), (3, 9, 9), (4, 9, 9)), "in_features=3"),
        (lambda: called(m.Conv3dNet(), (3, 9, 9)), "depth, height, width"),
        (lambda: called(m.DdpgMlpActor(1), 3, 4), r"in_features=3.*\[4\]"),
        (lambda: m.SqueezeLayer([0]), "negative"),
        (lambda: called(m.Squeeze2dLayer(), (2, 1)), "must have size 1"),
        (lambda: m.BatchRenorm1d(2, max_r=0.5), "max_r must be 1 or more"),
        (lambda: called(m.BatchRenorm1d(2), (4, 3, 2)), r"\[batch, 2, \*rest\]"),
        (lambda: called(m.BatchRenorm1d(2), (1, 2)), r"call eval\(\)"),
        (lambda: m.VmapModule(TensorDictModule(abs, "x", "y"))(TensorDict()), "batch size is"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
