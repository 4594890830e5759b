import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from torchrl_modules_ref.data import Bounded, Categorical, Composite, MultiOneHot, OneHot
from torchrl_modules_ref.modules import (
    DistributionalQValueActor,
    DistributionalQValueHook,
    DistributionalQValueModule,
    QValueActor,
    QValueHook,
    QValueModule,
)


def act(module, values, **entries):
    return module(TensorDict(action_value=values, **entries, batch_size=[len(values)]))


def test_equal_values_give_exactly_one_action():
    assert act(QValueModule("one_hot"), [[1.0, 1.0, 1.0]])["action"].tolist() == [[1, 0, 0]]


def test_a_legal_action_wins_whatever_its_value():
    module = QValueModule("categorical", action_mask_key="legal")
    assert act(module, [[9.0, -torch.inf]], legal=[[False, True]])["action"] == 1


def test_no_legal_action_is_an_error_that_writes_nothing():
    data = TensorDict(action_value=[1.0, 2.0], legal=[False, False])
    with pytest.raises(ValueError, match="'legal' allows no action"):
        QValueModule("one_hot", action_mask_key="legal")(data)
    assert data.to_dict().keys() == {"action_value", "legal"}
    assert data["action_value"].tolist() == [1, 2]


def test_safe_keeps_to_the_specs_mask():
    spec = Categorical(2, mask=torch.tensor([True, False]))
    assert [
        act(QValueModule(spec=spec, safe=safe), [[1.0, 2.0]])["action"] for safe in (False, True)
    ] == [1, 0]


def test_strict_shape():
    spec, values = Categorical(2, (1,)), [[1.0, 2.0]] * 3
    assert act(QValueModule(spec=spec, strict_shape="auto"), values)["action"].shape == (3, 1)
    assert act(QValueModule(spec=spec, strict_shape=False), values)["action"].shape == (3,)
    assert act(QValueModule(spec=OneHot(2, (8, 2))), values)["action"].shape == (3, 2)
    with pytest.raises(ValueError, match="strict_shape='auto'"):
        act(QValueModule(spec=spec), values)


SUPPORT = torch.tensor([0.0, 1.0])


def two_atoms(values):
    """Log-probabilities of the returns 0 and 1, whose means rise with the values."""
    return torch.stack([-values, values], -2).log_softmax(-2)


GREEDY = {
    "module": lambda space, q: act(QValueModule(space), q)["action"],
    "actor": lambda space, q: QValueActor(nn.Identity(), action_space=space)(q)[0],
    "hook": lambda space, q: QValueHook(space)(None, (), q)[0],
    "distributional module": lambda space, q: act(
        DistributionalQValueModule(space, SUPPORT), two_atoms(q)
    )["action"],
    "distributional actor": lambda space, q: DistributionalQValueActor(
        two_atoms, SUPPORT, action_space=space
    )(q)[0],
    "distributional hook": lambda space, q: DistributionalQValueHook(space, SUPPORT)(
        None, (), two_atoms(q)
    )[0],
}


@pytest.mark.parametrize("greedy", GREEDY.values(), ids=list(GREEDY))
@pytest.mark.parametrize(
    ("spec", "action"),
    [
        (Categorical(4), 3),
        (OneHot(4), [0, 0, 0, 1]),
        (MultiOneHot([2, 2]), [1, 0, 0, 1]),
        (Composite(action=MultiOneHot([3, 1])), [0, 0, 1, 1]),
    ],
)
def test_a_spec_stands_for_the_action_space(greedy, spec, action):
    assert greedy(spec, torch.tensor([[0.2, 0.1, 0.3, 0.4]])).tolist() == [action]


@pytest.mark.parametrize("name", ["hook", "distributional hook"])
def test_a_hook_takes_a_batched_environments_spec_and_any_batch(name):
    assert GREEDY[name](OneHot(2, (8, 2)), torch.eye(2)).tolist() == [[1, 0], [0, 1]]


def test_a_spec_given_as_the_action_space_is_the_modules_unless_it_has_one():
    masked = Categorical(2, mask=torch.tensor([True, False]))
    for module in (
        QValueModule(masked, safe=True),
        QValueModule(Categorical(2), spec=masked, safe=True),
    ):
        assert (module.action_space, module.spec["action"]) == ("categorical", masked)
        assert act(module, [[1.0, 2.0]])["action"] == 0


def test_nested_keys_leave_the_given_spec_alone():
    spec = Composite({("agent", "move"): OneHot(2)})
    network = TensorDictModule(nn.Identity(), ["x"], ["q"])
    actor = QValueActor(network, spec=spec, action_value_key="q", action_key=("agent", "move"))
    assert actor(TensorDict(x=[0.0, 1.0]))["agent", "move"].tolist() == [0, 1]
    assert actor.spec["agent", "move"] == OneHot(2)
    assert spec.keys(True, True) == [("agent", "move")]


@pytest.mark.slow
def test_actor_takes_a_tensor_and_compiles_whole():
    actor, x = QValueActor(nn.Linear(3, 4), spec=OneHot(4)), torch.randn(5, 3)
    compiled = torch.compile(actor, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(TensorDict(observation=x, batch_size=[5]))["action"], actor(x)[0])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: QValueModule(), ValueError, "Pass a spec"),
        (lambda: QValueModule("onehots"), ValueError, "must be one of"),
        (lambda: QValueModule("one_hot", spec=Categorical(2)), ValueError, "contradicts"),
        (lambda: QValueModule(OneHot(2), spec=Categorical(2)), ValueError, "contradicts"),
        (lambda: QValueModule(OneHot(3), spec=OneHot(2)), ValueError, "contradicts"),
        (lambda: QValueModule(Bounded(0, 1, 2)), TypeError, "Categorical, OneHot"),
        (lambda: QValueModule(spec=Bounded(0, 1, 2)), TypeError, "Categorical, OneHot"),
        (lambda: QValueModule("mult_one_hot"), ValueError, "var_nums"),
        (lambda: QValueModule("one_hot", safe=True), ValueError, "needs a spec"),
        (
            lambda: act(QValueModule(spec=OneHot(3)), [[1.0, 2.0]]),
            ValueError,
            "there are 3 actions",
        ),
        (lambda: QValueModule("one_hot")(TensorDict(q=[1.0])), KeyError, "action_value_key"),
        (
            lambda: QValueActor(nn.Linear(1, 2), spec=OneHot(2))(TensorDict()),
            KeyError,
            "observation",
        ),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()
