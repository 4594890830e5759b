import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from tests.objectives.cases import gathered
from tests.objectives.fitting import fit
from tests.steps import random_steps
from torchrl_modules_ref.data import MultiOneHot
from torchrl_modules_ref.modules import DistributionalQValueActor, QValueActor
from torchrl_modules_ref.objectives import DistributionalDQNLoss, ValueEstimators
from torchrl_modules_ref.objectives.value import TD1Estimator

CASE = gathered()["DistributionalDQNLoss"]


def c51(network, atoms, gamma=0.5, **options):
    options = options or {"action_space": "categorical"}
    actor = DistributionalQValueActor(network, torch.as_tensor(atoms), **options)
    return DistributionalDQNLoss(actor, gamma=gamma)


@pytest.mark.parametrize("terminates", [False, True])
def test_recovers_the_distribution_of_returns(terminates):
    """The better action pays 0 or 1 for ever. With γ = 0.5, those are a uniform return's digits."""
    ones, done = torch.ones(4, 1), torch.ones(4, 1, dtype=torch.bool)
    later = {"observation": ones, "done": done, "terminated": done & terminates}
    later["reward"] = torch.tensor([[0.0], [0.0], [0.0], [1.0]])
    steps = TensorDict(observation=ones, action=[0, 0, 1, 1], next=later, batch_size=[4])
    loss = c51(nn.Sequential(nn.Linear(1, 10), nn.Unflatten(-1, (5, 2))), [0, 0.5, 1, 1.5, 2])
    fit(loss, steps, 100, 0.2)
    expected = (
        [[8, 0, 0, 0, 0], [4, 0, 4, 0, 0]] if terminates else [[2, 4, 2, 0, 0], [1, 2, 2, 2, 1]]
    )
    found = loss.value_network(steps[0])["action_value"].exp().T
    assert_close(found, torch.tensor(expected) / 8, atol=0.01, rtol=0)


def test_uneven_atoms_keep_the_mass_and_the_clipped_mean():
    atoms, steps = torch.tensor([-2, -0.5, 0, 3]), random_steps(32, actions=1, observations=4)
    steps["next", "reward"] *= 2
    loss = c51(lambda x: x.unsqueeze(-1), atoms)
    logits, later = steps["observation"].requires_grad_(), steps["next"]
    (32 * loss(steps)["loss"]).backward()
    target = logits.softmax(-1) - logits.grad  # as for any cross-entropy
    returns = (later["reward"] + 0.5 * atoms * ~later["terminated"]).clamp(-2, 3)
    assert_close(target.sum(-1), torch.ones(32))
    assert_close(target @ atoms, (returns * later["observation"].softmax(-1)).sum(-1))


def test_a_last_state_may_have_no_legal_action():
    network, steps = nn.Sequential(nn.Linear(3, 8), nn.Unflatten(-1, (2, 4))), random_steps(16)
    steps["legal"] = torch.ones(16, 4, dtype=torch.bool)
    steps["next", "legal"] = ~steps["next", "terminated"].expand(16, 4)
    assert not steps["next", "legal"].all()
    masked = c51(network, [0.0, 1], action_space="categorical", action_mask_key="legal")
    assert_close(masked(steps)["loss"], c51(network, [0.0, 1])(steps)["loss"])


def test_gamma_can_be_changed_and_survives_a_new_estimator():
    steps = random_steps(8)
    assigned, remade = CASE.build(), CASE.build().make_value_estimator(gamma=0.3)
    assigned.gamma = 0.3
    expected = CASE.build(gamma=0.3)(steps)["loss"]
    assert assigned.make_value_estimator()(steps)["loss"] == remade(steps)["loss"] == expected
    assert CASE.build()(steps)["loss"] != expected


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: c51(abs, [1.0, 0]), ValueError, "increasing atoms"),
        (lambda: c51(abs, [1.0]), ValueError, "two or more"),
        (lambda: c51(abs, [0.0, 1], gamma=2), ValueError, "gamma must lie"),
        (lambda: c51(abs, [0.0, 1], spec=MultiOneHot([2, 2])), ValueError, "mult_one_hot"),
        (lambda: CASE.build(encoding="one_hot")(random_steps(4)), ValueError, "one-hot vectors"),
        (
            lambda: DistributionalDQNLoss(QValueActor(abs, action_space="one_hot"), gamma=1),
            TypeError,
            "DistributionalQValueActor",
        ),
        (
            lambda: CASE.build().make_value_estimator(ValueEstimators.TD1),
            NotImplementedError,
            "TD0",
        ),
        (
            lambda: CASE.build().make_value_estimator(TD1Estimator(gamma=1, value_network=None)),
            NotImplementedError,
            "TD0",
        ),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()
