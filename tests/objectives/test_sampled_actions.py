"""A loss refuses actions from which its actor could learn nothing."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from tests.objectives.acting import categorical, collected, gaussian, gym, rollout, scored
from tests.objectives.networks import continuous_steps
from tests.objectives.test_on_policy import composite_actor, composite_steps, every_loss
from torchrl_modules_ref import modules, objectives
from torchrl_modules_ref.data import Bounded
from torchrl_modules_ref.envs import DreamerEnv, set_exploration_type
from torchrl_modules_ref.objectives import A2CLoss, ClipPPOLoss

FIX = r"deterministic one.*Collector.*set_exploration_type\('random'\)"


def critic(width=3):
    return modules.ValueOperator(nn.Linear(width, 1))


@every_loss
def test_a_default_rollout_is_refused_until_the_fix_is_made(kind):
    loss, env = kind(actor := gaussian(), critic()), gym()
    for _ in range(2):
        with pytest.raises(ValueError, match=FIX):
            loss(rollout(env, actor, 5))
    loss.total(loss(rollout(env, actor, 5, "random"))).backward()
    assert next(actor.parameters()).grad[0].all()


@pytest.mark.parametrize(
    "kind", [modules.TanhNormal, modules.TruncatedNormal, modules.IndependentNormal]
)
@pytest.mark.parametrize("mode", [None, "deterministic"])
@pytest.mark.parametrize("dropped", [(), ("loc", "scale")])
def test_each_density_with_its_stored_parameters_or_without(kind, mode, dropped):
    loss = ClipPPOLoss(actor := gaussian(kind))
    steps = rollout(gym(), actor, 8, mode)
    with pytest.raises(ValueError, match=FIX):
        loss(steps.exclude(*dropped))


def test_short_discrete_batches_add_up_and_repeated_ones_do_not():
    loss = ClipPPOLoss(actor := categorical())
    steps = rollout(gym("CartPole-v1"), actor, 200)
    for _ in range(40):
        loss(steps[:4])
    with pytest.raises(ValueError, match=FIX):
        [loss(part) for part in steps.split(4)]


def test_padding_and_composite_actions():
    with torch.no_grad():
        steps = (actor := composite_actor())(composite_steps(40))
    steps["collector", "mask"] = torch.arange(40) < 30
    steps["action", "push"][30:] = 0
    with pytest.raises(ValueError, match=FIX):
        ClipPPOLoss(actor)(steps)


def sure_of_its_choice():
    actor = categorical()
    actor[0].module.bias.data = torch.tensor([20.0, 0.0])
    return actor, 4


def saturated():
    actor = gaussian(modules.TanhNormal)
    actor[0].module[0].weight.data.zero_()
    actor[0].module[0].bias.data = torch.tensor([30.0, 0.0])
    return actor, 3


@pytest.mark.parametrize("make", [sure_of_its_choice, saturated])
def test_samples_that_are_all_the_deterministic_action_pass(make):
    actor, width = make()
    with torch.no_grad(), set_exploration_type("random"):
        steps = scored(actor(TensorDict(observation=torch.randn(500, width), batch_size=[500])))
    assert len(steps["action"].float().round(decimals=4).unique(dim=0)) == 1
    state = torch.get_rng_state()
    assert ClipPPOLoss(actor, entropy_bonus=False)(steps)["loss_objective"].isfinite()
    assert torch.get_rng_state().equal(state)


def test_the_check_can_be_turned_off():
    loss = A2CLoss(actor := gaussian(), critic())
    loss.needs_sampled_actions = False
    loss(rollout(gym(), actor))["loss_objective"].backward()
    assert not next(actor.parameters()).grad[0].any()


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("cause", ["exploration module", "random frames", None])
def test_a_collectors_actions_must_be_those_that_the_actor_scored(cause, discrete):
    env, actor = (gym("CartPole-v1"), categorical()) if discrete else (gym(), gaussian())
    noise = modules.EGreedyModule if discrete else modules.AdditiveGaussianModule
    noisy = TensorDictSequential(actor, noise(env.action_spec))
    policy = noisy if cause == "exploration module" else actor
    steps = collected(env, policy, init_random_frames=32 * (cause == "random frames"))
    if cause is None:
        assert ClipPPOLoss(actor)(steps)["clip_fraction"] == 0
    else:
        with pytest.raises(ValueError, match="no exploration module after it, and no init_random"):
            ClipPPOLoss(actor)(steps)


class Rounded(nn.Linear):
    def forward(self, x):
        return (super().forward(x) > 0).float()


@pytest.mark.parametrize("name", ["DDPGLoss", "TD3Loss", "TD3BCLoss"])
def test_an_action_without_a_gradient_is_refused_if_the_actor_is_to_learn(name):
    actor = modules.Actor(Rounded(3, 2))
    q = modules.ValueOperator(modules.MLP(5, 1, depth=0), ["observation", "action"])
    options = {} if name == "DDPGLoss" else {"action_spec": Bounded(-1, 1, (2,))}
    loss, steps = getattr(objectives, name)(actor, q, **options), continuous_steps(4)
    with pytest.raises(ValueError, match=r"\['action'\] has no gradient"):
        loss(steps)
    actor.requires_grad_(False)
    assert loss.total(loss(steps)).requires_grad


def test_dreamer_refuses_an_action_without_a_gradient():
    step = TensorDictModule(lambda s, a: (s + a, a), ["state", "action"], ["state", "reward"])
    actor, value = (
        modules.Actor(Rounded(1, 1), ["state"]),
        modules.ValueOperator(torch.clone, ["state"]),
    )
    loss = objectives.DreamerActorLoss(actor, value, DreamerEnv(step, 1, 1))
    with pytest.raises(ValueError, match=r"\['action'\] has no gradient"):
        loss(TensorDict(state=[[1.0]], belief=[[0.0]], batch_size=[1]))
