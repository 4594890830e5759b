from functools import partial

import torch
from tensordict.nn import TensorDictModule

from tests.objectives.naive.oracles import Oracle, prepared
from tests.objectives.naive.plain import CHOICES, GAMMA, PER_CHOICE, Shape, chosen, distance
from tests.objectives.naive.wrapping import Wrapper
from torchrl_modules_ref import modules, objectives

ATOMS, AGENTS = 5, 2


def dqn(net, target, b, double_dqn=False, loss_function="l2"):
    q = chosen(net.q(b.s), b.a)
    with torch.no_grad():
        q2 = target.q(b.s2)
        best = (net.q(b.s2) if double_dqn else q2).argmax(-1)
        y = b.r + b.discount * chosen(q2, best)
    return {"loss": b.mean(distance(loss_function, q, y)), "td_error": (q - y).square()}


def support():
    return torch.linspace(-2, 2, ATOMS)  # 1 apart


def c51(net, target, b):
    z = support()
    log_p = chosen(net.q(b.s).log_softmax(-2), b.a[..., None])
    with torch.no_grad():
        best = (net.q(b.s2).softmax(-2) * z[:, None]).sum(-2).argmax(-1)
        p2 = chosen(target.q(b.s2).softmax(-2), best[..., None])
        returns = (b.r[..., None] + b.discount[..., None] * z).clamp(z[0], z[-1])
        m = torch.stack([((1 - (returns - atom).abs()).clamp(0, 1) * p2).sum(-1) for atom in z], -1)
    loss = -(m * log_p).sum(-1)
    return {"loss": b.mean(loss), "td_error": loss}


def views(s):
    """What each agent sees of the state."""
    return torch.stack([s, s.cos()], -2)


def actions(b):
    return torch.stack([b.a, b.a.flip(0)], -1)


def qmix(net, target, b):
    q = net.mixer(b.s, chosen(net.q(views(b.s)), actions(b))).squeeze(-1)
    y = b.r + b.discount * target.mixer(b.s2, target.q(views(b.s2)).amax(-1)).squeeze(-1)
    return {"loss": b.mean((q - y).square()), "td_error": (q - y).square()}


def make_dqn(kind, w, **options):
    loss = kind(w.greedy(w.model.q), action_space="categorical", **options)
    keys = {"action_value": w.key("action_value"), "value": w.key("chosen_action_value")}
    return prepared(loss, action=w.action, **keys)


def make_c51(w):
    key = w.key("action_value")
    network = modules.SafeSequential(
        w.module(w.model.q, [key]),
        TensorDictModule(torch.nn.LogSoftmax(-2), [key], [key]),
        modules.DistributionalQValueModule("categorical", support(), key, out_keys=[w.action, key]),
    )
    loss = objectives.DistributionalDQNLoss(network, gamma=GAMMA)
    loss.set_keys(action=w.action, action_value=key)
    return loss


def make_qmix(w):
    local = w.key("chosen_action_value")
    mixer = modules.SafeSequential(
        TensorDictModule(lambda q: q.squeeze(-1), [local], ["local"]),
        TensorDictModule(w.model.mixer, ["state", "local"], ["chosen_action_value"]),
    )
    return prepared(objectives.QMixerLoss(w.greedy(w.model.q), mixer, action_space="categorical"))


def team_steps(w, b):
    steps = Wrapper.steps(w, b).exclude("agents", ("next", "agents"))
    steps.update({"state": b.s, w.observation: views(b.s), w.action: actions(b)})
    steps["next"].update({"state": b.s2, w.observation: views(b.s2)})
    for part in (steps, steps["next"]):
        part["agents"].batch_size = [*steps.shape, AGENTS]
    return steps.clone()


ORACLES = {
    "DQNLoss": Oracle(
        dqn,
        partial(make_dqn, objectives.DQNLoss),
        {"q": PER_CHOICE},
        [{}, {"double_dqn": True, "loss_function": "smooth_l1"}],
        discrete=True,
    ),
    "DistributionalDQNLoss": Oracle(
        c51,
        make_c51,
        {"q": Shape(ATOMS * CHOICES, end=lambda x: x.unflatten(-1, (ATOMS, CHOICES)))},
        discrete=True,
    ),
    "QMixerLoss": Oracle(
        qmix,
        make_qmix,
        {"q": PER_CHOICE, "mixer": Shape(1, AGENTS)},
        discrete=True,
        steps=team_steps,
        only={"keys": ["nested"]},
    ),
}
