import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchrl_modules_ref import modules as m
from torchrl_modules_ref.objectives.toolkit import Network

OWN = {"centralized": False, "share_params": False}
NORM = {"norm_class": nn.LayerNorm, "norm_kwargs": {"normalized_shape": 32}}


@pytest.mark.parametrize("options", [{}, {"bias_last_layer": False}, NORM])
@pytest.mark.parametrize("batch", [(), (2, 5)])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("centralized", [False, True])
def test_outputs_and_gradients_equal_a_loop_over_agents(centralized, shared, batch, options):
    net = m.MultiAgentMLP(
        3, (2, 6), 4, centralized=centralized, share_params=shared, depth=1, **options
    )
    x, single = torch.randn(*batch, 4, 3), m.MLP(12 if centralized else 3, (2, 6), 1, **options)
    outputs = []
    for agent in range(4):
        own = {name: p if shared else p[agent] for name, p in net.params.named_parameters()}
        seen = x.flatten(-2) if centralized else x[..., agent, :]
        outputs.append(torch.func.functional_call(single, own, seen))
    results = net(x[..., :1], x[..., 1:]), torch.stack(outputs, -3)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.square().mean(), list(net.parameters())) for y in results))


@pytest.mark.parametrize("width", [4, None])
@pytest.mark.parametrize("how", ["built", "reset", "copied", "copied unused"])
def test_each_agent_starts_like_a_network_of_its_own(how, width):
    net = original = m.MultiAgentMLP(width, 100, 3, num_cells=[100], **OWN)
    x = torch.ones(3, 4)
    before = None if how == "copied unused" else net(x)
    if how == "reset":
        net.reset_parameters()
    elif how != "built":
        net = Network(net, count=2).modules[1]
    assert net(x).equal(original(x) if before is None else before) == (how == "built")
    for layer, bound in (net.params[0], 0.5), (net.params[2], 0.1):
        for stack in layer.parameters():
            largest = stack.flatten(1).abs().amax(1)
            assert ((0.8 * bound < largest) & (largest <= bound)).all()
            assert len(largest.unique()) == 3


@pytest.mark.parametrize("width", [3, None])
def test_a_target_copy_and_an_early_optimizer(width):
    net, x = m.MultiAgentMLP(width, 2, 4, depth=1, **OWN), torch.randn(5, 4, 3)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    (target,) = Network(net, target=True).target.modules
    frozen = target(x)
    assert_close(frozen, net(x))
    net(x).sum().backward()
    optimizer.step()
    assert not frozen.requires_grad
    assert_close(target(x), frozen)
    assert not any(p.equal(t) for p, t in zip(net.parameters(), target.buffers(), strict=True))


