"""A policy uses what its spec and its mask say, without being told twice."""

import pickle
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, TensorDictSequential
from torch.testing import assert_close

from torchrl_modules_ref import modules as m
from torchrl_modules_ref.data import (
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    Unbounded,
)

ENDS = torch.tensor([[-50.0, -50.0], [50.0, 50.0]])
LEGAL = torch.tensor([[True, False, False, True], [False, True, True, False]]).repeat(200, 1)


def actor(spec, kind=m.TanhNormal, **options):
    names = ["param"] if kind is m.TanhDelta else ["loc", "scale"]
    head = m.SafeModule(lambda x: (x, 0 * x + 0.01)[: len(names)], ["x"], names)
    return m.ProbabilisticActor(head, names, spec=spec, distribution_class=kind, **options)


def assert_reaches(policy, low, high, key="action"):
    actions = policy(TensorDict(x=ENDS, batch_size=[2]))[key]
    assert_close(actions, torch.tensor([low, high], dtype=torch.float32), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "kind", [m.TanhNormal, m.TruncatedNormal, m.TanhDelta, partial(m.TanhNormal, safe_tanh=False)]
)
@pytest.mark.parametrize(("low", "high"), [([-2, -2], [2, 2]), ([0, -3], [0.1, 5])])
@pytest.mark.parametrize("envs", [(), (7,)])
def test_a_bounded_distribution_spans_the_spec(kind, low, high, envs, no_warnings):
    assert_reaches(actor(Bounded(low, high, (*envs, 2)), kind), low, high)


def test_given_bounds_are_kept():
    spec = Bounded(-2, 2, (2,))
    assert_reaches(actor(spec, distribution_kwargs={"low": -1, "high": 1}), [-1, -1], [1, 1])
    assert_reaches(actor(spec, distribution_kwargs={"low": 0}), [0, 0], [2, 2])
    assert_reaches(actor(spec, partial(m.TanhNormal, low=-1, high=1)), [-1, -1], [1, 1])
    assert_reaches(actor(Bounded(-torch.inf, torch.inf, (2,))), [-1, -1], [1, 1])


def test_the_bounds_follow_a_new_spec_and_outlive_a_cast():
    policy = actor(Bounded(-2, 2, (2,)))
    policy[-1].spec = Bounded([0, 1], [3.01, 4])
    assert_reaches(policy.bfloat16().float(), [0, 1], [3.01, 4])


def test_a_spec_with_one_bound_is_refused():
    with pytest.raises(ValueError, match=r"finite bounds.*distribution_kwargs"):
        actor(Bounded(0, torch.inf, (2,)))
    actor(Bounded(0, torch.inf, (2,)), distribution_kwargs={"high": 9})


def composite(**options):
    keys = [("params", head, "param") for head in ("arm", "leg")]
    return m.ProbabilisticActor(
        m.SafeModule(lambda x: (x, x), ["x"], keys),
        ["params"],
        spec=Composite(hand=Bounded(0, 3, (2,)), leg=Bounded(-5, 5, (2,))),
        distribution_class=CompositeDistribution,
        distribution_kwargs={
            "distribution_map": {"arm": m.TanhDelta, "leg": m.TanhDelta},
            "name_map": {"arm": "hand"},
            **options,
        },
    )


def test_each_head_of_a_composite_spans_its_own_spec():
    policy = composite(extra_kwargs={"leg": {"high": 1.0}})
    assert_reaches(policy, [0, 0], [3, 3], "hand")
    assert_reaches(policy, [-5, -5], [1, 1], "leg")


def test_a_composite_actor_asks_only_for_its_inputs():
    policy = composite()
    assert policy.in_keys == m.SafeSequential(*policy).in_keys == policy[:].in_keys == ["x"]
    assert policy[1:].in_keys == ["params"]
    whole_group = m.SafeModule(lambda group: group["other"], ["params"], ["y"])
    assert m.SafeSequential(policy[0], whole_group).in_keys == ["x", "params"]


def taken(spec, action):
    """Which actions the even and the odd rows took."""
    vectors = action if isinstance(spec, OneHot) else spec.to_one_hot(action)
    return vectors.reshape(-1, 2, 4).bool().any(0)


@pytest.mark.parametrize("spec", [Categorical(4), OneHot(4), MultiOneHot([2, 2])], ids=repr)
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"action_value_key": "q"},
        {"action_key": "move"},
        {"action_key": ("team", "action")},
        {"action_key": ("team", "action"), "action_value_key": ("team", "action_value")},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8])
