import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.distributions import Normal, kl_divergence

from tests.objectives.naive.oracles import UNWEIGHTED, Oracle
from tests.objectives.naive.plain import (
    ACTION,
    BATCH,
    GAMMA,
    GAUSSIAN,
    OBSERVATION,
    VALUE,
    Gaussian,
    Shape,
    frozen,
    loc_and_scale,
)
from torchrl_modules_ref import envs, modules, objectives

HORIZON, LAMBDA = 3, 0.8


def world_model(net, target, b, free_nats, delayed_clamp=False, lambda_kl=1, lambda_reco=1):
    prior, posterior = Normal(*net.prior(b.s, b.a)), Normal(*net.posterior(b.s2))
    kl, state = kl_divergence(posterior, prior).sum(-1), posterior.mean
    kl = b.mean(kl).clamp(min=free_nats) if delayed_clamp else b.mean(kl.clamp(min=free_nats))
    return {
        "loss_model_kl": lambda_kl * kl,
        "loss_model_reco": lambda_reco * b.mean((net.decoder(state) - b.s2).square().sum(-1)),
        "loss_model_reward": b.mean((net.reward(state).squeeze(-1) - b.r).square()),
    }


def actor(net, target, b, discount_loss=True):
    states, rewards = [b.s], []
    with frozen(net.dynamics, net.reward, net.value):
        for _ in range(HORIZON):
            states.append(net.dynamics(states[-1], Gaussian(*net.policy_net(states[-1])).rsample()))
            rewards.append(net.reward(states[-1]))
        later_values = net.value(torch.stack(states[1:]))
    loss, g = 0, later_values[-1]
    for t in reversed(range(HORIZON)):
        g = rewards[t] + GAMMA * ((1 - LAMBDA) * later_values[t] + LAMBDA * g)
        loss = loss - (GAMMA**t if discount_loss else 1) * g
    return {"loss_actor": b.mean(loss.squeeze(-1))}


def critic(net, target, b, discount_loss=True):
    error = (net.value(b.s).squeeze(-1) - b.value_target).square()
    loss, alive = 0, torch.ones(BATCH[0], dtype=torch.bool)
    for t in range(BATCH[1]):
        loss = loss + (GAMMA**t if discount_loss else 1) * error[:, t] * alive * b.mask[:, t]
        alive = alive & ~b.terminated[:, t]
    return {"loss_value": loss[b.mask.any(-1)].mean()}


def later(*keys):
    return [("next", key) for key in keys]


def make_world_model(w, **options):
    net, mean = w.model, later("posterior_mean")
    model = TensorDictSequential(
        w.module(net.prior, later("prior_mean", "prior_std"), reads_action=True),
        TensorDictModule(net.posterior, later(w.observation), mean + later("posterior_std")),
        TensorDictModule(net.decoder, mean, later("reco_pixels")),
        TensorDictModule(net.reward, mean, later("reward")),
    )
    loss = objectives.DreamerModelLoss(model, **options)
    loss.set_keys(pixels=w.observation)
    return loss


def make_actor(w, **options):
    net = w.model
    model = TensorDictSequential(
        TensorDictModule(net.dynamics, ["state", "action"], ["state"]),
        TensorDictModule(torch.clone, ["belief"], ["belief"]),
        TensorDictModule(net.reward, ["state"], ["reward"]),
    )
    env = envs.DreamerEnv(model, (OBSERVATION,), (1,))
    env.action_spec = w.spec
    network = TensorDictModule(net.policy_net, ["state"], ["loc", "scale"])
    policy = modules.ProbabilisticActor(network, ["loc", "scale"], distribution_class=Gaussian)
    value = modules.ValueOperator(net.value, ["state"])
    loss = objectives.DreamerActorLoss(policy, value, env, imagination_horizon=HORIZON, **options)
    return loss.make_value_estimator(gamma=GAMMA, lmbda=LAMBDA)


def starts(w, b):
    steps = TensorDict(state=b.s.clone(), belief=torch.zeros(*BATCH, 1), batch_size=BATCH)
    return steps.update(w.steps(b).select("collector", strict=False))


def make_critic(w, **options):
    value = w.module(w.model.value, ["state_value"])
    return objectives.DreamerValueLoss(value, gamma=GAMMA, **options)


LATENT, DISCOUNTS = 2 * OBSERVATION, [{}, {"discount_loss": False}]
ORACLES = {
    "DreamerModelLoss": Oracle(
        world_model,
        make_world_model,
        {
            "prior": Shape(LATENT, ACTION, loc_and_scale),
            "posterior": Shape(LATENT, end=loc_and_scale),
            "decoder": Shape(OBSERVATION),
            "reward": VALUE,
        },
        [
            {"free_nats": 1.0, "lambda_kl": 2.0, "lambda_reco": 3.0},
            {"free_nats": 0.2, "delayed_clamp": True},
        ],
        only=UNWEIGHTED,
    ),
    "DreamerActorLoss": Oracle(
        actor,
        make_actor,
        {
            "policy_net": GAUSSIAN,
            "dynamics": Shape(OBSERVATION, ACTION),
            "reward": VALUE,
            "value": VALUE,
        },
        DISCOUNTS,
        steps=starts,
        only=UNWEIGHTED
        | {"keys": ["flat"], "sharing": ["separate"]},  # as the environment has them
    ),
    "DreamerValueLoss": Oracle(
        critic,
        make_critic,
        {"value": VALUE},
        DISCOUNTS,
        steps=lambda w, b: w.steps(b).rename_key_("value_target", "lambda_target"),
        only=UNWEIGHTED,
    ),
}
