import copy
import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, TensorDictSequential
from torch import nn
from torch.testing import assert_close

from tests.objectives.cases import call, gathered, gradients, total
from tests.objectives.cases.offline import CASES
from tests.objectives.networks import FixedNoise, Networks, continuous_steps, trunk_of
from tests.parity.packages import OURS as P
from tests.steps import assert_same, random_steps

N = Networks(P)
each_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def spy(module):
    """Records the inputs of each call that runs on this module's weights."""

    def is_live(layer):
        return [x.data_ptr() for x in layer.parameters()] == addresses

    calls, addresses = [], [x.data_ptr() for x in module.parameters()]
    # The module's twins take its hooks over.
    module.register_forward_hook(lambda layer, x, _: calls.append(x) if is_live(layer) else None)
    return calls


def run(network, data, key):
    return network(data.copy())[key]


def target(steps, next_value, gamma=0.99):
    return steps["next", "reward"] + gamma * ~steps["next", "terminated"] * next_value


@each_case
def test_each_part_alone_gives_its_term(case):
    loss, steps = case.build(), case.steps(5)
    out = call(loss, steps)
    names = {"loss_qvalue": ("q_loss", "qvalue_loss", "value_loss")}
    for term in set(case.reaches) - {"loss_alpha", "loss_alpha_prime"}:
        name = next(n for n in names.get(term, [f"{term[5:]}_loss"]) if hasattr(loss, n))
        torch.manual_seed(3)
        alone, _ = getattr(loss, name)(steps.clone())
        assert_close((alone, gradients(alone, loss)), (out[term], gradients(out[term], loss)))


def test_a_subclass_that_changes_the_batch_gets_no_stale_result():
    class Twice(P.IQLLoss):
        def forward(self, data):
            first, _ = self.actor_loss(data)
            return first, self.actor_loss(data.set("action", -data["action"]))[0]

    loss, steps = Twice(N.gaussian(), N.critic(), N.value()), continuous_steps(5)
    first, second = loss(steps)
    assert first != second == loss.actor_loss(steps)[0]


@pytest.mark.parametrize("backup", [False, True])
@pytest.mark.parametrize("kind", ["trunk", "overwritten", "memory before", "memory after"])
def test_cql_with_a_critic_in_parts_equals_the_whole(kind, backup):
    def layer(inputs, keys):
        return P.SafeModule(N.mlp(inputs, 3), keys, ["hidden"])

    memory = P.GRUModule(3, 3, in_key="hidden", out_key="memory")
    head = P.ValueOperator(N.mlp(5, 1), ["memory" if "memory" in kind else "hidden", "action"])
    links = {
        "trunk": [layer(3, ["observation"])],
        "overwritten": [layer(3, ["observation"]), layer(5, ["hidden", "action"])],
        "memory before": [layer(3, ["observation"]), memory],
        "memory after": [layer(5, ["observation", "action"]), memory],
    }[kind]
    critic = TensorDictSequential(*links, head)
    loss = P.CQLLoss(N.gaussian(), critic, num_random=2, max_q_backup=backup)
    whole, steps = copy.deepcopy(loss), continuous_steps(2, 4)
    for name, network in whole.named_children():
        if "qvalue" in name:
            spy(network)  # a network with a hook is never taken apart
    steps["is_init"] = steps["next", "done"].roll(1, 1)
    calls = spy(links[0].module)
    out, expected = call(loss, steps), call(whole, steps)
    assert_same(out, expected)
    assert_close(gradients(total(out), loss), gradients(total(expected), whole))
    if kind in ("trunk", "memory before"):
        assert {x[0].shape for x in calls} == {(2, 4, 3)}


def test_cql_runs_the_actor_once_for_each_state_and_keeps_one_batch_dimension():
    loss = CASES["CQLLoss"].build()
    acted, valued = spy(loss.actor_network.module[0].module), spy(loss.qvalue_network.module)
    loss(continuous_steps(5))
    assert [x[0].shape for x in acted] == [(5, 3)] * 2
    assert sorted(x[1].shape for x in valued) == [(5, 2), (5, 2), (45, 2)]


@pytest.mark.parametrize("batch", [(), (7,)])
def test_cql_draws_uniformly_within_the_spec(batch):
    low, high = torch.tensor([2.0, -10.0]), torch.tensor([3.0, 10.0])
    spec = P.Bounded(low, high).expand(*batch, 2)
    loss = CASES["CQLLoss"].build(action_spec=spec, num_random=200)
    steps, calls = continuous_steps(1), spy(loss.qvalue_network.module)
    loss.cql_loss(steps)
    drawn = calls[-1][1]
    assert_close(
        ((drawn[400:] - low) / (high - low)).aminmax(dim=0)[:],
        (0 * low, 1 + 0 * low),
        atol=0.03,
        rtol=0,
    )
    log_q = [
        loss.actor_network.get_dist(x.copy()).log_prob(a)
        for x, a in [(steps, drawn[:200]), (steps["next"], drawn[200:400])]
    ]
    log_q = torch.cat([*log_q, torch.full((200,), -math.log(20))])
    q = loss.qvalue_network.module
    soft_maximum = (q(steps["observation"].expand(600, 3), drawn)[:, 0] - log_q).logsumexp(0)
    assert_close(steps["cql_q1_loss"], soft_maximum - q(steps["observation"], steps["action"])[0])


