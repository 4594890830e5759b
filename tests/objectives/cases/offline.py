import torch

from tests.objectives.cases import LossCase
from tests.objectives.networks import continuous_steps
from tests.steps import random_steps

CONSERVATIVE = {
    "loss_actor": {"actor_network"},
    "loss_actor_bc": {"actor_network"},
    "loss_qvalue": {"qvalue_network"},
    "loss_cql": {"qvalue_network"},
    "loss_alpha": {"log_alpha"},
}
IMPLICIT = {
    "loss_actor": {"actor_network"},
    "loss_qvalue": {"qvalue_network"},
    "loss_value": {"value_network"},
}
TABULAR = {"loss_qvalue": {"value_network"}, "loss_cql": {"value_network"}}
ONE_STEP = {"n-step": "TorchRL discounts an n-step transition as if it were one step"}
CQL_WRITES = ("td_error", "pred_q1", "pred_q2", "cql_q1_loss", "cql_q2_loss")
IQL_OPTIONS = [
    {"num_qvalue_nets": 3, "loss_function": "l2", "reduction": "sum"},
    {"reduction": "none", "scalar_output_mode": "exclude"},
    {"temperature": 30.0, "expectile": 0.9},
]


def cql(n, **options):
    return n.p.CQLLoss(n.gaussian(), n.critic(), **{"alpha_init": 0.4, "num_random": 3} | options)


def ending_in_place(*batch):
    """After a termination TorchRL draws from π(· | s'), and we from π(· | s). Here they are one."""
    steps = continuous_steps(*batch)
    later = steps["next"]
    later["observation"] = steps["observation"].where(later["terminated"], later["observation"])
    return steps


def discrete_cql(n, **options):
    return n.p.DiscreteCQLLoss(n.p.QValueActor(n.mlp(3, 4), spec=n.p.Categorical(4)), **options)


def iql(n, **options):
    return n.p.IQLLoss(n.gaussian(), n.critic(), n.value(), **options)


def discrete_iql(n, **options):
    actor = n.probabilistic(n.mlp(3, 4), ["logits"], Categorical, n.p.Categorical(4))
    critic = n.on_trunk(n.p.SafeModule(n.mlp(3, 4), [n.source], ["state_action_value"]))
    return n.p.DiscreteIQLLoss(
        actor, critic, n.value(), **{"action_space": "categorical"} | options
    )


class Categorical(torch.distributions.Categorical):
    def __init__(self, logits):
        super().__init__(logits=logits, validate_args=False)


CASES = {
    "CQLLoss": LossCase(
        cql,
        CONSERVATIVE,
        ending_in_place,
        writes=CQL_WRITES,
        options=[
            {"min_q_weight": 3.0, "loss_function": "l2", "reduction": "sum"},
            {"reduction": "none", "scalar_output_mode": "exclude"},
            {"deterministic_backup": False, "min_alpha": 0.6, "target_entropy": 0.5},
            {"max_q_backup": True, "fixed_alpha": True, "delay_qvalue": False},
        ],
        needs_distribution=True,
    ),
    "CQLLoss Lagrangian": LossCase(
        lambda n, **options: cql(
            n, with_lagrange=True, lagrange_thresh=1.5, max_q_backup=True, **options
        ),
        CONSERVATIVE | {"loss_alpha_prime": {"log_alpha_prime"}},
        ending_in_place,
        writes=CQL_WRITES,
    ),
    "DiscreteCQLLoss": LossCase(
        discrete_cql,
        TABULAR,
        random_steps,
        writes=("td_error", "pred_val"),
        differs=dict.fromkeys(
            ["loss_qvalue", "td_error", "target_value"], "TorchRL never uses its target network"
        ),
    ),
    "DiscreteCQLLoss without a target": LossCase(
        lambda n, **options: discrete_cql(n, delay_value=False, **options),
        TABULAR,
        random_steps,
        writes=("td_error", "pred_val"),
        options=[{"loss_function": "l1", "reduction": "sum"}, {"reduction": "none"}],
        differs={"td_error": "TorchRL's figure is a mean over the first dimension only"},
    ),
    "IQLLoss": LossCase(
        iql,
        IMPLICIT,
        writes=("td_error", "_log_prob"),
        options=IQL_OPTIONS,
        differs=ONE_STEP,
        has_trunk=True,
        needs_distribution=True,
    ),
    "DiscreteIQLLoss": LossCase(
        discrete_iql,
        IMPLICIT,
        random_steps,
        writes=("td_error", "_log_prob"),
        options=IQL_OPTIONS,
        differs=ONE_STEP,
        has_trunk=True,
        needs_distribution=True,
    ),
}
