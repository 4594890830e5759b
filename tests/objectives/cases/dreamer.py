"""Dreamer's losses return a pair. A hook keeps its first half, which the suites look at."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torch import nn

from tests.objectives.cases import LossCase
from tests.parity.packages import OURS

LATENTS, REWARD = ["state", "belief"], ("task", "reward")


def first(loss, inputs, out):
    return out[0] if isinstance(out, tuple) and not isinstance(out[0], torch.Tensor) else out


def terms_only(loss):
    loss.register_forward_hook(first)
    return loss


def later(*keys):
    return [("next", key) for key in keys]


def memoryless_model(n):
    """A world model without the loop over time, which is slow to compile."""

    def gaussian(name, width, inputs):
        network = nn.Sequential(n.mlp(width, 6), n.p.NormalParamExtractor())
        return n.p.SafeModule(network, inputs, later(f"{name}_mean", f"{name}_std"))

    module, mean = n.p.SafeModule, later("posterior_mean")
    decoder = module(n.p.MLP(3, (2, 2, 2), num_cells=[5]), mean, later("reco_pixels"))
    parts = gaussian("prior", 4, ["belief"]), gaussian("posterior", 3, later("camera")), decoder
    reward = module(n.mlp(3, 1), mean, [("next", *REWARD)])
    return n.p.WorldModelWrapper(TensorDictSequential(*parts), reward)


def recurrent_model(n):
    module, latents = n.p.SafeModule, later(*LATENTS)
    prior = n.p.RSSMPrior(n.spec, 4, 4, 3, action_dim=2)
    posterior = n.p.RSSMPosterior(4, 3, rnn_hidden_dim=4, obs_embed_dim=3)
    rollout = n.p.RSSMRollout(
        module(prior, [*LATENTS, "action"], [*later("prior_mean", "prior_std"), "_", latents[1]]),
        module(
            posterior,
            later("belief", "embedding"),
            later("posterior_mean", "posterior_std", "state"),
        ),
    )
    decoder = module(n.p.MLP(7, (2, 2, 2), num_cells=[5]), latents, later("reco_pixels"))
    encoder = module(n.mlp(3, 3), later("camera"), later("embedding"))
    reward = module(n.mlp(7, 1), latents, [("next", *REWARD)])
    return n.p.WorldModelWrapper(TensorDictSequential(encoder, rollout, decoder), reward)


def model_loss(n, recurrent=False, **options):
    model = recurrent_model(n) if recurrent else memoryless_model(n)
    loss = n.p.DreamerModelLoss(model, **{"free_nats": 0.2} | options)
    loss.set_keys(reward=REWARD)  # which the model writes too, so the two change together
    return terms_only(loss)


def actor_loss(n, estimator="TDLambda", **options):
    module, keys = n.p.SafeModule, [*LATENTS, "action"]
    prior = module(n.p.RSSMPrior(n.spec, 4, 4, 3, action_dim=2), keys, ["_", "_", *LATENTS])
    model = n.p.WorldModelWrapper(prior, module(n.mlp(7, 1), LATENTS, ["reward"]))
    env = n.p.DreamerEnv(model, (3,), (4,))
    if n.p is not OURS:
        env.observation_spec = n.p.Composite(state=n.p.Unbounded(3), belief=n.p.Unbounded(4))
        env.state_spec, env.reward_spec = env.observation_spec.clone(), n.p.Unbounded(1)
    env.action_spec = n.spec
    n.source = "belief"
    network = nn.Sequential(n.mlp(4, 4), n.p.NormalParamExtractor())
    actor = n.probabilistic(network, ["loc", "scale"], n.p.IndependentNormal, None)
    critic = n.p.ValueOperator(n.mlp(7, 1), LATENTS)
    loss = n.p.DreamerActorLoss(actor, critic, env, **{"imagination_horizon": 2} | options)
    loss.make_value_estimator(n.p.ValueEstimators[estimator], gamma=0.7)
    if n.p is not OURS:  # its prior takes one batch dimension
        loss.register_forward_pre_hook(lambda _, inputs: inputs[0].reshape(-1))
    return terms_only(loss)


def latents(*batch):
    return TensorDict(state=torch.randn(*batch, 3), belief=torch.randn(*batch, 4), batch_size=batch)


def trajectories(*batch):
    after = {"camera": torch.randn(*batch, 3), "pixels": torch.randn(*batch, 2, 2, 2)}
    after[REWARD] = torch.randn(*batch, 1)
    return latents(*batch).update({"action": torch.rand(*batch, 2), "next": after})


PRIOR, POSTERIOR, DECODER = (f"world_model.module.0.module.{i}" for i in range(3))
UNMASKED = {"mask": "TorchRL counts padding"}
CASES = {
    "DreamerModelLoss": LossCase(
        model_loss,
        {
            "loss_model_kl": {PRIOR, POSTERIOR},
            "loss_model_reco": {POSTERIOR, DECODER},
            "loss_model_reward": {POSTERIOR, "world_model.module.1"},
        },
        trajectories,
        writes=(),
        options=[
            {"recurrent": True, "free_nats": 0.1},
            {"lambda_kl": 2, "lambda_reco": 3, "lambda_reward": 4, "reco_loss": "l1"},
            {"delayed_clamp": True, "reward_loss": "smooth_l1", "free_nats": 0.01},
            {"global_average": True, "free_nats": 0.05},
            {"global_average": True, "delayed_clamp": True},
        ],
        differs=UNMASKED,
        needs_time=True,
    ),
    "DreamerActorLoss": LossCase(
        actor_loss,
        {"loss_actor": {"actor_model"}},
        latents,
        writes=(),
        differs=UNMASKED | {"state": "TorchRL's λ-returns are one-step returns"},
    ),
    "DreamerValueLoss": LossCase(
        lambda n, **options: terms_only(
            n.p.DreamerValueLoss(n.p.ValueOperator(n.mlp(7, 1), LATENTS), **options)
        ),
        {"loss_value": {"value_model"}},
        lambda *batch: latents(*batch).set("lambda_target", torch.randn(*batch, 1)),
        writes=(),
        options=[{"gamma": 0.5, "value_loss": "l1"}, {"discount_loss": False}],
        differs=UNMASKED,
        needs_time=True,
    ),
}
