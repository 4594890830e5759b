"""Losses under masks of actions, masks of padding, and ranges other than ±1."""

import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from torchrl_modules_ref import modules as m
from torchrl_modules_ref import objectives as o
from torchrl_modules_ref.data import Bounded, MultiOneHot

ALL, SOME, NONE = [True] * 3, [False, True, True], [False] * 3


def steps(now, later, action):
    """The first steps of one batch, with these masks. Every reward is 1, and nothing ends."""
    rows, x = len(now), torch.arange(16.0).view(8, 2).sin()
    data = TensorDict(observation=x[:rows], legal=now, action=action, batch_size=[rows])
    ending = {"reward": torch.ones(rows, 1), "done": torch.zeros(rows, 1, dtype=torch.bool)}
    return data.set("next", {"observation": x[:rows].cos(), "legal": later} | ending)


def greedy():
    return m.QValueActor(nn.Linear(2, 3), action_space="categorical", action_mask_key="legal")


def c51():
    network = nn.Sequential(nn.Linear(2, 15), nn.Unflatten(-1, (5, 3)))
    return m.DistributionalQValueActor(
        network, torch.arange(5.0), action_space="categorical", action_mask_key="legal"
    )


def masked_actor(network=None):
    head = m.SafeModule(network or nn.Linear(2, 3), ["observation"], ["logits"])
    keys = {"logits": "logits", "mask": "legal"}
    return m.ProbabilisticActor(head, keys, distribution_class=m.MaskedCategorical)


def sac(actor=None, **options):
    critic = m.SafeModule(nn.Linear(2, 3), ["observation"], ["action_value"])
    return o.DiscreteSACLoss(
        actor or masked_actor(), critic, action_space="categorical", num_actions=3, **options
    )


def iql():
    critic = m.SafeModule(nn.Linear(2, 3), ["observation"], ["state_action_value"])
    return o.DiscreteIQLLoss(masked_actor(), critic, m.ValueOperator(nn.Linear(2, 1)))


GREEDY = {
    "DQN": lambda: o.DQNLoss(greedy()),
    "double DQN": lambda: o.DQNLoss(greedy(), double_dqn=True),
    "C51": lambda: o.DistributionalDQNLoss(c51(), gamma=0.9),
    "CQL": lambda: o.DiscreteCQLLoss(greedy()),
}
LOSSES = GREEDY | {"SAC": sac, "IQL": iql}


def gradients(loss, data):
    out = loss(data)
    weights = list(loss.parameters())
    return out.detach(), torch.autograd.grad(loss.total(out), weights, materialize_grads=True)


@pytest.mark.parametrize("name", LOSSES)
def test_no_mask_makes_a_figure_huge(name):
    data = steps([NONE, ALL, SOME, NONE], [ALL, NONE, SOME, NONE], [0, 0, 0, 0])
    out, slopes = gradients(LOSSES[name](), data)
    assert all(x.abs().max() < 100 for x in (*out.values(), *slopes, data["td_error"]))


@pytest.mark.parametrize("name", [*GREEDY, "SAC"])
def test_a_state_without_a_legal_action_is_worth_nothing(name):
    loss, stuck = LOSSES[name](), steps([ALL], [NONE], [1])
    ended = steps([ALL], [ALL], [1]).set(("next", "done"), [[True]])
    assert_close(loss.compute_target(stuck), loss.compute_target(ended))


@pytest.mark.parametrize("name", GREEDY)
def test_a_step_with_an_illegal_action_does_not_count(name):
    loss, data = GREEDY[name](), steps([SOME] * 3, [ALL] * 3, [1, 2, 0])
    assert_close(gradients(loss, data), gradients(loss, data[:2].clone()))
    assert data["td_error"][2] == 0


def test_a_part_of_an_action_may_have_no_legal_choice():
    policy = m.QValueActor(torch.clone, spec=MultiOneHot([1, 2]), action_mask_key="legal")
    data = steps([SOME], [SOME], [[1, 0, 1]])
    data["observation"], data["next", "observation"] = [[9.0, 2, 3]], [[9.0, 8, 4]]
    out = o.DiscreteCQLLoss(policy).make_value_estimator(gamma=0.5)(data)
    assert out["loss_qvalue"] == (3 - (1 + 0.5 * 8)) ** 2 / 2
    assert out["loss_cql"].item() == pytest.approx(math.log(math.e**2 + math.e**3) - 3)


