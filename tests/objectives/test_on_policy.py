import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, set_composite_lp_aggregate
from torch import distributions, nn
from torch.testing import assert_close

from tests.objectives.cases import gradients, total
from tests.objectives.cases.on_policy import CASES, estimated, trajectories
from tests.objectives.networks import FixedNoise, Networks
from tests.parity.packages import OURS
from tests.steps import assert_same
from torchrl_modules_ref import modules
from torchrl_modules_ref.envs import set_exploration_type
from torchrl_modules_ref.objectives import (
    A2CLoss,
    ClipPPOLoss,
    KLPENPPOLoss,
    PPOLoss,
    ReinforceLoss,
    ValueEstimators,
)
from torchrl_modules_ref.objectives.value import GAE, VTrace

every_loss = pytest.mark.parametrize(
    "kind", [ReinforceLoss, A2CLoss, PPOLoss, ClipPPOLoss, KLPENPPOLoss]
)


def build(kind=ClipPPOLoss, distribution=FixedNoise, **options):
    torch.manual_seed(0)
    networks = Networks(OURS)
    return kind(networks.gaussian(distribution, return_log_prob=True), networks.value(), **options)


@torch.no_grad()
def act(actor, steps):
    with set_exploration_type("random"):
        return actor(steps)


def tabular():
    """An actor and a critic for two states and two actions, which start at zero."""
    logits, values = nn.Linear(2, 2, bias=False), nn.Linear(2, 1, bias=False)
    nn.init.zeros_(logits.weight), nn.init.zeros_(values.weight)
    actor = modules.ProbabilisticActor(
        modules.SafeModule(logits, ["observation"], ["logits"]),
        ["logits"],
        distribution_class=modules.OneHotCategorical,
        return_log_prob=True,
    )
    return actor, modules.ValueOperator(values)


def episodes(actor, count=64):
    """Action 0 pays 0.3 at once. Action 1, taken at both steps, pays 1 at the end."""
    steps = act(
        actor, TensorDict(observation=torch.eye(2).repeat(count, 1, 1), batch_size=[count, 2])
    )
    patient = steps["action"][..., 1].float()
    reward = torch.stack([0.3 * (1 - patient[:, 0]), patient.prod(-1)], -1)
    steps["next"] = {"observation": steps["observation"].flip(1), "reward": reward[..., None]}
    return steps.set(("next", "done"), steps["observation"][..., 1:].bool())


@every_loss
@pytest.mark.parametrize("gamma", [0.9, 0.0], ids=["learns", "a myopic control does not"])
def test_learns_to_wait_for_the_larger_reward(kind, gamma):
    actor, critic = tabular()
    loss = kind(actor, critic).make_value_estimator(gamma=gamma, lmbda=1.0)
    optimizer = torch.optim.Adam(loss.parameters(), 0.1, betas=(0.5, 0.99))
    for _ in range(30):
        steps = loss.value_estimator(episodes(actor, 256)).reshape(-1)
        for _ in range(2):
            optimizer.zero_grad()
            total(loss(steps)).backward()
            optimizer.step()
    start = TensorDict(observation=[1.0, 0.0])
    assert actor.get_dist(start).probs[1].item() == pytest.approx(float(gamma > 0), abs=0.15)
    assert critic(start)["state_value"].item() == pytest.approx(gamma or 0.3, abs=0.2)


@pytest.mark.parametrize("kind", [ClipPPOLoss, KLPENPPOLoss, PPOLoss])
def test_many_epochs_on_one_batch_stay_near_unless_unrestrained(kind):
    actor, _ = tabular()
    options = {"beta": 10.0} if kind is KLPENPPOLoss else {}  # which holds for the whole batch
    loss, steps = kind(actor, entropy_bonus=False, **options), episodes(actor, 256)
    steps["advantage"] = 2.0 * steps["action"][..., 1:] - 1
    optimizer = torch.optim.SGD(loss.parameters(), 0.1)
    for _ in range(100):
        optimizer.zero_grad()
        total(loss(steps)).backward()
        optimizer.step()
    share = actor.get_dist(steps.copy()).probs[0, 0, 1]
    assert share > 0.8 if kind is PPOLoss else 0.5 < share < 0.65


