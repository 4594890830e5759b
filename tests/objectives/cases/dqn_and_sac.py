from tests.objectives.cases import LossCase
from tests.steps import random_steps

SOFT = {
    "loss_actor": {"actor_network"},
    "loss_qvalue": {"qvalue_network"},
    "loss_alpha": {"log_alpha"},
}


def sac(n, **options):
    return n.p.SACLoss(n.gaussian(), n.critic(), **{"alpha_init": 0.4} | options)


CASES = {
    "DQNLoss": LossCase(
        lambda n, **options: n.p.DQNLoss(
            n.p.QValueActor(n.mlp(3, 4), spec=n.p.Categorical(4)), **options
        ),
        {"loss": {"value_network"}},
        random_steps,
        inductor=True,
    ),
    "SACLoss": LossCase(
        sac,
        SOFT,
        options=[
            {"num_qvalue_nets": 3, "loss_function": "l2", "reduction": "sum"},
            {"reduction": "none", "scalar_output_mode": "exclude"},
            {"min_alpha": 0.6, "target_entropy": 0.5},
            {"fixed_alpha": True, "delay_qvalue": False},
        ],
        has_trunk=True,
        needs_distribution=True,
        inductor=True,
    ),
    "SACLoss first version": LossCase(
        lambda n, **options: sac(n, value_network=n.value(), **{"num_qvalue_nets": 1} | options),
        SOFT | {"loss_value": {"value_network"}},
        options=[{"delay_actor": True, "delay_value": False}],
        differs={"trunk": "TorchRL's target of the value network does not use its own trunk"},
        has_trunk=True,
    ),
}