def test_another_thread_can_use_it_in_the_middle_of_a_call():
    net, x = m.MultiAgentMLP(3, 2, 4, depth=1, **OWN), torch.randn(5, 4, 3)
    expected, weight, seen = net(x), net.params[0].weight, []

    def interrupt(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as pool:
            seen.extend(pool.submit(lambda: (net.params[0].weight, net(x))).result())

    hook = net.params[0].register_forward_hook(interrupt)
    assert_close([net(x), seen[1]], [expected, expected])
    assert seen[0] is weight


def test_each_agent_has_its_own_statistics_and_noise():
    norm = {"norm_class": m.BatchRenorm1d, "norm_kwargs": {"num_features": 2, "momentum": 1.0}}
    net = m.MultiAgentMLP(
        None, 2, 4, layer_class=m.NoisyLinear, activate_last_layer=True, **norm, **OWN
    )
    net(torch.ones(5, 4, 3))
    linear, renorm = net.params[:2]
    assert_close(renorm.running_mean, linear.weight_mu.sum(-1) + linear.bias_mu)
    assert renorm.num_batches_tracked.tolist() == [1] * 4
    before = linear.weight_epsilon.clone()
    net.apply(m.reset_noise)
    assert len(torch.cat([before, linear.weight_epsilon]).unique()) == 2 * 4 * 2 * 3


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_masks(randomness):
    net = m.MultiAgentMLP(
        1, 64, 2, dropout=0.5, activate_last_layer=True, vmap_randomness=randomness, **OWN
    )
    first, second = net(torch.ones(2, 1)) == 0
    assert first.equal(second) == (randomness == "same")


def test_the_stateful_net_is_live_and_can_be_taken_back():
    net = m.MultiAgentMLP(3, 1, 2, centralised=False, share_params=False)
    layers = net.get_stateful_net()
    nn.init.ones_(layers[0].weight)
    layers[0].bias = nn.Parameter(torch.tensor([[1.0], [2.0]]))
    assert (net.params[0].weight == 1).all()
    assert net.params[0].bias is not layers[0].bias
    net.from_stateful_net(layers)
    assert net(torch.ones(2, 3)).tolist() == [[4.0], [5.0]]


def test_qmix_is_monotonic_so_greedy_agents_make_the_best_team():
    mixer, state = m.QMixer((2, 3), 8, 3, "cpu").double(), 3 * torch.randn(200, 2, 3).double()
    values = (3 * torch.randn(200, 3, 2)).double().requires_grad_()
    choices = itertools.product(range(2), repeat=3)
    teams = torch.stack([mixer(values[:, range(3), c, None], state) for c in choices])
    assert (torch.autograd.grad(teams.sum(), values)[0] >= 0).all()
    assert_close(mixer(values.amax(-1, keepdim=True), state), teams.amax(0))


@pytest.mark.parametrize(
    ("make", "shapes", "message"),
    [
        (lambda: m.MultiAgentMLP(3, 2, 4, **OWN), [(5, 3)], r"n_agents=4.*\[5, 3\]"),
        (lambda: m.MultiAgentMLP(3, 2, 4, **OWN), [(4,)], "n_agents=4"),
        (lambda: m.MultiAgentMLP(3, 2, 4, **OWN), [(4, 2)], r"n_agent_inputs=3.*\[4, 2\]"),
        (lambda: m.MultiAgentConvNet(2, True, True), [(3, 1, 9, 9)], "n_agents=2"),
        (lambda: m.MultiAgentConvNet(2, **OWN, in_features=3), [(2, 1, 9, 9)], "in_features=3"),
        (lambda: m.VDNMixer(3, "cpu"), [(5, 3)], r"\[\*batch, 3, 1\]"),
        (lambda: m.QMixer((2,), 4, 3, "cpu"), [(4, 1), (2,)], "n_agents=3"),
        (lambda: m.QMixer((2,), 4, 3, "cpu"), [(5, 3, 1), (5, 3, 2)], r"state of shape \[5, 2\]"),
    ],
)
def test_bad_input(make, shapes, message):
    with pytest.raises(ValueError, match=message):
        make()(*map(torch.ones, shapes))


def test_a_lazy_width_is_checked_once_it_is_known():
    net = m.MultiAgentMLP(None, 2, 4, **OWN)
    net(torch.ones(4, 3))
    with pytest.raises(ValueError, match="in_features=3"):
        net(torch.ones(4, 5))


def test_missing_and_misspelt_arguments():
    with pytest.raises(TypeError, match="needs a value for share_params"):
        m.MultiAgentMLP(3, 2, 4, centralized=True)
    with pytest.raises(TypeError, match="num_cell"):
        m.MultiAgentMLP(3, 2, 4, num_cell=[8], **OWN)


def test_a_failed_first_call_loses_nothing():
    net = m.MultiAgentConvNet(2, **OWN, num_cells=[2, 2])
    before = net.params[2].weight.clone()
    with pytest.raises(RuntimeError, match="Kernel size"):
        net(torch.ones(2, 1, 6, 6))
    first, second = net(torch.ones(2, 1, 13, 13))
    assert_close(net.params[2].weight, before)
    assert not net.params[0].weight[0].equal(net.params[0].weight[1])
    assert first.shape == second.shape == (2,)