@pytest.mark.parametrize("backup", [False, True])
def test_cql_backs_up_from_the_target_actor_and_the_best_of_its_draws(backup):
    class Spread(FixedNoise):
        def rsample(self, sample_shape=()):
            return torch.stack([self.mean, -self.mean]) if sample_shape else self.mean

    options = {"delay_actor": True, "max_q_backup": backup, "num_random": 2}
    loss, steps = P.CQLLoss(N.gaussian(Spread), N.critic(), **options), continuous_steps(9)
    action = run(loss.actor_network, steps["next"], "loc")
    for weight in loss.actor_network.parameters():
        weight.data += 1
    critics = [loss.qvalue_network.module, loss.qvalue_network_1.module]
    later = [[q(steps["next", "observation"], a) for a in (action, -action)] for q in critics]
    y = target(steps, torch.minimum(*(torch.maximum(*x) if backup else x[0] for x in later)))
    errors = torch.stack([q(steps["observation"], steps["action"]) - y for q in critics])
    assert_close(loss.q_loss(steps)[1]["td_error"], errors.square().squeeze(-1))


def test_the_multiplier_sees_the_weighted_gap_and_can_leave_its_bound():
    loss, steps = CASES["CQLLoss Lagrangian"].build(), continuous_steps(5)
    loss.log_alpha_prime.data.fill_(100)
    out = loss(steps.set("priority_weight", weight := torch.rand(5)))
    excess = (steps["cql_q1_loss"] + steps["cql_q2_loss"]) / 2 - 1.5
    expected = 1e6 * (weight * excess).sum() / weight.sum()
    assert_close(out["loss_cql"], 2 * expected)
    assert_close(gradients(out["loss_alpha_prime"], loss)["log_alpha_prime"], -expected)


def test_discrete_cql_bootstraps_from_its_target_network():
    loss, steps = CASES["DiscreteCQLLoss"].build(), random_steps(4, 6)
    y = target(steps, run(loss.value_network, steps["next"], "chosen_action_value"))
    for weight in loss.parameters():
        weight.data += 1
    q = run(loss.value_network, steps, "action_value").gather(-1, steps["action"][..., None])
    out, error = loss(steps), (q - y).square()
    assert_close((out["loss_qvalue"], out["target_value"]), (error.mean() / 2, y.mean()))
    assert_close((steps["td_error"], out["td_error"]), (error, error.mean().view(1)))


def test_discrete_cql_with_masks_and_several_choices():
    spec = P.MultiOneHot([2, 3])
    actor = P.QValueActor(nn.Identity(), spec=spec, action_mask_key="legal")
    state = {"observation": [[1.0, 2, 3, 4, 50]], "legal": [[True] * 4 + [False]]}
    later = state | {"reward": [[0.0]], "done": [[False]]}
    out = P.DiscreteCQLLoss(actor)(
        TensorDict(state | {"action": [[1, 0, 0, 1, 0]], "next": later}, 1)
    )
    assert out["loss_cql"].item() == pytest.approx(2 * math.log(1 + math.e) + 1 + 3 - 5)
    assert (out["pred_value"].item(), out["target_value"].item()) == pytest.approx((2.5, 5.94))


@pytest.mark.parametrize("name", ["IQLLoss", "DiscreteIQLLoss"])
def test_iql_discounts_n_steps(name):
    loss, steps = CASES[name].build(), CASES[name].steps(5)
    later = loss(steps.clone().set("steps_to_next_obs", torch.full((5,), 3)))
    assert_same(later, loss.make_value_estimator(gamma=0.99**3)(steps))


def test_discrete_iql_with_either_encoding():
    loss, steps = CASES["DiscreteIQLLoss"].build(action_space=None), random_steps(4, 4)
    expected = loss(steps)
    loss.actor_network.module[-1].distribution_class = P.OneHotCategorical
    assert_same(loss(steps.set("action", torch.eye(4).long()[steps["action"]])), expected)


def build(name, actor, critic, value):
    return P.CQLLoss(actor, critic) if name == "CQL" else P.IQLLoss(actor, critic, value)


@pytest.mark.parametrize("name", ["CQL", "IQL"])
def test_agents_in_a_group_count_as_separate_samples(name):
    actor, critic, value = N.gaussian(), N.critic(), N.value()
    flat, steps = build(name, actor, [critic] * 2, value), continuous_steps(5, 3)
    seen, action = ("agents", "observation"), ("agents", "action")
    module = P.SafeModule(actor.module[0].module, [seen], ["loc", "scale"])
    nested = build(
        name,
        P.ProbabilisticActor(module, ["loc", "scale"], [action], distribution_class=FixedNoise),
        [P.ValueOperator(critic.module, [seen, action], ["state_action_value"])] * 2,
        P.ValueOperator(value.module, [seen]),
    )
    nested.set_keys(action=action, **{k: ("agents", k) for k in ("reward", "done", "terminated")})
    grouped = TensorDict(agents=steps.exclude("next"), next={"agents": steps["next"]}, batch_size=5)
    out, expected = call(nested, grouped), call(flat, steps)
    if name == "CQL":  # the uniform draws come in another order
        assert_close(out.pop("loss_cql"), expected.pop("loss_cql"), rtol=0.01, atol=0)
        assert nested.target_entropy == -2
    assert_same(out, expected)


