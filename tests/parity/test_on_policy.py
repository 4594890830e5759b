"""What the table of cases cannot compare: V-trace, β, figures, agents and composites."""

import pytest
import torch
from torch.testing import assert_close

from tests.objectives.cases import gradients, total
from tests.objectives.cases.on_policy import CASES, estimated, trajectories
from tests.objectives.networks import Networks
from tests.objectives.test_on_policy import composite_actor, composite_steps
from tests.parity.packages import BOTH, OURS, THEIRS, TOLERANCE


@pytest.mark.parametrize(
    "options", [{}, {"rho_thresh": 1.5, "c_thresh": 0.7, "average_adv": True}], ids=str
)
def test_vtrace_where_the_stored_action_is_the_one_that_torchrl_draws(options):
    results, steps = [], trajectories(4, 6)
    for package in BOTH:
        torch.manual_seed(0)
        networks = Networks(package)
        actor, critic = networks.gaussian(return_log_prob=True), networks.value()
        steps["action"] = actor(steps.clone())["action"].detach()
        estimator = package.VTrace(gamma=0.9, actor_network=actor, value_network=critic, **options)
        results.append(estimator(steps.clone()).select("advantage", "value_target").to_dict())
    assert_close(*results, **TOLERANCE)


def test_a_state_with_vtrace_loads():
    theirs, ours = (CASES["A2CLoss with V-trace"].build(p) for p in (THEIRS, OURS))
    theirs.value_estimator.rho_thresh.fill_(2)
    ours.load_state_dict(theirs.state_dict())
    assert ours.value_estimator.rho_thresh == 2


@pytest.mark.parametrize("name", ["ClipPPOLoss", "KLPENPPOLoss"])
def test_figures_and_beta_on_a_flat_batch(name):
    ours, theirs = (CASES[name].build(package) for package in BOTH)
    for steps in (estimated(9), estimated(9)):
        expected = {key: x.mean() for key, x in theirs(steps.clone()).items()}
        assert_close(ours(steps).to_dict(), expected, **TOLERANCE)
        ours.end_batch()  # TorchRL takes each call for a batch


@pytest.mark.parametrize("agents", [(), (3,)])
def test_composite_with_a_coefficient_for_each_head(agents):
    results, steps = [], composite_steps(5, *agents)
    coefficients = {("action", "push_entropy"): 0.1, ("action", "gear_entropy"): 0.7}
    for package in BOTH:
        loss = package.ClipPPOLoss(composite_actor(package), entropy_coeff=coefficients)
        out = loss(steps.clone())
        terms = out.select("loss_objective", "loss_entropy", "entropy", "clip_fraction")
        results.append((terms.to_dict(), list(gradients(total(terms), loss).values())))
    assert_close(*results, **TOLERANCE)