def test_vtrace_finds_the_value_of_a_policy_that_did_not_act():
    (actor, critic), (acting, _) = tabular(), tabular()
    next(actor.parameters()).data[1] = torch.tensor(4.0).log()  # waits 4 times in 5
    steps, shared = episodes(acting, 20_000), {"gamma": 1.0, "value_network": critic}
    vtrace = VTrace(actor_network=actor, rho_thresh=2, c_thresh=2, **shared)
    for estimator, value in (vtrace, 0.2 * 0.3 + 0.8 * 0.8), (GAE(lmbda=1, **shared), 0.4):
        assert estimator(steps.clone())["value_target"][:, 0].mean() == pytest.approx(
            value, abs=0.04
        )


@every_loss
@pytest.mark.parametrize("key", ["advantage", "action_log_prob", "value_target"])
def test_a_last_dimension_of_one_may_come_or_go(kind, key):
    steps = estimated(5)
    other = steps[key].squeeze(-1) if steps[key].ndim == 2 else steps[key][:, None]
    assert_same(build(kind)(steps.clone().set(key, other)), build(kind)(steps))


def test_a_column_of_log_probs_beside_a_row_of_advantages():
    network = modules.SafeModule(
        lambda s: (s[:, :1], 1 + 0 * s[:, :1]), ["observation"], ["m", "s"]
    )
    actor = modules.ProbabilisticActor(
        network, {"loc": "m", "scale": "s"}, distribution_class=distributions.Normal
    )
    steps = estimated(5).update({"action": torch.randn(5, 1), "advantage": torch.randn(5)})
    log_prob = distributions.Normal(steps["observation"][:, 0], 1).log_prob(steps["action"][:, 0])
    expected = -((log_prob - steps["action_log_prob"]).exp() * steps["advantage"]).mean()
    assert_close(PPOLoss(actor)(steps)["loss_objective"], expected)


@pytest.mark.parametrize(
    ("key", "shape"),
    [("advantage", 2), ("action_log_prob", 2), ("value_target", 5), ("action", 1)],
)
def test_shapes_that_would_broadcast_are_refused(key, shape):
    with pytest.raises(ValueError, match=rf"'{key}' has shape \[5, {shape}\]"):
        build()(estimated(5).set(key, torch.zeros(5, shape)))


def test_shuffled_rows_need_an_advantage():
    loss, steps = build(), trajectories(40).refine_names("time")
    steps["next", "observation"][:-1] = steps["observation"][1:]
    assert_same(loss(steps), loss(steps.unsqueeze(0)))
    shuffled = steps[torch.randperm(40)]
    with pytest.raises(ValueError, match="Run the estimator first"):
        loss(shuffled)
    loss.make_value_estimator(ValueEstimators.TD0)
    assert_same(loss(shuffled), loss(steps))


@pytest.mark.parametrize("estimator", ["GAE", "VTrace", "TDLambda"])
def test_the_estimator_inside_equals_one_outside_and_repeats_no_work(estimator):
    loss, steps, calls = build(), trajectories(4, 6), []
    loss.make_value_estimator(ValueEstimators[estimator])
    expected = loss(loss.value_estimator(steps.clone()))
    for name, layer in loss.named_modules():
        if isinstance(layer, modules.MLP):
            layer.register_forward_hook(lambda *_, name=name: calls.append(name.split("_")[0]))
    assert_same(out := loss(steps), expected)
    assert_close(gradients(total(out), loss), gradients(total(expected), loss))
    assert calls == ["actor", "critic", "critic"]  # the states, and the next states


def test_normalising_leaves_one_sample_as_it_is_and_padding_out():
    steps, loss = estimated(6), build(normalize_advantage=True)
    assert_same(loss(steps[:1]), build()(steps[:1]))
    padded = steps.clone().set(("collector", "mask"), torch.arange(6) < 4)
    assert_same(loss(padded), loss(steps[:4]))


def test_a_saturated_policy_starts_with_every_ratio_at_one():
    loss = build(distribution=modules.TanhNormal)
    [*loss.actor_network.parameters()][-1].data[:2] = 10
    out = loss(act(loss.actor_network, estimated(200)))
    assert (out["clip_fraction"], out["max_ratio"], out["mean_ratio"]) == (0, 1, 1)
    assert all(x.isfinite().all() for x in gradients(total(out), loss).values())


