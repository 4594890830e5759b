from functools import partial

from torch import nn

from tests.objectives.cases import LossCase
from tests.objectives.cases.dqn_and_sac import SOFT
from tests.steps import random_steps

SHARED = [
    {"num_qvalue_nets": 3, "reduction": "sum", "min_alpha": 0.6, "target_entropy": 0.5},
    {"reduction": "none", "scalar_output_mode": "exclude", "fixed_alpha": True, "max_alpha": 0.3},
]
UNDELAYED = {"delay_qvalue": False, "loss_function": "l2"}


class OverRows(nn.Sequential):
    def forward(self, x):
        return super().forward(x.flatten(0, -2)).view_as(x)


def discrete_sac(n, **options):
    actor = n.probabilistic(n.mlp(3, 4), ["logits"], n.p.OneHotCategorical, n.p.OneHot(4))
    critic = n.on_trunk(n.p.SafeModule(n.mlp(3, 4), [n.source], ["action_value"]))
    defaults = {"action_space": "one-hot", "num_actions": 4, "alpha_init": 0.4}
    return n.p.DiscreteSACLoss(actor, critic, **defaults | options)


def redq(n, **options):
    return n.p.REDQLoss(
        n.gaussian(), n.critic(), **{"num_qvalue_nets": 4, "alpha_init": 0.4} | options
    )


def crossq(n, normalised=False, **options):
    critic = n.critic()
    if normalised:
        critic.module.insert(1, OverRows(n.p.BatchRenorm1d(5, momentum=0.3, warmup_steps=0)))
    return n.p.CrossQLoss(n.gaussian(), critic, **{"alpha_init": 0.4} | options)


def tqc(n, **options):
    return n.p.TQCLoss(
        n.gaussian(), n.critic(5), **{"num_qvalue_nets": 2, "alpha_init": 0.4} | options
    )


soft_case = partial(LossCase, reaches=SOFT, has_trunk=True, needs_distribution=True)
CASES = {
    "DiscreteSACLoss": soft_case(
        discrete_sac,
        steps=partial(random_steps, encoding="one_hot"),
        options=[*SHARED, UNDELAYED | {"target_entropy_weight": 0.5}],
    ),
    "REDQLoss": soft_case(
        redq,
        options=[*SHARED, UNDELAYED | {"sub_sample_len": 3}],
        differs=dict.fromkeys(
            ["loss_alpha", "entropy"], "TorchRL counts the next states too, even terminal ones"
        )
        | {"n-step": "TorchRL discounts every step once"},
    ),
    "CrossQLoss": soft_case(crossq, options=[*SHARED, {"loss_function": "l2"}]),
    "CrossQLoss normalised": LossCase(partial(crossq, normalised=True), SOFT, mixes_rows=True),
    "TQCLoss": soft_case(
        tqc, options=[*SHARED, {"delay_qvalue": False, "top_quantiles_to_drop_per_net": 0}]
    ),
}
