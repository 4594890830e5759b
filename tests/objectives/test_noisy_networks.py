"""When noisy layers draw: in acting, in off-policy losses, in their targets, and on policy."""

import copy
import pickle

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from tests.objectives.acting import collected, gaussian, gym, rollout, scored, train
from tests.objectives.networks import continuous_steps
from torchrl_modules_ref import modules
from torchrl_modules_ref.collectors import MultiSyncCollector
from torchrl_modules_ref.envs import set_exploration_type
from torchrl_modules_ref.modules import NoisyLinear, reset_noise
from torchrl_modules_ref.objectives import ClipPPOLoss, DQNLoss, HardUpdate, SACLoss, SoftUpdate


def noisy(inputs=3, outputs=2):
    return NoisyLinear(inputs, outputs, std_init=1.0)


class Uniform(NoisyLinear):
    def reset_noise(self):
        self.weight_epsilon.uniform_(1, 2)
        self.bias_epsilon.zero_()


@set_exploration_type("random")
def explored(network, count, width=3):
    return torch.stack([network(torch.ones(width)) for _ in range(count)]).detach()


def test_each_action_has_its_own_noise_until_the_program_draws():
    layer = noisy(1, 1)
    # Var(f(u) f(v) + f(u)) = E|u| (E|v| + 1), and E|u| = 0.798.
    assert explored(layer, 2000, 1).var() == pytest.approx(0.798 * 1.798, rel=0.15)
    episodes = torch.stack([explored(layer.apply(reset_noise), 3, 1) for _ in range(2)])
    assert len(episodes.unique()) == 2


def test_a_subclass_draws_its_own_kind_of_noise():
    layer = Uniform(1, 1, std_init=1.0)
    noise = explored(layer, 50, 1) - (layer.weight_mu + layer.bias_mu).detach()
    assert len(noise.unique()) == 50
    assert 1 <= noise.min() < noise.max() <= 2


def test_a_layer_that_was_pickled_without_a_schedule():
    del (layer := noisy()).schedule
    assert len(explored(pickle.loads(pickle.dumps(layer)), 3).unique()) == 6


def outputs_in_two_calls(loss, layer, steps):
    found = []
    layer.register_forward_hook(lambda _, x, y: found.append(y.detach().flatten()[0].item()))
    for _ in range(2):
        loss.total(loss(steps.clone())).backward()
    assert layer.weight_sigma.grad.any()
    return found


def unchanging():
    steps = continuous_steps(4).set("observation", torch.ones(4, 3))
    return steps.set(("next", "observation"), torch.ones(4, 3))


@pytest.mark.parametrize("by_hand", [False, True])
def test_double_dqn_draws_three_times_for_each_batch(by_hand):
    layer = noisy().apply(reset_noise) if by_hand else noisy()
    loss = DQNLoss(layer, action_space="categorical", double_dqn=True)
    kept = layer.weight_epsilon.clone()
    found = outputs_in_two_calls(loss, layer, unchanging().set("action", torch.arange(4) % 2))
    assert len(set(found)) == len(found) == 6
    assert layer.weight_epsilon.equal(kept)


def test_an_off_policy_actor_draws_in_each_call():
    critic = modules.ValueOperator(modules.MLP(5, 1, depth=0), ["observation", "action"])
    loss = SACLoss(gaussian(layer=(layer := noisy(3, 4))), critic)
    found = outputs_in_two_calls(loss, layer, unchanging())
    assert len(set(found)) == len(found) == 4