def test_a_team_goes_on_without_an_agent():
    keys = {f"{k}_key": ("agents", k) for k in ("action", "action_value", "chosen_action_value")}
    agents = m.QValueActor(torch.clone, action_space="categorical", action_mask_key="legal", **keys)
    mixer = m.SafeModule(m.VDNMixer(2, "cpu"), [agents.out_keys[-1]], ["chosen_action_value"])
    loss = o.QMixerLoss(agents, mixer).make_value_estimator(gamma=0.5)
    # The second agent leaves; has left; and takes an illegal action.
    data = steps([[ALL, ALL], [ALL, NONE], [ALL, SOME]], [[ALL, NONE]] * 3, [0] * 3)
    data["observation"] = data["next", "observation"] = torch.tensor(
        [[1.0, 2, 8], [4, 5, 6]]
    ).repeat(3, 1, 1)
    data["agents", "action"] = [[1, 0]] * 3
    errors = [(2 + 4 - (1 + 0.5 * 8)) ** 2, (2 - (1 + 0.5 * 8)) ** 2]
    assert loss(data)["loss"] == sum(errors) / 2
    assert data["td_error"].flatten().tolist() == [*errors, 0]


def by_hand(filler):
    def logits(x, legal):
        return torch.where(legal, 0.0, filler)

    head = m.SafeModule(logits, ["observation", "legal"], ["logits"])
    return m.ProbabilisticActor(
        head, ["logits"], distribution_class=torch.distributions.Categorical
    )


@pytest.mark.parametrize(
    "actor", [masked_actor(lambda x: x.new_zeros(len(x), 3)), by_hand(-1e9), by_hand(-math.inf)]
)
def test_discrete_sac_aims_at_a_share_of_each_states_greatest_entropy(actor):
    masks, entropy = [ALL, SOME, [True, False, False]], torch.tensor([3.0, 2, 1]).log()
    data, loss = steps(masks, masks, [0, 1, 0]), sac(actor, alpha_init=math.e, reduction="none")
    assert_close(loss(data)["loss_alpha"], 0.02 * entropy)
    assert_close(loss.alpha_loss(loss.actor_loss(data)[1]["log_prob"]), 0.02 * entropy)
    assert_close(sac(actor)(data)["entropy"], entropy.mean())
    given = sac(actor, alpha_init=math.e, reduction="none", target_entropy=1.0)
    loss.target_entropy = 1.0
    for each in (given, loss):
        assert_close(each(data)["loss_alpha"], entropy - 1)


def continuous(rows=1):
    zeros = torch.zeros(rows, 2)
    later = {"observation": zeros, "reward": zeros[:, :1], "done": zeros[:, :1].bool()}
    return TensorDict(observation=zeros, action=zeros, next=later, batch_size=[rows])


def squashed(**options):
    head = m.SafeModule(lambda x: (x, x + 0.8), ["observation"], ["loc", "scale"])
    return m.ProbabilisticActor(head, ["loc", "scale"], distribution_class=m.TanhNormal, **options)


def total(weights=(1.0, 1.0)):
    return m.ValueOperator(lambda a: a @ torch.tensor(weights)[:, None], ["action"])


@pytest.mark.parametrize(
    ("half", "target"),
    [([0.1, 0.1], -2 + 2 * math.log(0.1)), ([0.5, 9], -2 + math.log(0.5)), ([2, 2], -2)],
)
def test_a_narrow_range_lowers_the_target_entropy(half, target):
    half = torch.tensor(half)
    loss = o.SACLoss(squashed(spec=Bounded(-half, half)), total())
    assert loss(continuous(200))["entropy"] > loss.target_entropy
    assert loss.target_entropy.item() == pytest.approx(target)


def test_cql_draws_within_the_policys_bounds_if_there_is_no_spec():
    bounds, gaps = {"low": -3.0, "high": 5.0}, []
    for options in ({"distribution_kwargs": bounds}, {"spec": Bounded(-3, 5, (2,))}):
        loss = o.CQLLoss(squashed(**options), total())
        torch.manual_seed(0)
        gaps.append(loss(continuous())["loss_cql"])
    assert_close(*gaps)


def smoothed(kind, half, **options):
    """The target's action, as a share of the range."""
    half = torch.tensor(half)
    loss = kind(m.Actor(torch.clone), total((1 / half).tolist()), bounds=(-half, half), **options)
    torch.manual_seed(0)
    return loss(continuous(500))["next_state_value"]


