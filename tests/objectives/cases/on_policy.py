import torch

from tests.objectives.cases import LossCase
from tests.objectives.networks import continuous_steps

ACTOR, CRITIC = {"actor_network"}, {"critic_network"}
NO_ENTROPY = {"loss_objective": ACTOR, "loss_critic": CRITIC}
TERMS = NO_ENTROPY | {"loss_entropy": ACTOR}
OLD_VALUE = ("critic", "value")


def single_numbers(*keys):
    reason = "One number for the batch here, and a tensor in TorchRL"
    return dict.fromkeys(["explained_variance", *keys], reason)


def trajectories(*batch):
    steps = continuous_steps(*batch).set("action_log_prob", 0.5 * torch.randn(batch) - 2.2)
    return steps.update({"loc": torch.randn(*batch, 2) / 3, "scale": torch.rand(*batch, 2) + 0.5})


def estimated(*batch):
    steps = trajectories(*batch)
    for key in ("advantage", "value_target", OLD_VALUE):
        steps.set(key, torch.randn(*batch, 1))
    return steps


def case(name, reaches=TERMS, steps=estimated, defaults=(), **traits):
    def make(n, **options):
        options = dict(defaults) | options
        estimator = options.pop("estimator", None)
        key = OLD_VALUE if options.get("clip_value") else "state_value"
        critic = n.on_trunk(n.p.ValueOperator(n.mlp(3, 1), [n.source], [key]))
        loss = getattr(n.p, name)(n.gaussian(return_log_prob=True), critic, **options)
        loss.set_keys(value=key)
        if estimator or steps is trajectories:
            loss.make_value_estimator(n.p.ValueEstimators[estimator or "GAE"], gamma=0.9)
        return loss

    return LossCase(make, reaches, steps, writes=(), needs_distribution=True, **traits)


COMMON = [
    {"reduction": "none", "loss_critic_type": "l2"},
    {"reduction": "sum", "clip_value": 0.3},
    {"trunk": True},
]
WEIGHTS = [{"entropy_coeff": 0.3, "critic_coeff": 0.4}, {"entropy_bonus": False}]
RATIOS = [
    {"max_importance_ratio": 1.1},
    {"delay_actor": True},
    {"delay_actor": True, "max_importance_ratio": 1.1},
    {"normalize_advantage": True},
    {"normalize_advantage": True, "normalize_advantage_exclude_dims": (-2,)},
]

CASES = {
    "ReinforceLoss": case(
        "ReinforceLoss", {"loss_actor": ACTOR, "loss_value": CRITIC}, options=COMMON
    ),
    "ReinforceLoss with its estimator": case(
        "ReinforceLoss",
        {"loss_actor": ACTOR, "loss_value": CRITIC},
        trajectories,
        options=[{"delay_value": True}, {"estimator": "TD0"}, {"estimator": "TDLambda"}],
        has_trunk=True,
        needs_time=True,
    ),
    "A2CLoss": case("A2CLoss", options=[*COMMON, *WEIGHTS, {"critic_coeff": None}]),
    "A2CLoss with V-trace": case(
        "A2CLoss",
        TERMS,
        trajectories,
        {"estimator": "VTrace"},
        needs_time=True,
        differs={"state": "TorchRL scores a new action, and not the stored one"},
    ),
    # The entropy shares the actor's graph, and a trunk's test goes back through each term in turn.
    "PPOLoss": case(
        "PPOLoss",
        NO_ENTROPY,
        defaults={"entropy_bonus": False},
        options=[*COMMON, *RATIOS, {"entropy_bonus": True, "log_explained_variance": False}],
        differs=single_numbers(),
        has_trunk=True,
    ),
    "ClipPPOLoss": case(
        "ClipPPOLoss",
        defaults={"clip_value": True},
        options=[*COMMON, *WEIGHTS, *RATIOS, {"clip_epsilon": (0.1, 0.3), "clip_value": False}],
        differs=single_numbers("ESS"),
        inductor=True,
    ),
    "ClipPPOLoss decoupled and normalised": case(
        "ClipPPOLoss",
        defaults=RATIOS[2] | RATIOS[3],
        differs=single_numbers("ESS")
        | {"mask": "TorchRL's mean and deviation of the advantage count padding"},
    ),
    "KLPENPPOLoss": case(
        "KLPENPPOLoss",
        differs=single_numbers("kl") | {"state": "TorchRL's gradient has the next call's β"},
    ),
    "KLPENPPOLoss with a fixed penalty": case(
        "KLPENPPOLoss",
        defaults={"beta": 3.0, "increment": 1, "decrement": 1},
        options=[*COMMON, *RATIOS],
        differs=single_numbers("kl"),
    ),
}
