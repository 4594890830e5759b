"""A target, a further critic and a frozen critic are the user's own network, on other tensors."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

from tests.objectives.networks import Networks, continuous_steps
from tests.objectives.twin_cases import NETWORKS, Around, Counting, plain
from tests.parity.packages import OURS as rl
from torchrl_modules_ref.objectives.toolkit import Step

every_network = pytest.mark.parametrize("make", NETWORKS.values(), ids=list(NETWORKS))
GLOBAL = nn.Linear(4, 1)


class Joined(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, *inputs):
        return self.net(torch.cat(inputs, -1))


def critic(net):
    return rl.ValueOperator(Joined(net), ["observation", "action"])


def sac(net, **options):
    return rl.SACLoss(Networks(rl).gaussian(), critic(net), **options)


def inputs(steps):
    return torch.cat([steps["observation"], steps["action"]], -1)


def shift(net, by=0.3):
    for weight in net.parameters():
        weight.data += by * torch.randn_like(weight)


def reached(term, weights, zero_counts=False):
    found = torch.autograd.grad(term, list(weights), allow_unused=True, retain_graph=True)
    return [x is not None and (zero_counts or bool(x.any())) for x in found]


@every_network
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_target_stays_until_it_is_updated(make, dtype):
    net, steps = (
        make(),
        continuous_steps(6).apply(lambda x: x.to(dtype) if x.dtype.itemsize == 4 else x),
    )
    loss = sac(net).to(dtype)
    updater, step = rl.SoftUpdate(loss, tau=1.0), Step(loss, steps)
    before = net(inputs(steps)).squeeze(-1)
    shift(net)
    after = net(inputs(steps)).squeeze(-1)
    assert not torch.allclose(before, after)
    assert_close(loss.critics.target(step)[0], before)
    updater.step()
    assert_close(loss.critics.target(step), loss.critics(step))
    assert_close(loss.target_qvalue_network(steps.copy())["state_action_value"][:, 0], after)
    assert all(weight.requires_grad for weight in loss.parameters())


@every_network
def test_the_second_critic_has_weights_of_its_own_that_learn(make):
    loss, steps = sac(net := make()), continuous_steps(6)
    first, second = loss.critics(Step(loss, steps))
    own = list(loss.qvalue_network_1.parameters())
    assert not torch.allclose(first, second)
    assert len(own) == len(list(net.parameters()))
    assert all(reached(second.sum(), own, zero_counts=True))
    assert not any(reached(second.sum(), net.parameters()))


@every_network
@pytest.mark.parametrize("change", ["in place", "data", "assigned"])
def test_a_frozen_critic_has_the_live_weights_and_passes_the_gradient_on(make, change):
    loss, steps = sac(net := make()), continuous_steps(6)
    step, action = Step(loss, steps), steps["action"].clone().requires_grad_()
    loss.critics.frozen(step, action)
    if change == "in place":
        shift(net)
    elif change == "data":
        for weight in net.parameters():
            weight.data = weight.data + 1
    else:
        loss.load_state_dict(sac(make()).state_dict())
    frozen, live = loss.critics.frozen(step, action), loss.critics(step, action)
    assert_close(frozen, live)
    assert_close(*(torch.autograd.grad(q.sum(), action, retain_graph=True) for q in (frozen, live)))
    assert not any(reached(frozen.sum(), loss.parameters()))


@every_network
def test_a_deep_copy_has_nothing_of_the_original(make):
    loss, steps = sac(make()), continuous_steps(6)
    twin, expected = copy.deepcopy(loss), loss(steps).to_dict()
    for tensor in loss.state_dict().values():
        tensor.fill_(torch.nan)
    assert_close(twin(steps).to_dict(), expected)
    assert all(reached(twin.total(twin(steps)), twin.parameters(), zero_counts=True))


class Scaled(nn.Sequential):
    scale = 1.0

    def __init__(self):
        super().__init__(nn.Linear(5, 8), nn.Dropout(0.0), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        return self.scale * super().forward(x)


def in_evaluation(net):
    net[1].p = 0.5
    net[1].eval()


CHANGES = {
    "eval": in_evaluation,
    "attribute": lambda net: setattr(net, "scale", 10.0),
    "hook": lambda net: net[0].register_forward_hook(lambda layer, x, out: out * layer.bias),
    "first hook": lambda net: net.register_forward_hook(lambda *a: a[2] + 1, prepend=True),
    "activation": lambda net: net.__setitem__(2, nn.ReLU()),
    "pruning": lambda net: prune.l1_unstructured(net[0], "weight", 0.5),
    "parametrization": lambda net: parametrizations.weight_norm(net[0]),
    "new layer": lambda net: net.append(nn.Linear(1, 1)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
@pytest.mark.parametrize("copied", [False, True])
def test_a_later_change_reaches_the_target_and_the_frozen_critic(change, copied):
    loss, steps = sac(Scaled(), num_qvalue_nets=1), continuous_steps(6)
    loss(steps)
    loss = pickle.loads(pickle.dumps(loss)) if copied else loss
    net, updater = loss.qvalue_network.module.net, rl.SoftUpdate(loss, tau=1.0)
    net.register_forward_hook(lambda *arguments: 2 * arguments[2])
    loss(steps)
    change(net)
    shift(net)
    updater.step()
    expected = net(inputs(steps)).T
    assert_close(loss.critics.frozen(Step(loss, steps)), expected)
    shift(net)
    assert_close(loss.critics.target(Step(loss, steps)), expected)


@pytest.mark.parametrize("name", ["eval", "attribute", "hook", "activation"])
def test_a_later_change_reaches_the_second_critic_and_its_target(name):
    loss, steps = sac(net := Scaled()), continuous_steps(6)
    CHANGES[name](net)
    CHANGES[name](expected := Scaled())
    expected.load_state_dict(loss.qvalue_network_1.module.net.state_dict())
    for view in (loss.critics, loss.critics.target, loss.critics.frozen):
        assert_close(view(Step(loss, steps))[1], expected(inputs(steps))[:, 0])


def test_a_hook_can_be_removed_and_a_twins_own_settings_stay():
    loss, steps = sac(net := Scaled()), continuous_steps(6)
    step, before = Step(loss, steps), loss.critics.target(Step(loss, steps))
    loss.target_qvalue_network_1.module.net.register_forward_hook(lambda *a: a[2] + 1)
    loss.target_qvalue_network.eval()
    with net.register_forward_hook(lambda *a: 0 * a[2]):
        assert not loss.critics.target(step)[0].any()
    assert_close(loss.critics.target(step), before + torch.tensor([[0.0], [1.0]]))
    assert (loss.target_qvalue_network.training, loss.target_qvalue_network_1.training) == (
        False,
        True,
    )


def test_a_target_keeps_its_weights_while_its_networks_are_swapped_out():
    loss, steps = sac(net := plain()), continuous_steps(6)
    before = loss.critics.target(Step(loss, steps))
    shift(net)
    other = loss.qvalue_network_params[1].data.clone()
    with other.to_module(loss.qvalue_network, preserve_module_state=False):
        loss.target_qvalue_network_params  # noqa: B018
    with rl.hold_out_net(loss.qvalue_network):
        loss(steps)
    assert_close(loss.critics.target(Step(loss, steps)), before)
    assert all(reached(loss(steps)["loss_qvalue"], loss.qvalue_network_1.parameters()))


def test_each_twin_counts_in_the_buffer_that_it_should():
    loss = sac(net := Counting())
    loss(continuous_steps(6))
    counts = [loss.qvalue_network_1, loss.target_qvalue_network, loss.target_qvalue_network_1]
    assert [net.calls, *(x.module.net.calls for x in counts)] == [2, 2, 1, 1]


@pytest.mark.parametrize("view", ["target", "frozen", "member"])
def test_a_layer_that_is_reached_through_a_global_is_refused(view):
    net = Around(lambda _: lambda x: GLOBAL(x))
    net.last = GLOBAL
    loss = sac(net)
    run = getattr(loss.critics, view, loss.critics)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="through a global variable"):
            run(Step(loss, continuous_steps(6)))


def test_a_frozen_global_and_a_hook_that_logs_one_are_no_fault(monkeypatch):
    net, norms = Around(lambda _: lambda x: GLOBAL(x)), []
    monkeypatch.setitem(globals(), "GLOBAL", nn.Linear(4, 1).requires_grad_(False))
    monkeypatch.setitem(globals(), "LOGGED", net.first)
    net.register_forward_hook(lambda *_: norms.append(globals()["LOGGED"].weight.norm()))
    assert sac(net)(continuous_steps(6))["loss_qvalue"].isfinite()
    assert len(norms) == 6


def test_what_no_twin_could_follow_is_refused():
    loss, steps = sac(parametrizations.weight_norm(nn.Linear(5, 1))), continuous_steps(6)
    with parametrize.cached(), pytest.raises(RuntimeError, match="outside that block"):
        loss(steps)
    loss = sac(net := plain())
    prune.l1_unstructured(net[0], "weight", 0.5)
    with pytest.raises(RuntimeError, match="as by pruning"):
        loss(steps)
    wrapped = DistributedDataParallel.__new__(DistributedDataParallel)  # with no process group
    nn.Module.__init__(wrapped)
    wrapped.module = plain()
    with pytest.raises(RuntimeError, match=r"DistributedDataParallel\(loss\)"):
        sac(wrapped)
    with pytest.raises(ValueError, match="would all be equal"):
        rl.SACLoss(actor := Networks(rl).gaussian(), rl.ValueOperator(actor[0].module))


def test_the_second_critic_keeps_what_is_frozen_and_leaves_the_first_alone():
    encoder = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4)).requires_grad_(False)
    encoder(torch.randn(8, 5))
    net = nn.Sequential(encoder, nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 1))
    net[2].bias.requires_grad_(False)
    before = copy.deepcopy(net.state_dict())
    second = sac(net).qvalue_network_1.module.net
    assert_close(net.state_dict(), before)
    assert_close(second[0].state_dict(), encoder.state_dict())
    assert (second[2].bias, second[2].bias.requires_grad) == (net[2].bias, False)
    assert not second[1].weight_orig.equal(net[1].weight_orig)
    assert not second[2].weight.equal(net[2].weight)


@pytest.mark.parametrize("kind", [rl.SACLoss, rl.CQLLoss, rl.REDQLoss, rl.TQCLoss, rl.CrossQLoss])
def test_a_function_builds_each_critic_with_the_users_initialisation(kind):
    def build():
        nn.init.orthogonal_((net := plain())[0].weight, 3)
        return critic(net)

    members = kind(Networks(rl).gaussian(), build).critics.modules
    weights = [member.module.net[0].weight for member in members]
    assert len({weight.sum().item() for weight in weights}) == len(weights) > 1
    for weight in weights:
        assert_close(weight @ weight.T, 9 * torch.eye(4))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(3, 3)

    def encode(self, x):
        return self.encoder(x).tanh()


def on_a_method(model):
    networks = Networks(rl, trunk=True)
    networks.trunk = TensorDictModule(model.encode, ["observation"], ["hidden"])
    return rl.SACLoss(networks.gaussian(), networks.critic())


def test_a_trunk_that_is_a_method_learns_has_a_target_and_is_saved():
    loss, steps = on_a_method(model := Model()), continuous_steps(6)
    assert set(model.parameters()) <= set(loss.parameters())
    out, before = loss(steps), loss.critics.target(Step(loss, steps))
    assert all(
        all(reached(out[term], model.parameters())) for term in ("loss_actor", "loss_qvalue")
    )
    shift(model)
    assert_close(loss.critics.target(Step(loss, steps)), before)
    (resumed := on_a_method(Model())).load_state_dict(loss.state_dict())
    assert_close(resumed(steps).to_dict(), loss(steps).to_dict())

    # A state without those entries leaves the model as it is, and starts its target from it.
    loss.load_state_dict({k: x for k, x in resumed.state_dict().items() if "_outside" not in k})
    assert_close(loss.critics.target(Step(loss, steps)), loss.critics(Step(loss, steps)))


def test_a_layer_that_only_a_closure_holds_has_a_target_and_stays_the_users_to_train():
    hidden, steps = nn.Linear(4, 1), continuous_steps(6)
    loss = sac(Around(lambda _: lambda x: hidden(x)))
    before = loss.critics.target(Step(loss, steps))
    shift(hidden)
    assert_close(loss.critics.target(Step(loss, steps)), before)
    assert not set(hidden.parameters()) & set(loss.parameters())
    assert all(reached(loss(steps)["loss_qvalue"], hidden.parameters()))
    assert not any(reached(loss(steps)["loss_actor"], hidden.parameters()))


def test_another_thread_runs_the_live_network_meanwhile():
    loss, steps = sac(net := plain()), continuous_steps(64)
    shift(net)
    expected, term = net(inputs(steps)), loss(steps.copy())["loss_qvalue"]
    with ThreadPoolExecutor(2) as pool:
        calls = pool.submit(lambda: [loss(steps.copy())["loss_qvalue"] for _ in range(30)])
        while not calls.done():
            assert (value := net(inputs(steps))).equal(expected)
            assert value.requires_grad
    assert all(x == term for x in calls.result())


@pytest.mark.parametrize("name", ["plain", "closure over a parameter", "tied weights"])
def test_a_recorded_graph_and_autocast(name):
    loss, steps = sac(NETWORKS[name]()), continuous_steps(6)
    graph = make_fx(lambda x: loss.total(loss(steps.copy().set("observation", x))))(
        steps["observation"]
    )
    shift(loss)
    expected = loss.total(loss(steps))
    assert_close(graph(steps["observation"]), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(loss.total(loss(steps)).float(), expected, rtol=0.05, atol=0.05)


def test_weights_that_torch_func_swaps_in_reach_the_frozen_critic():
    loss, steps = sac(plain()), continuous_steps(6)
    shift(other := copy.deepcopy(loss))
    weights = dict(other.named_parameters())
    out, expected = torch.func.functional_call(loss, weights, steps.copy()), other(steps)
    assert_close(out.to_dict(), expected.to_dict())
    assert not loss(steps)["loss_actor"].isclose(expected["loss_actor"])


def test_a_network_that_is_assigned_takes_effect_or_is_refused():
    loss, steps = sac(plain()), continuous_steps(6)
    loss.actor_network = actor = Networks(rl).gaussian()
    assert all(reached(loss(steps)["loss_actor"], actor.parameters()))
    for name in ("qvalue_network", "qvalue_network_1", "target_qvalue_network"):
        with pytest.raises(AttributeError, match="Load"):
            setattr(loss, name, critic(plain()))


def test_a_loss_frees_its_weights_without_the_garbage_collector():
    gc.disable()
    try:
        loss = sac(plain())
        loss(continuous_steps(6))
        weights = [weakref.ref(x) for x in loss.state_dict(keep_vars=True).values()]
        del loss
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["closure over a parameter", "checkpoint"])
def test_compiled_twins(name):
    torch.compiler.reset()
    net = nn.Sequential(nn.Dropout(0.5), NETWORKS[name]())
    loss, steps = sac(net, num_qvalue_nets=1), continuous_steps(6)
    net.register_forward_hook(lambda *arguments: 2 * arguments[2])  # after the twins were made
    compiled = torch.compile(loss, fullgraph=True, backend="eager")
    with torch._dynamo.config.patch(recompile_limit=4):
        for training in (False, True) * 3:
            net.train(training)
            shift(net)
            torch.manual_seed(0)
            out = compiled(steps)
            torch.manual_seed(0)
            assert_close(out.to_dict(), copy.deepcopy(loss)(steps).to_dict())
    assert not any(reached(out["loss_actor"], net.parameters()))


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_network_has_twins(in_place):
    net, steps = plain(), continuous_steps(6)
    net.compile(backend="eager") if in_place else None
    loss = sac(net if in_place else torch.compile(net, backend="eager"))
    before = loss.critics(Step(loss, steps))
    shift(net)
    assert_close(loss.critics.target(Step(loss, steps)), before)
    assert not any(reached(loss(steps)["loss_actor"], net.parameters()))


@pytest.mark.slow
def test_losses_of_one_kind_share_a_compiled_graph():
    torch.compiler.reset()
    steps = continuous_steps(6)
    for stance in ("default", "fail_on_recompile"):
        loss = sac(plain(), num_qvalue_nets=1)
        with torch.compiler.set_stance(stance):
            out = torch.compile(loss, fullgraph=True, backend="eager")(steps.copy())
        assert_close(out.to_dict(), loss(steps.copy()).to_dict())
