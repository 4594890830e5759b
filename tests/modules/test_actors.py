import threading

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    TensorDictModule,
    set_skip_existing,
)
from torch import distributions, nn
from torch.testing import assert_close

from tests.steps import assert_same
from torchrl_modules_ref import modules as m
from torchrl_modules_ref.data import Bounded, Composite, OneHot, Unbounded
from torchrl_modules_ref.envs import PendulumEnv, SerialEnv, exploration_type, set_exploration_type


def constant(loc, scale):
    return m.SafeModule(lambda x: (x * 0 + loc, x * 0 + scale), ["observation"], ["loc", "scale"])


def observed(rows=200):
    return TensorDict(observation=torch.randn(rows, 2), batch_size=[rows])


@pytest.mark.parametrize(
    "network",
    [
        lambda x: (x, -x),
        lambda x: {"b": x, "a": -x, "c": x},
        lambda x: TensorDict(a=x, b=-x),
        lambda x: (TensorDict(inner=x, batch_size=[3]), -x),
    ],
)
@pytest.mark.parametrize("inplace", [True, False, "empty"])
def test_the_short_way_gives_what_tensordicts_module_does(network, inplace):
    data, keys = observed(3), (["observation"], ["a", "b"])
    ours, theirs = (
        cls(network, *keys, inplace=inplace) for cls in (m.SafeModule, TensorDictModule)
    )
    assert_same(ours(data.clone()), theirs(data.clone()))


@pytest.mark.parametrize("mode", ["random", "deterministic", "mode"])
@pytest.mark.parametrize(
    ("kind", "names"),
    [(distributions.Categorical, ["logits"]), (distributions.Normal, ["loc", "scale"])],
)
def test_the_short_way_draws_from_torchs_distributions_as_tensordict_does(kind, names, mode):
    data = TensorDict({name: torch.rand(9, 3, requires_grad=True) for name in names}, [9])
    outs = []
    for cls in (m.SafeProbabilisticModule, ProbabilisticTensorDictModule):
        torch.manual_seed(1)
        with set_exploration_type(mode):
            outs.append(
                cls(names, ["a"], distribution_class=kind, return_log_prob=True)(data.copy())
            )
    assert_same(*outs)
    assert outs[0]["a"].requires_grad == outs[1]["a"].requires_grad


@pytest.mark.parametrize("made_on", ["cpu", "meta"])
def test_an_output_goes_to_the_tensordicts_device(made_on):
    module = m.SafeModule(lambda: torch.ones(2, device=made_on), [], ["y"])
    assert module(TensorDict(device="meta"))["y"].is_meta


def test_tensordicts_ways_of_calling_work():
    square = m.SafeModule(torch.square, ["x"], ["y"], Bounded(0, 5, (1,)), safe=True)
    both, x = m.SafeSequential(square, m.SafeModule(torch.neg, ["y"], ["z"])), torch.tensor([3.0])
    assert (square(x), square(x=x), both(x=x)) == (5, 5, (5, -5))
    assert list(square(TensorDict(x=x), tensordict_out=TensorDict()).items()) == [("y", 5)]
    with set_skip_existing(True):
        assert both(TensorDict(x=x, y=[1.0]))["z"] == -1
    assert type(both[:1]) is m.SafeSequential
    assert set(both.select_out_keys("z")(TensorDict(x=x)).keys()) == {"x", "z"}
    assert (
        m.SafeModule(torch.sub, {"other": "a", "input": "b"}, ["c"])(TensorDict(a=1, b=5))["c"] == 4
    )
    assert (
        m.SafeModule(lambda text: torch.tensor(len(text)), ["t"], ["n"])(TensorDict(t="abc"))["n"]
        == 3
    )


def test_what_was_given_is_left_alone():
    spec, keys, bounds = (
        Composite(action=Bounded(-2, 2, (2,))),
        ["action"],
        {"low": -2, "high": torch.tensor(2.0)},
    )
    before = spec.clone()
    options = {
        "distribution_class": m.TanhNormal,
        "distribution_kwargs": bounds,
        "return_log_prob": True,
    }
    actor = m.ProbabilisticActor(constant(0, 1), ["loc", "scale"], keys, spec=spec, **options)
    m.SafeSequential(
        actor, m.Actor(torch.neg, out_keys=["action", "other"], spec=spec)
    ).double().to("meta")
    assert (spec == before, keys, bounds["high"].dtype) == (True, ["action"], torch.float32)
    assert actor.spec["action"].device.type == "meta"


def test_safe_with_a_log_probability_scores_the_stored_action():
    options = {"distribution_class": m.IndependentNormal, "return_log_prob": True, "safe": True}
    actor = m.ProbabilisticActor(
        constant(0, 3), ["loc", "scale"], spec=Bounded(-1, 1, (2,)), **options
    )
    with set_exploration_type("random"):
        data = actor(observed())
    assert data["action"].abs().max() == 1
    assert_close(
        data["action_log_prob"], distributions.Normal(0, 3).log_prob(data["action"]).sum(-1)
    )


