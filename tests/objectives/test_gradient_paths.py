"""A gradient goes where it would in plain torch, and never into the history of a rollout."""

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.objectives.cases import call, gradients
from tests.objectives.networks import Networks, continuous_steps, trunk_of
from tests.objectives.test_contract import cases
from tests.parity.packages import OURS as rl
from torchrl_modules_ref.objectives.toolkit import Step

with_trunk = cases(lambda case: case.has_trunk)


def backward(loss, steps):
    loss.zero_grad()
    loss.total(call(loss, steps)).backward()
    return {name: x.grad for name, x in loss.named_parameters() if x.grad is not None}


@with_trunk
def test_a_gradient_hook_on_a_trunk_fires_once(case):
    loss, steps, fired = case.build(trunk=True), case.steps(4, 6), []
    trunk_of(loss).weight.register_hook(fired.append)
    backward(loss, steps)
    assert_close(fired, [trunk_of(loss).weight.grad])


class Checkpointed(nn.Module):
    def __init__(self, layer, reentrant):
        super().__init__()
        self.layer, self.reentrant = layer, reentrant

    def forward(self, x):
        if self.reentrant is None:
            return self.layer(x)
        return checkpoint(self.layer, x.detach().requires_grad_(), use_reentrant=self.reentrant)


@with_trunk
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_trunk_under_a_checkpoint(case, reentrant):
    def found(reentrant):
        torch.manual_seed(0)
        networks = Networks(rl, trunk=True)
        networks.trunk.module = Checkpointed(networks.trunk.module, reentrant)
        return backward(case.make(networks), steps)

    steps = case.steps(4, 6)
    assert_close(found(reentrant), found(None))


@with_trunk
def test_a_loss_inside_another_sees_the_trunk_as_it_is_now(case):
    class Outer(rl.LossModule):
        def forward(self, steps):
            call(inner, steps)
            trunk_of(inner).bias.data += 1
            return call(inner, steps)

    inner, alone, steps = case.build(trunk=True), case.build(trunk=True), case.steps(4, 6)
    trunk_of(alone).bias.data += 1
    assert_close(Outer()(steps).to_dict(), call(alone, steps).to_dict())


@pytest.mark.parametrize("kind", [rl.ClipPPOLoss, rl.KLPENPPOLoss, rl.A2CLoss, rl.ReinforceLoss])
def test_a_value_head_trains_the_trunk_as_the_whole_operator_does(kind):
    networks = Networks(rl)
    trunk = rl.SafeModule(nn.Linear(3, 3), ["observation"], ["hidden"])
    networks.source = "hidden"
    model = rl.ActorValueOperator(trunk, networks.gaussian(return_log_prob=True), networks.value())
    with torch.no_grad(), rl.set_exploration_type("random"):
        steps = model(continuous_steps(4, 6))
    trunk.module.bias.data += 1  # so the stored features are stale
    found = [
        call(kind(model.get_policy_operator(), critic), steps)
        for critic in (model.get_value_head(), model.get_value_operator())
    ]
    term = "loss_value" if kind is rl.ReinforceLoss else "loss_critic"
    head, whole = (gradients(out[term], model) for out in found)
    assert_close(found[0].to_dict(), found[1].to_dict())
    assert_close(head, whole)
    assert len(gradients(found[0][term], trunk)) == 2


@cases(lambda case: case.steps(2, 3).get("action", torch.tensor(0)).is_floating_point())
def test_a_stored_action_passes_no_gradient_to_the_policy_that_drew_it(case):
    loss, steps, acting = case.build(), case.steps(4, 6), nn.Parameter(torch.ones(()))
    for key in {"action", "action_log_prob", "loc", "scale"} & set(steps.keys()):
        steps[key] = acting * steps[key]
    backward(loss, steps)
    assert acting.grad is None


def test_a_rollout_outside_no_grad_is_only_data():
    """Pendulum is differentiable, so each observation has the earlier actions in its history."""
    actor, critic = rl.Actor(nn.Linear(1, 1), ["th"]), rl.MLP(2, 1, num_cells=[4])
    loss = rl.DDPGLoss(actor, rl.ValueOperator(critic, ["th", "action"]))
    actor.module.register_forward_pre_hook(lambda _, x: x[0].reshape(*x[0].shape, 1))
    critic.register_forward_pre_hook(lambda _, x: (x[0].unsqueeze(-1), x[1]))
    steps = rl.PendulumEnv().rollout(6, actor)
    assert steps["th"].requires_grad
    assert_close(backward(loss, steps), backward(loss, steps.detach()))


def test_a_stored_memory_is_only_data():
    gru = rl.GRUModule(3, 3, in_key="observation", out_key="hidden")
    head = rl.QValueActor(nn.Linear(3, 4), in_keys=["hidden"], action_space="categorical")
    loss = rl.DQNLoss(TensorDictSequential(gru, head), action_space="categorical")
    steps, acting = continuous_steps(2, 3), nn.Parameter(torch.ones(2, 3, 1, 3))
    steps["action"], steps["is_init"] = torch.zeros(2, 3).long(), torch.zeros(2, 3, 1).bool()
    steps["recurrent_state"] = 2 * acting
    assert backward(loss, steps)
    assert acting.grad is None


def test_an_encoder_may_run_before_the_loss_unless_the_actions_came_from_it_too():
    networks, encoder, steps = Networks(rl), nn.Linear(3, 3), continuous_steps(6)
    loss, raw = rl.SACLoss(networks.gaussian(), networks.critic()), steps["observation"]
    backward(loss, steps.set("observation", encoder(raw)))
    assert encoder.weight.grad.any()
    acting = nn.Parameter(torch.ones(()))
    steps.update({"observation": encoder(acting * raw), "action": acting * steps["action"]})
    with pytest.raises(ValueError, match=r"Collect under torch\.no_grad\(\)"):
        Step(loss, steps)