class Own(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("weight_epsilon", torch.randn_like(self.weight))

    def reset_noise(self):
        self.weight_epsilon.normal_()


@pytest.mark.parametrize(("kind", "deviation"), [(NoisyLinear, 0.8), (Own, 1.0)])
@pytest.mark.parametrize("soft", [False, True])
def test_a_target_has_whole_noise_of_its_own(kind, deviation, soft):
    loss = DQNLoss(layer := kind(64, 64), action_space="categorical")
    updater = (
        SoftUpdate(loss, tau=0.1) if soft else HardUpdate(loss, value_network_update_interval=1)
    )
    for _ in range(50):
        layer.apply(reset_noise)
        updater.step()
    (noise,) = (x for k, x in loss.target_value_network.named_buffers() if "weight_eps" in k)
    assert noise.std() == pytest.approx(deviation, rel=0.2)
    assert not noise.equal(layer.weight_epsilon)


WAYS = {
    "collector": lambda actor: collected(gym(), actor),
    "rollout": lambda actor: rollout(gym(), actor, mode="random"),
}


@pytest.mark.parametrize("collect", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("delay_actor", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_ppo_scores_each_batch_with_the_noise_that_acted(collect, delay_actor, training):
    actor, draws = gaussian(layer=(layer := noisy())).train(training), set()
    loss = ClipPPOLoss(actor, clip_epsilon=1e-3, delay_actor=delay_actor)
    for _ in range(3):
        outs = train(loss, collect(actor), torch.optim.SGD(loss.parameters(), 0), epochs=2)
        assert [out["clip_fraction"] for out in outs] == [0] * 4
        assert_close(outs[-1]["max_ratio"], torch.tensor(1.0), atol=1e-3, rtol=0)
        draws.add(layer.weight_epsilon.sum().item())
    assert len(draws) == 3
    assert layer.weight_sigma.grad.any()


def agents(shared):
    network = modules.MultiAgentMLP(
        3, 2, 2, centralized=False, share_params=shared, depth=0, layer_class=NoisyLinear
    )
    return gaussian(layer=network)


def mapped():
    network = modules.VmapModule(gaussian(layer=noisy())[0])
    return modules.ProbabilisticActor(
        network,
        ["loc", "scale"],
        distribution_class=modules.IndependentNormal,
        return_log_prob=True,
    )


@pytest.mark.parametrize("make", [lambda: agents(False), lambda: agents(True), mapped])
def test_policies_that_run_under_vmap(make):
    loss, means = ClipPPOLoss(actor := make(), clip_epsilon=1e-3), set()
    for _ in range(3):
        with torch.no_grad(), set_exploration_type("random"):
            steps = actor(TensorDict(observation=torch.ones(4, 2, 3), batch_size=[4]))
        assert loss(steps.set("advantage", torch.ones(4, 2, 1)))["clip_fraction"] == 0
        means.add(steps["loc"].sum().item())
    assert len(means) == 3


def test_a_copy_of_a_trained_actor_acts_on_the_noise_that_it_was_given():
    ClipPPOLoss(actor := gaussian(layer=(layer := noisy())))(collected(gym(), actor))
    collected(gym(), other := copy.deepcopy(actor))
    assert other[0].module[0].weight_epsilon.equal(layer.weight_epsilon)


@pytest.mark.slow
def test_workers_act_on_the_noise_that_the_loss_will_use():
    actor, draws = gaussian(layer=(layer := noisy())), set()
    options = {"frames_per_batch": 32, "total_frames": 96}
    with MultiSyncCollector([gym, gym], actor, **options) as collector:
        loss = ClipPPOLoss(actor, clip_epsilon=1e-3)
        for steps in collector:
            assert loss(scored(steps))["clip_fraction"] == 0
            draws.add(layer.weight_epsilon.sum().item())
    assert len(draws) == 3


@pytest.mark.slow
@torch._dynamo.config.patch(error_on_recompile=True)
@pytest.mark.parametrize("on_policy", [False, True])
def test_a_compiled_loss_follows_the_same_schedule(on_policy):
    torch.compiler.reset()
    layer, found = noisy(), set()
    actor, steps = gaussian(layer=layer) if on_policy else None, unchanging()
    loss = ClipPPOLoss(actor) if on_policy else DQNLoss(layer, action_space="categorical")
    loss.targets_updated_by_hand = True
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        if on_policy:
            assert compiled(collected(gym(), actor))["kl_approx"].abs() < 1e-4
            found.add(layer.weight_epsilon.sum().item())
        else:
            found.add(compiled(steps.copy().set("action", torch.arange(4) % 2))["loss"].item())
    assert len(found) == 3
