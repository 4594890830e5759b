"""What people's own subclasses of LossModule rely on."""

import copy
import pickle
from dataclasses import dataclass

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from tests.steps import random_steps
from torchrl_modules_ref.modules import MLP, ValueOperator
from torchrl_modules_ref.objectives import LossModule, SoftUpdate, ValueEstimators
from torchrl_modules_ref.objectives.value import GAE, TD1Estimator

close = torch.testing.assert_close


class Own(LossModule):
    @dataclass
    class _AcceptedKeys:
        reward: str = "reward"
        extra: str = "extra"

    def __init__(self, network, **options):
        super().__init__()
        self.convert_to_functional(network, "value_network", **options)

    def value(self, data, params):
        with params.to_module(self.value_network, preserve_module_state=False):
            return self.value_network(data.copy())["state_value"]


def critic():
    return ValueOperator(MLP(3, 1, num_cells=[4]))


def test_params_are_the_live_tensors():
    network = critic()
    loss = Own(network, create_target_params=True).double()
    assert loss.value_network is network
    ids = list(map(id, network.parameters()))
    assert list(map(id, loss.parameters())) == ids
    assert list(map(id, loss.value_network_params.flatten_keys().values())) == ids
    targets = loss.target_value_network_params.values(True, True)
    assert list(map(id, targets)) == list(map(id, loss.target_value_network.buffers()))


@pytest.mark.parametrize("delayed", [True, False])
def test_swapping_in_the_target_params(delayed):
    network, data = critic(), random_steps(5)
    loss = Own(network, create_target_params=delayed)
    before = network(data.copy())["state_value"]
    network.module[-1].bias.data += 1
    target = loss.value(data, loss.target_value_network_params)
    close(target, before + (not delayed))
    assert not target.requires_grad
    assert loss.value(data, loss.value_network_params).requires_grad


def test_ensemble_works_under_vmap_and_in_an_optimizer():
    network, data = critic(), random_steps(5)
    loss = Own(network, expand_dim=3, create_target_params=True)
    params = loss.value_network_params
    assert params.batch_size == loss.target_value_network_params.batch_size == (3,)
    values = torch.vmap(loss.value, (None, 0))(data, params)
    close(values[0], network(data.copy())["state_value"])
    assert len({value.sum().item() for value in values}) == 3
    close(torch.vmap(loss.value, (None, 0))(data, loss.target_value_network_params), values)
    values.sum().backward()
    for listed in (params.flatten_keys().values(), params.values(True, True)):
        assert set(map(id, listed)) == set(map(id, loss.parameters()))
    assert [p.grad is not None for p in loss.parameters()] == [True] * 12


def test_shared_trunk_stays_shared_and_untouched():
    trunk = nn.Linear(3, 4)
    weight = trunk.weight.clone()
    network = ValueOperator(nn.Sequential(trunk, nn.Linear(4, 1)))
    loss = Own(network, expand_dim=2, compare_against=trunk.parameters(), create_target_params=True)
    assert loss.value_network_1.module[0] is trunk
    assert loss.target_value_network_1.module[0] is loss.target_value_network.module[0]
    close(trunk.weight, weight)
    loss.value(random_steps(5), loss.value_network_params[1]).sum().backward()
    assert trunk.weight.grad is None
    trunk.weight.data += 1
    updater = SoftUpdate(loss, tau=0.5)
    trunk.weight.data += 1
    updater.step()
    close(loss.target_value_network.module[0].weight, weight + 1.5)


def test_list_of_members_is_used_as_given():
    members = [critic(), critic()]
    loss = pickle.loads(pickle.dumps(copy.deepcopy(Own(members))))
    close(loss.value_network_params[1]["module", "0", "weight"], members[1].module[0].weight)
    with pytest.raises(ValueError, match="3 members, but 2"):
        Own(members, expand_dim=3)


def test_keys_reach_the_estimator_in_either_order():
    loss = Own(critic())
    loss.set_keys(reward="pay")
    assert loss.value_estimator.tensor_keys.reward == "pay"
    loss.make_value_estimator(ValueEstimators.GAE, gamma=0.5).set_keys(
        reward=None, extra=("a", "b")
    )
    assert isinstance(loss.value_estimator, GAE)
    assert (loss.value_estimator.tensor_keys.reward, loss.tensor_keys.extra) == (
        "reward",
        ("a", "b"),
    )
    assert loss.value_estimator.value_network is loss.value_network
    assert Own(critic()).tensor_keys.extra == "extra"
    with pytest.raises(TypeError, match="extra must be a string"):
        loss.set_keys(extra=3)


def test_ready_estimator():
    loss, estimator = Own(critic()), TD1Estimator(gamma=0.5, value_network=None)
    assert loss.make_value_estimator(estimator).value_estimator is estimator
    with pytest.raises(TypeError, match="gamma"):
        loss.make_value_estimator(estimator, gamma=0.1)


def test_state_loads_whether_or_not_the_estimator_was_made():
    used, fresh = Own(critic()).make_value_estimator(gamma=0.5), Own(critic())
    used.load_state_dict(fresh.state_dict())
    fresh.load_state_dict(used.state_dict())
    assert fresh.value_estimator.gamma == used.value_estimator.gamma == 0.5


@pytest.mark.slow
def test_scheduling_a_coefficient_does_not_recompile():
    class Scaled(LossModule):
        def forward(self, data):
            return TensorDict(loss=self.scale * data["x"])

    loss = Scaled()
    loss.register_coeff_buffer("scale", 2.0)
    compiled, data = torch.compile(loss, fullgraph=True, backend="aot_eager"), TensorDict(x=[1.0])
    assert compiled(data)["loss"] == 2
    loss.scale = 3.0
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(data)["loss"] == 3