def test_a_clipped_ratio_that_overflows_does_no_harm():
    loss, steps = build(), estimated(4)
    steps["action_log_prob"][0], steps["advantage"][0] = -200, 1
    out = loss(steps)
    assert all(x.isfinite().all() for x in [out["ESS"], *gradients(total(out), loss).values()])


def test_the_penalty_uses_this_call_s_beta_and_beta_can_recover():
    loss, steps = build(KLPENPPOLoss, beta=3.0), estimated(5).set("advantage", torch.zeros(5, 1))
    new = loss.actor_network.get_dist(steps.copy())
    expected = 3 * distributions.kl_divergence(FixedNoise(steps["loc"], steps["scale"]), new).mean()
    assert_close(gradients(loss(steps)["loss_objective"], loss), gradients(expected, loss))
    loss.end_batch()
    assert loss.beta == 6
    loss.beta = 1e-45
    loss(act(loss.actor_network, steps))
    loss.end_batch()
    assert loss.beta == 1e-12


class NoClosedForm(distributions.Distribution):
    def __init__(self, logits):
        self.inner = distributions.Categorical(logits=logits)
        self.sample, self.log_prob = self.inner.sample, self.inner.log_prob
        super().__init__(self.inner.batch_shape, validate_args=False)


def test_monte_carlo_entropy_and_divergence_have_the_right_gradients():
    steps, results = estimated(1).update({"action": [1], "logits": [[1.0, -1.0]]}), []
    network = modules.SafeModule(nn.Linear(3, 2), ["observation"], ["logits"])
    for kind in (NoClosedForm, distributions.Categorical):
        actor = modules.ProbabilisticActor(network, ["logits"], distribution_class=kind)
        loss = KLPENPPOLoss(actor, entropy_coeff=1, samples_mc_entropy=10**5, samples_mc_kl=10**5)
        out = loss(steps)
        results.append(
            [(out[k], gradients(out[k], loss)) for k in ("loss_entropy", "loss_objective")]
        )
    assert_close(*results, atol=0.02, rtol=0)


class Heads(nn.Linear):
    def forward(self, observation):
        loc, scale, logits = super().forward(observation).split([2, 2, 3], -1)
        return loc, scale.exp(), logits


def composite_actor(package=OURS):
    torch.manual_seed(0)
    keys = [("params", "push", "loc"), ("params", "push", "scale"), ("params", "gear", "logits")]
    return package.ProbabilisticActor(
        package.SafeModule(Heads(3, 7), ["observation"], keys),
        ["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={
            "distribution_map": {"push": FixedNoise, "gear": distributions.Categorical},
            "name_map": {"push": ("action", "push"), "gear": ("action", "gear")},
        },
        return_log_prob=True,
    )


def composite_steps(*batch):
    steps = act(composite_actor(), estimated(*batch).exclude("action", "action_log_prob"))
    return steps.set("observation", steps["observation"] + 0.2 * torch.randn(*batch, 3))


@every_loss
@pytest.mark.parametrize("aggregate", [False, True])
def test_a_composite_s_heads_add_up(kind, aggregate):
    steps = composite_steps(5)
    new, old = composite_actor().get_dist(steps.copy()), composite_actor()[-1].get_dist(steps)
    log_prob = sum(head.log_prob(steps[key]) for key, head in new.dists.items())
    acted = sum(head.log_prob(steps[key]) for key, head in old.dists.items())
    kl = sum(map(distributions.kl_divergence, old.dists.values(), new.dists.values()))
    ratio, advantage = (log_prob - acted).exp(), steps["advantage"].squeeze(-1)
    expected = {
        PPOLoss: ratio * advantage,
        ClipPPOLoss: torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage),
        KLPENPPOLoss: ratio * advantage - kl,
    }.get(kind, log_prob * advantage)
    with set_composite_lp_aggregate(aggregate):
        loss = kind(composite_actor(), Networks(OURS).value(), reduction="none")
        out = loss(steps.set(loss.tensor_keys.sample_log_prob, acted) if aggregate else steps)
    assert set(out.keys()) == set(loss.out_keys)
    assert_close(out[loss.out_keys[0]], -expected)