@pytest.mark.parametrize("kind", [o.TD3Loss, o.TD3BCLoss])
def test_td3s_default_noise_is_the_same_share_of_any_range(kind):
    papers = smoothed(kind, [1.0, 1.0], policy_noise=0.2, noise_clip=0.5)
    for half in ([1.0, 1.0], [0.1, 0.1], [0.01, 30.0]):
        assert_close(smoothed(kind, half), papers)
    assert_close(smoothed(kind, [2.0, 2.0], policy_noise=0.2, noise_clip=0.5), papers / 2)


def test_td3_loads_one_saved_deviation_for_uneven_ranges():
    def make(**options):
        return o.TD3Loss(m.Actor(torch.clone), total(), action_spec=Bounded(0, [1, 8]), **options)

    (loss := make()).load_state_dict(make(policy_noise=0.3).state_dict())
    assert loss.policy_noise.tolist() == [0.3, 0.3]


def test_td3_bc_keeps_its_balance_in_any_units():
    def actor_loss(half):
        loss = o.TD3BCLoss(m.Actor(lambda x: (x + 0.5) * half), total(), bounds=(-half, half))
        return loss(continuous())["loss_actor"].item() / half**2

    assert [actor_loss(x) for x in (0.1, 1, 20)] == pytest.approx([0.25 - 2.5] * 3)


WINDOW, SMALL = ["observation", "action", "return_to_go"], {"n_embd": 8, "n_head": 2, "n_inner": 8}


def transformer():
    return m.SafeModule(m.DTActor(2, 2, SMALL).eval(), WINDOW, ["action"])


def online():
    head = m.SafeModule(m.OnlineDTActor(2, 2, SMALL).eval(), WINDOW, ["loc", "scale"])
    return o.OnlineDTLoss(
        m.ProbabilisticActor(head, ["loc", "scale"], distribution_class=m.TanhNormal)
    )


def windows(real, filler):
    """Returns two windows of three steps, and the same with padding where ``real`` is 0."""
    real = torch.tensor(real).bool()
    plain = TensorDict(
        {k: torch.rand(2, 3, n) for k, n in zip(WINDOW, (2, 2, 1), strict=True)}, [2, 3]
    )
    padded = plain.apply(
        lambda x: x.new_full((*real.shape, x.shape[-1]), filler).masked_scatter(real[..., None], x),
        batch_size=real.shape,
    )
    return plain, padded.set(("collector", "mask"), real)


@pytest.mark.parametrize(
    ("make", "term"),
    [
        (lambda: o.DTLoss(transformer()), "loss"),
        (lambda: o.BCLoss(transformer()), "loss_bc"),
        (online, "loss_log_likelihood"),
    ],
)
@pytest.mark.parametrize("filler", [-10.0, math.nan])
@pytest.mark.parametrize("time_in_batch", [True, False])
def test_padding_changes_neither_a_transformers_loss_nor_its_gradient(
    make, term, filler, time_in_batch
):
    loss, results = make(), []
    for data in windows([[0, 0, 1, 1, 1], [1, 0, 1, 1, 0]], filler):
        data.batch_size = data.shape if time_in_batch else [2]
        value = loss(data)[term]
        results.append((value, torch.autograd.grad(value, list(loss.actor_network.parameters()))))
    assert_close(*results)


def test_a_transformer_takes_a_mask():
    model = m.DecisionTransformer(2, 2, SMALL).eval()
    plain, padded = windows([[0, 1, 1, 1], [1, 1, 0, 1]], math.nan)
    real = padded["collector", "mask"]
    outputs = model(*map(padded.get, WINDOW), real)
    assert_close(outputs[real], model(*map(plain.get, WINDOW)).flatten(0, 1))
    assert not outputs[~real].any()
    with pytest.raises(ValueError, match="one entry for each step"):
        model(*map(plain.get, WINDOW), real)


def test_what_the_wrapper_hides_is_as_good_as_absent():
    wrapper = m.DecisionTransformerInferenceWrapper(transformer(), inference_context=2)
    data, _ = windows([[1, 1, 1]] * 2, 0)
    short = data[:, 1:].clone()
    data.batch_size = short.batch_size = [2]
    assert_close(wrapper(data)["action"], wrapper(short)["action"])


def test_any_other_actor_sees_zeros_in_the_padding():
    loss = o.DTLoss(m.Actor(lambda s: s.cumsum(-2)))
    plain, padded = windows([[0, 1, 1, 1]] * 2, 7.0)
    assert_close(loss(padded), loss(plain))
    assert padded["observation"][0, 0, 0] == 7
