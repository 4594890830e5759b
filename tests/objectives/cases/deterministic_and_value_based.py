import torch
from torch import nn

from tests.objectives.cases import LossCase
from tests.steps import random_steps

TWIN = {"loss_actor": {"actor_network"}, "loss_qvalue": {"qvalue_network"}}
TWIN_OPTIONS = [
    {"num_qvalue_nets": 3, "loss_function": "l2", "reduction": "sum"},
    {"num_qvalue_nets": 1, "delay_actor": False, "delay_qvalue": False},
    {"policy_noise": 0.9, "noise_clip": 0.3, "bounds": (-0.1, 0.2), "action_spec": None},
]


def actor(n):
    return n.on_trunk(n.p.Actor(n.mlp(3, 2), in_keys=[n.source]))


def twin(name):
    return lambda n, **options: getattr(n.p, name)(
        actor(n), n.critic(), **{"action_spec": n.spec} | options
    )


def c51(n, encoding="categorical", **options):
    network = nn.Sequential(n.mlp(3, 28), nn.Unflatten(-1, (7, 4)))
    policy = n.p.DistributionalQValueActor(network, torch.linspace(-2, 4, 7), action_space=encoding)
    return n.p.DistributionalDQNLoss(policy, **{"gamma": 0.9} | options)


def qmix(n, encoding="categorical", **options):
    keys = [("agents", name) for name in ("action", "action_value", "chosen_action_value")]
    agents = n.p.SafeSequential(
        n.p.SafeModule(n.mlp(3, 4), [("agents", "observation")], [keys[1]]),
        n.p.QValueModule(encoding, keys[1], out_keys=keys),
    )
    mixer = n.p.QMixer((3,), 4, 2, "cpu")
    mixer = n.p.SafeModule(mixer, [keys[2], "observation"], ["chosen_action_value"])
    return n.p.QMixerLoss(agents, mixer, **{"action_space": encoding} | options)


def team_steps(*batch, encoding="categorical"):
    steps, agents = (
        random_steps(*batch).exclude("action"),
        random_steps(*batch, 2, encoding=encoding),
    )
    steps["next", "agents"] = agents.pop("next").select("observation")
    return steps.set("agents", agents)


CASES = {
    "DDPGLoss": LossCase(
        lambda n, **options: n.p.DDPGLoss(actor(n), n.critic(), **options),
        {"loss_actor": {"actor_network"}, "loss_value": {"value_network"}},
        options=[
            {"delay_actor": True, "loss_function": "smooth_l1", "reduction": "sum"},
            {"delay_value": False, "reduction": "none"},
        ],
        differs={"trunk": "TorchRL's target critic does not use its own trunk"},
        has_trunk=True,
    ),
    "TD3Loss": LossCase(
        twin("TD3Loss"), TWIN, options=[*TWIN_OPTIONS, {"reduction": "none"}], has_trunk=True
    ),
    "TD3BCLoss": LossCase(
        twin("TD3BCLoss"),
        TWIN,
        options=[*TWIN_OPTIONS[:-1], TWIN_OPTIONS[-1] | {"alpha": 2.5}, {"alpha": 0.7}],
        differs={
            "mask": "TorchRL counts padding in λ and in the cloning term",
            "weight": "TorchRL does not weigh the cloning term",
        },
        has_trunk=True,
    ),
    "DistributionalDQNLoss": LossCase(
        c51,
        {"loss": {"value_network"}},
        random_steps,
        differs={
            "state": "TorchRL takes one batch dimension: see parity/test_distributional_loss.py"
        },
    ),
    "QMixerLoss": LossCase(
        qmix,
        {"loss": {"local_value_network", "mixer_network"}},
        team_steps,
        options=[{"loss_function": "l1", "delay_value": False}],
        differs={"mask": "TorchRL ignores the mask"},
    ),
}