def test_each_head_s_entropy_is_reported_and_its_coefficient_can_be_scheduled():
    loss = PPOLoss(composite_actor(), entropy_coeff={("action", "push"): 1, ("action", "gear"): 2})
    loss.entropy_coeff_action_push = 0.5
    out = loss(composite_steps(5))
    each = out["composite_entropy", "action"]
    assert_close(out["loss_entropy"], -0.5 * each["push_entropy"] - 2 * each["gear_entropy"])


@pytest.mark.parametrize("stored", [False, True])
def test_agents_under_nested_keys_are_separate_samples(stored):
    flat, inputs = build(normalize_advantage=True, reduction="none"), [("agents", "observation")]
    network, keys = flat.actor_network[0].module, [("agents", "loc"), ("agents", "scale")]
    loss = ClipPPOLoss(
        modules.ProbabilisticActor(
            modules.SafeModule(network, inputs, keys),
            {"loc": keys[0], "scale": keys[1]},
            [("agents", "action")],
            distribution_class=FixedNoise,
            return_log_prob=True,
        ),
        modules.ValueOperator(flat.critic_network.module, inputs, [("agents", "value")]),
        normalize_advantage=True,
        normalize_advantage_exclude_dims=(-2,),
        reduction="none",
    )
    loss.set_keys(**{role: ("agents", role) for role in ("value", "reward", "done", "terminated")})
    each = trajectories(4, 6, 3)
    steps = TensorDict(
        agents=each.exclude("next"), next={"agents": each["next"]}, batch_size=[4, 6]
    )
    out = loss(loss.value_estimator(steps) if stored else steps)
    for agent in range(3):
        expected = flat(each[..., agent])
        for term in ("loss_objective", "loss_critic", "loss_entropy"):
            assert_close(out[term][..., agent], expected[term])


@pytest.mark.parametrize("estimator", ["GAE", "VTrace"])
def test_a_recurrent_trunk_replays_what_it_did_step_by_step(estimator):
    memory = modules.GRUModule(3, 3, in_key="observation", out_key="hidden")
    heads = Networks(OURS)
    heads.source = "hidden"
    both = modules.ActorValueOperator(memory, heads.gaussian(return_log_prob=True), heads.value())
    steps, rows, state = trajectories(4, 6), [], torch.zeros(4, 1, 3)
    steps["is_init"] = steps["next", "done"].roll(1, 1)
    for step in steps.unbind(1):
        rows.append(act(both, step.clone().set("recurrent_state", state)))
        state = rows[-1]["next", "recurrent_state"]
    loss = ClipPPOLoss(both.get_policy_operator(), both.get_value_operator(), clip_value=1e-4)
    loss.make_value_estimator(ValueEstimators[estimator])
    out = loss(steps := torch.stack(rows, 1).exclude("hidden"))
    assert_close(out["max_ratio"], torch.tensor(1.0))
    assert out["value_clip_fraction"] == 0
    assert_same(out, loss(loss.value_estimator(steps)))
    assert all(x.any() for x in gradients(total(out), loss).values())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ClipPPOLoss, {"clip_epsilon": -0.1}),
        (ClipPPOLoss, {"clip_epsilon": (0.1, 0.2), "clip_value": True}),
        (PPOLoss, {"clip_value": True}),
        (PPOLoss, {"max_importance_ratio": 0}),
        (PPOLoss, {"entropy_coeff": {"gear": 1}}),
        (A2CLoss, {"samples_mc_entropy": 0}),
        (KLPENPPOLoss, {"decrement": 2}),
    ],
)
def test_bad_arguments(kind, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        build(kind, **options)


def test_a_stored_value_cannot_stand_in_for_the_critic_s():
    loss = CASES["ClipPPOLoss"].build()
    loss.set_keys(value="state_value")
    with pytest.raises(KeyError, match="set_keys"):
        loss(estimated(5).set("state_value", torch.zeros(5, 1)))


def test_without_a_critic_the_advantage_must_be_there():
    with pytest.raises(KeyError, match=r"'advantage'.*critic_network"):
        PPOLoss(build().actor_network)(trajectories(4, 6))