@pytest.mark.parametrize("name", ["CQL", "IQL"])
def test_a_composite_action_equals_the_joined_one(name):
    actor, critic, value = N.gaussian(), N.critic(), N.value()
    joined, steps = build(name, actor, [critic] * 2, value), continuous_steps(20)
    params = [("params", part, key) for key in ("loc", "scale") for part in "ab"]
    split = P.SafeModule(
        lambda *xs: tuple(y for x in xs for y in x.split(1, -1)), ["loc", "scale"], params
    )
    parted = P.ProbabilisticActor(
        TensorDictSequential(actor.module[0], split),
        ["params"],
        ["a", "b"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": dict.fromkeys("ab", FixedNoise)},
    )
    loss = build(
        name,
        parted,
        [P.ValueOperator(critic.module, ["observation", "a", "b"], ["state_action_value"])] * 2,
        value,
    )
    loss.set_keys(action=["a", "b"])
    parts = dict(zip("ab", steps["action"].split(1, -1), strict=True))
    out, expected = call(loss, steps.exclude("action").update(parts)), call(joined, steps)
    if name == "CQL":
        assert_close(out.pop("loss_cql"), expected.pop("loss_cql"), rtol=0.01, atol=0)
    assert_same(out, expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CQLLoss", {"temperature": 0}),
        ("CQLLoss", {"min_q_weight": -1}),
        ("CQLLoss", {"num_random": 0}),
        ("DiscreteCQLLoss", {"action_space": "one_hot"}),
        ("IQLLoss", {"expectile": 70}),
        ("IQLLoss", {"temperature": math.nan}),
        ("DiscreteIQLLoss", {"action_space": "mult_one_hot"}),
    ],
)
def test_a_bad_argument_is_named(name, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CASES[name].build(**options)


def test_bad_data_and_networks_are_named():
    steps = random_steps(5)
    loss, column = CASES["DiscreteIQLLoss"].build(), steps["action"][:, None]
    torch.testing.assert_close(
        loss(steps.clone().set("action", column)).to_dict(), loss(steps.clone()).to_dict()
    )
    with pytest.raises(ValueError, match=r"'action' is torch.int64 of shape \[5, 7\]"):
        loss(steps.clone().set("action", column.expand(5, 7)))
    for loss in (
        P.CQLLoss(N.gaussian(), N.critic(2)),
        P.IQLLoss(N.gaussian(), N.critic(2), N.value()),
    ):
        with pytest.raises(ValueError, match="state_action_value"):
            loss(continuous_steps(5))
    with pytest.raises(ValueError, match="one log-probability for a whole action"):
        P.IQLLoss(N.gaussian(torch.distributions.Normal), N.critic(), N.value())(
            continuous_steps(2)
        )
    with pytest.raises(KeyError, match="Call cql_loss"):
        CASES["CQLLoss Lagrangian"].build().alpha_prime_loss(steps)
    with pytest.raises(RuntimeError, match="with_lagrange=True"):
        CASES["CQLLoss"].build().alpha_prime_loss(steps)


def test_only_the_actors_terms_train_cqls_shared_trunk():
    case = gathered()["CQLLoss"]
    loss = case.build(trunk=True)
    out, weight = loss(case.steps(4, 6)), trunk_of(loss).weight
    reached = {
        term: torch.autograd.grad(out[term], weight, allow_unused=True, retain_graph=True)[0]
        is not None
        for term in ("loss_actor", "loss_qvalue", "loss_cql")
    }
    assert reached == {"loss_actor": True, "loss_qvalue": False, "loss_cql": False}


@pytest.mark.parametrize("temperature", [0.5, 4.0])
def test_cqls_gap_is_the_soft_maximum_whatever_the_policy_proposes(temperature):
    network = P.SafeModule(lambda s: (s, 0 * s + 0.6), ["observation"], ["loc", "scale"])
    actor = P.ProbabilisticActor(network, ["loc", "scale"], distribution_class=P.TruncatedNormal)
    critic, draws = P.ValueOperator(torch.clone, ["action"]), 20_000
    steps = TensorDict(observation=[[-0.5], [0.7]], action=[[0.25], [0.25]], batch_size=[2])
    steps["next", "observation"] = steps["observation"]
    P.CQLLoss(actor, critic, temperature=temperature, num_random=draws).cql_loss(steps)
    integral = 2 * temperature * math.sinh(1 / temperature)  # of exp(a / T), from -1 to 1
    expected = temperature * math.log(3 * draws * integral) - 0.25
    assert steps["cql_q1_loss"].tolist() == pytest.approx([expected] * 2, abs=0.05)