def test_epsilon_greedy_obeys_a_greedy_actors_mask(spec, keys, dtype):
    key = keys.get("action_key", "action")
    greedy = m.QValueActor(torch.clone, spec=spec, action_mask_key="legal", **keys)
    policy = TensorDictSequential(greedy, m.EGreedyModule(spec, action_key=key))
    data = TensorDict(observation=torch.zeros(400, 4), legal=LEGAL.to(dtype), batch_size=[400])
    assert taken(spec, policy(data)[key]).equal(LEGAL[:2])


def test_epsilon_greedy_obeys_the_mask_of_c51_and_of_a_stochastic_actor():
    spec = Categorical(4)
    c51 = m.DistributionalQValueActor(
        lambda x: x[:, None].expand(-1, 3, 4), torch.arange(3.0), spec=spec, action_mask_key="legal"
    )
    stochastic = m.ProbabilisticActor(
        m.SafeModule(lambda x, legal: (x, legal), ["observation", "legal"], ["logits", "mask"]),
        ["logits", "mask"],
        distribution_class=m.MaskedCategorical,
    )
    for policy in (c51, stochastic):
        data = TensorDict(observation=torch.zeros(400, 4), legal=LEGAL, batch_size=[400])
        assert taken(spec, m.EGreedyModule(spec)(policy(data))["action"]).equal(LEGAL[:2])


def test_one_actions_mask_is_not_anothers():
    spec = Categorical(4)
    data = TensorDict(observation=torch.zeros(400, 4), action_mask=LEGAL, batch_size=[400])
    data = m.QValueActor(torch.clone, spec=spec, action_mask_key="action_mask")(data)
    data = m.EGreedyModule(spec, action_key="aim")(data.set("aim", data["action"]))
    assert taken(spec, data["aim"]).all()


def test_exploration_without_a_mask_draws_from_the_spec():
    data = TensorDict(
        action=torch.zeros(400).long(), action_value=torch.randn(400, 4), batch_size=[400]
    )
    spec = Categorical(4, mask=LEGAL[0])
    assert m.EGreedyModule(spec)(data)["action"].unique().tolist() == [0, 3]
    grid = MultiCategorical([[2, 3], [4, 5]])
    assert grid.is_in(m.EGreedyModule(grid)(m.RandomPolicy(grid)(TensorDict()))["action"])


@pytest.mark.parametrize(
    "spec", [Categorical(4), OneHot(4), MultiOneHot([2, 2]), MultiCategorical([2, 2])], ids=repr
)
def test_a_steps_mask_goes_before_the_one_that_the_spec_last_saw(spec):
    spec.update_mask(LEGAL[0])
    data = TensorDict(action_mask=LEGAL, batch_size=[400])
    assert taken(spec, m.RandomPolicy(spec)(data)["action"]).equal(LEGAL[:2])
    legal = data["action"].clone()
    assert m.Actor(torch.clone, ["action"], spec=spec, safe=True)(data)["action"].equal(legal)
    assert taken(spec, m.EGreedyModule(spec)(data)["action"]).equal(LEGAL[:2])
    if not isinstance(spec, MultiCategorical):
        greedy = m.QValueActor(torch.randn_like, spec=spec, safe=True)
        assert taken(spec, greedy(data.set("observation", LEGAL.float()))["action"]).equal(
            LEGAL[:2]
        )


def test_a_mask_of_floats_is_refused():
    data = TensorDict(action_value=[1.0, 2.0], legal=[0.0, -torch.inf])
    with pytest.raises(TypeError, match="true for the legal"):
        m.QValueModule("categorical", action_mask_key="legal")(data)


def noise(module, rows=500):
    torch.manual_seed(0)
    first = torch.ones(rows, 1, dtype=torch.bool)
    return module(TensorDict(action=torch.zeros(rows, 2), is_init=first, batch_size=[rows]))[
        "action"
    ]


@pytest.mark.parametrize("kind", [m.AdditiveGaussianModule, m.OrnsteinUhlenbeckProcessModule])
@pytest.mark.parametrize("half", [[0.1, 0.1], [0.01, 30.0]])
def test_default_noise_is_the_same_share_of_any_range(kind, half):
    half, unit = torch.tensor(half), kind(Bounded(-1, 1, (2,)))
    module, later = kind(Bounded(-half, half)), kind(None)
    later.spec = Bounded(-half, half)
    for each in (module, later, pickle.loads(pickle.dumps(module))):
        assert_close(noise(each) / half, noise(unit))
    module.load_state_dict(unit.state_dict())


@pytest.mark.parametrize(
    "make",
    [
        partial(m.AdditiveGaussianModule, sigma_init=0.2),
        partial(m.AdditiveGaussianModule, std=0.2),
        partial(m.OrnsteinUhlenbeckProcessModule, sigma=0.2),
    ],
)
def test_given_noise_is_in_the_actions_units(make):
    assert_close(noise(make(Bounded(-50, 50, (2,)))), noise(make(Unbounded(2))))