def test_a_saturated_actor_has_ratios_of_one():
    actor = m.ProbabilisticActor(
        constant(10, 1), ["loc", "scale"], distribution_class=m.TanhNormal, return_log_prob=True
    )
    with set_exploration_type("random"):
        data = actor(observed())
    assert_close(
        (actor.get_dist(data).log_prob(data["action"]) - data["action_log_prob"]).exp(),
        torch.ones(200),
    )


def test_composite_actions():
    def parameters(x):
        return TensorDict(
            move={"loc": x, "scale": x.exp() * 9}, pick={"logits": x}, batch_size=x.shape[:1]
        )

    kinds = {"move": m.IndependentNormal, "pick": m.OneHotCategorical}
    names = {"move": ("act", "move"), "pick": ("act", "pick")}
    actor = m.ProbabilisticActor(
        m.SafeModule(parameters, ["observation"], ["params"]),
        ["params"],
        spec=Composite(act=Composite(move=Bounded(-1, 1, (2,)), pick=OneHot(2, dtype=torch.long))),
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": kinds, "name_map": names},
        return_log_prob=True,
        safe=True,
        default_interaction_type="random",
    )
    data = actor(observed())
    move = m.IndependentNormal(data["observation"], data["observation"].exp() * 9)
    assert data["act", "move"].abs().max() == 1
    assert_close(data["act", "move_log_prob"], move.log_prob(data["act", "move"]))


def test_an_actors_default_mode_stays_in_its_thread():
    def look(x):
        thread = threading.Thread(target=lambda: seen.append(exploration_type()))
        thread.start(), thread.join()
        seen.append(exploration_type())
        return x

    seen = []
    m.ProbabilisticActor(m.SafeModule(look, ["observation"], ["param"]), ["param"])(observed())
    assert [mode and mode.value for mode in seen] == [None, "deterministic"]


def test_random_actions_for_each_row():
    env = SerialEnv(3, PendulumEnv)
    late = m.RandomPolicy()
    late.set_action_spec_from_env(env)
    specs = env.action_spec, env.action_spec_unbatched, env.full_action_spec_unbatched
    for policy in (late, *map(m.RandomPolicy, specs), m.Actor(torch.neg, spec=specs[1]).random):
        actions = env.rollout(2, policy)["action"]
        assert (actions.shape, len(actions.unique())) == ((3, 2, 1), 6)


def test_tanh_module_never_leaves_its_bounds():
    low, high = torch.randn(1000), torch.rand(1000) + 5
    for sign, end in ((-1, low), (1, high)):
        x = torch.full((1000,), 50.0 * sign)
        assert torch.equal(m.TanhModule(["x"], low=low, high=high)(x=x), end)
        assert m.TanhModule(["x"], clamp=True)(x=x).abs().max() < 1


def test_a_masked_distributional_action_never_wins():
    log_probs, legal = torch.zeros(1, 3), torch.tensor([False, True, True])
    greedy = m.DistributionalQValueModule("one_hot", torch.tensor([-5.0]), action_mask_key="legal")
    assert greedy(TensorDict(action_value=log_probs, legal=legal))["action"].tolist() == [0, 1, 0]


def test_a_hook_takes_its_mask_from_the_last_input():
    class Masked(nn.Module):
        def forward(self, values, legal):
            return values

    (network := Masked()).register_forward_hook(
        m.QValueHook("categorical", action_mask_key="legal")
    )
    action, _, chosen = network(torch.tensor([1.0, 3, 2]), torch.tensor([True, False, True]))
    assert (action, chosen) == (2, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: m.Actor(torch.neg, safe=True), "needs a spec"),
        (lambda: m.Actor(torch.neg, save=True), "save"),
        (lambda: m.Actor(torch.neg)(TensorDict(obs=1)), "observation"),
        (lambda: m.Actor(torch.neg, out_keys=["a", "b"])(observed()), "gave 1 results"),
        (
            lambda: m.Actor(torch.neg, spec=Bounded(0, 1, (3,)), safe=True)(observed()),
            "Cannot project",
        ),
        (lambda: m.SafeModule(torch.neg, ["x"], ["a", "b"], Unbounded(1)), "Pass a Composite"),
        (
            lambda: m.SafeModule(torch.neg, ["x"], ["a", "b"], Composite(c=Unbounded(1))),
            "writes only",
        ),
        (lambda: m.ProbabilisticActor(nn.Linear(1, 1), ["loc"]), "Wrap it"),
        (
            lambda: m.ProbabilisticActor(constant(0, 1), ["param"])(observed()),
            "needs the key 'param'",
        ),
        (lambda: m.TanhModule(["x"], low=2), "low <= high"),
        (lambda: m.TanhModule(["x"], high=torch.inf), "finite"),
        (lambda: m.TanhModule(["x"], spec=Bounded(0, 1, (1,)), high=2), "contradicts"),
        (
            lambda: m.DistributionalQValueActor(torch.neg, torch.ones(3), spec=OneHot(2))(
                observed()
            ),
            "atoms, actions",
        ),
        (
            lambda: m.DistributionalQValueModule("one_hot", torch.ones(3))(
                action_value=torch.ones(2, 2)
            ),
            "each atom",
        ),
        (
            lambda: m.DistributionalQValueModule("one_hot", torch.ones(2))(
                action_value=torch.ones(2, 2)
            ),
            "log-probabilities",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        call()
