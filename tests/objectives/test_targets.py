import pytest
import torch
from torch import nn

from tests.objectives.cases import call, gathered
from tests.steps import random_steps
from torchrl_modules_ref.modules import MLP
from torchrl_modules_ref.objectives import DQNLoss, HardUpdate, SoftUpdate

close = torch.testing.assert_close


def dqn(network=None, **options):
    return DQNLoss(network or nn.Linear(3, 4), action_space="categorical", **options)


def states(loss):
    return loss.value_network.state_dict(), loss.target_value_network.state_dict()


def test_updater_made_after_loading_keeps_the_targets():
    saved, resumed = dqn(), dqn()
    next(saved.parameters()).data += 1
    resumed.load_state_dict(saved.state_dict())
    SoftUpdate(resumed, tau=0.1)
    close(states(resumed), states(saved))


def test_updater_made_after_loading_only_the_network_syncs_the_target():
    loss = dqn()
    loss.value_network.load_state_dict(dqn().value_network.state_dict())
    SoftUpdate(loss, tau=0.1)
    close(*states(loss))


@pytest.mark.parametrize(
    "updater",
    [lambda x: SoftUpdate(x, eps=0), lambda x: HardUpdate(x, value_network_update_interval=1)],
)
def test_batch_statistics_follow(updater):
    norm = nn.BatchNorm1d(3)
    loss = dqn(nn.Sequential(norm, nn.Linear(3, 4)))
    update = updater(loss)
    norm(torch.randn(8, 3) + 5)
    update.step()
    close(*states(loss))
    assert norm.num_batches_tracked == 1


def test_target_follows_the_networks_training_mode():
    loss, data = dqn(nn.Sequential(nn.Dropout(), nn.Linear(3, 4))), random_steps(32)
    loss.value_network.eval()
    assert loss(data)["loss"] == loss(data)["loss"]


@pytest.mark.parametrize("first_use", ["loss", "target", "network", "load"])
def test_lazy_layers(first_use):
    def lazy():
        return dqn(nn.Sequential(nn.LazyBatchNorm1d(), MLP(None, 4, num_cells=[5])).eval()).eval()

    loss, data = lazy(), random_steps(8)
    updater = SoftUpdate(loss, tau=0.5)
    updater.step()
    if first_use == "load":
        other = lazy()
        other.value_network(data.copy())
        loss.load_state_dict(other.state_dict())
    else:
        {"loss": loss, "target": loss.target_value_network, "network": loss.value_network}[
            first_use
        ](data.copy())
    loss(data)["loss"].backward()
    close(*states(loss))
    last = list(loss.parameters())[-1]
    last.data += 2
    updater.step()
    close(list(loss.target_value_network.buffers())[-1], last - 1)


def test_recurrent_target_uses_the_updated_weights():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 4, batch_first=True)

        def forward(self, x):
            return self.lstm(x)[0]

    loss, data = dqn(Recurrent()).double(), random_steps(2, 5).apply(torch.Tensor.double)
    updater = SoftUpdate(loss, tau=1)
    next(loss.parameters()).data += 1
    updater.step()
    close(
        *(
            net(data.copy())["action_value"]
            for net in (loss.value_network, loss.target_value_network)
        )
    )


def test_hard_update_resumes_its_count():
    loss = dqn()
    first, second = (HardUpdate(loss, value_network_update_interval=2) for _ in range(2))
    first.step()
    second.load_state_dict(first.state_dict())
    next(loss.parameters()).data += 1
    second.step()
    close(*states(loss))
    with pytest.raises(KeyError, match="counter"):
        second.load_state_dict({"initialized": True})


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: SoftUpdate(dqn()), ValueError, "exactly one of tau and eps"),
        (lambda: SoftUpdate(dqn(), tau=0.1, eps=0.9), ValueError, "exactly one"),
        (lambda: SoftUpdate(dqn(), tau=2), ValueError, "tau must lie"),
        (
            lambda: HardUpdate(dqn(), value_network_update_interval=0),
            ValueError,
            "positive integer",
        ),
        (lambda: HardUpdate(dqn(delay_value=False)), RuntimeError, "delay_value=True"),
        (lambda: HardUpdate(nn.Linear(1, 1)), TypeError, "LossModule"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("dtype", "tau"), [(torch.bfloat16, 0.001), (torch.float16, 0.0002), (torch.float32, 1e-8)]
)
def test_an_update_too_small_for_the_dtype_adds_up(dtype, tau):
    def build():
        nn.init.ones_((network := nn.Linear(3, 4, bias=False)).weight)
        updater = SoftUpdate(loss := dqn(network).to(dtype), tau=tau)
        network.weight.data += 1
        return loss, updater

    loss, updater = build()
    for _ in range(100):
        updater.step()
    resumed, second = build()
    resumed.load_state_dict(loss.state_dict())
    second.load_state_dict(updater.state_dict())
    for _ in range(100):
        updater.step()
        second.step()
    weight, other = (next(x.target_value_network.buffers()) for x in (loss, resumed))
    assert weight.equal(other)
    assert (weight > 1).all()
    close(
        weight, torch.full_like(weight, 2 - (1 - tau) ** 200), rtol=torch.finfo(dtype).eps, atol=0
    )


@pytest.mark.parametrize("name", ["DQNLoss", "SACLoss"])
@pytest.mark.parametrize(
    "write",
    [
        lambda target, new: target.update(new),
        lambda target, new: target.update_(new),
        lambda target, new: target.data.copy_(new),
        lambda target, new: [target.set(key, x) for key, x in new.items(True, True)],
        lambda target, new: target.lerp_(new, 1.0),
    ],
)
def test_a_write_to_the_target_params_counts(name, write):
    case, network = gathered()[name], "value_network" if name == "DQNLoss" else "qvalue_network"
    loss, expected, steps = case.build(), case.build(), case.steps(6)
    updater = SoftUpdate(expected, tau=1.0)
    for weight in (*loss.parameters(), *expected.parameters()):
        weight.data += 0.5
    updater.step()
    write(getattr(loss, f"target_{network}_params"), getattr(loss, f"{network}_params").data)
    close(call(loss, steps).to_dict(), call(expected, steps).to_dict())
    for weight in loss.parameters():  # the target took the values, and not the tensors
        weight.data += 0.5
    close(*(getattr(x, f"target_{network}_params").to_dict() for x in (loss, expected)))
