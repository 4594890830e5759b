import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential
from torch import nn
from torch.testing import assert_close

from tests.objectives.cases import call, gathered
from tests.objectives.cases.dreamer import CASES, LATENTS, later
from tests.parity import test_loss_cases
from tests.parity.packages import OURS as rl
from tests.parity.packages import THEIRS


def descend(optimizer, out):
    optimizer.zero_grad()
    sum(out.values()).backward()
    optimizer.step()


def fitted_model():
    """Fits x' = x / 2 + a, which pays x for leaving x: an action pays only a step later."""
    prior = rl.RSSMPrior(rl.Bounded(-1, 1, (1,)), 16, 8, 2, action_dim=1)
    posterior = rl.RSSMPosterior(16, 2, rnn_hidden_dim=8, obs_embed_dim=1)
    decoder, reward = rl.MLP(10, 1, depth=0), rl.MLP(10, 1, depth=0)
    model = TensorDictSequential(
        rl.RSSMRollout(
            Module(
                prior, [*LATENTS, "action"], later("prior_mean", "prior_std", "drawn", "belief")
            ),
            Module(
                posterior, later("belief", "x"), later("posterior_mean", "posterior_std", "state")
            ),
        ),
        Module(decoder, later(*LATENTS), later("reco_pixels")),
        Module(reward, later(*LATENTS), later("reward")),
    )
    loss = rl.DreamerModelLoss(model, free_nats=0)
    loss.set_keys(pixels="x")
    optimizer = torch.optim.Adam(loss.parameters(), 0.02)
    for _ in range(120):
        actions, xs = torch.rand(64, 4, 1) * 2 - 1, [torch.zeros(64, 1)]
        for action in actions.unbind(1):
            xs.append(xs[-1] / 2 + action)
        x = torch.stack(xs, 1)
        data = TensorDict(
            action=actions, next={"x": x[:, 1:], "reward": x[:, :-1]}, batch_size=[64, 4]
        )
        out, steps = loss(
            data.update({"state": torch.zeros(64, 4, 2), "belief": torch.zeros(64, 4, 8)})
        )
        descend(optimizer, out)
    step = Module(prior, [*LATENTS, "action"], ["_", "_", *LATENTS])
    env = rl.DreamerEnv(
        rl.WorldModelWrapper(step, Module(reward, LATENTS, ["reward"])),
        2,
        8,
        Module(decoder, LATENTS, ["x"]),
    )
    env.action_spec = rl.Bounded(-1, 1, (1,))
    return env, steps


def test_the_three_losses_fit_a_known_system():
    env, steps = fitted_model()
    dream = env.rollout(3, actions=[[1.0], [-1.0], [0.5]])
    assert_close(
        env.decode_obs(dream["next"])["x"][:, 0], torch.tensor([1, -0.5, 0.25]), atol=0.3, rtol=0
    )
    assert_close(dream["next", "reward"][:, 0], torch.tensor([0, 1, -0.5]), atol=0.3, rtol=0)

    def behaviour(gamma):
        network = nn.Sequential(nn.Linear(8, 1), nn.Tanh())
        actor, critic = (
            rl.Actor(network, ["belief"]),
            rl.ValueOperator(rl.MLP(10, 1, depth=0), LATENTS),
        )
        actor_loss = rl.DreamerActorLoss(actor, critic, env, imagination_horizon=3)
        actor_loss.make_value_estimator(gamma=gamma)
        value_loss = rl.DreamerValueLoss(critic, gamma=gamma)
        optimizers = [
            torch.optim.Adam(net.parameters(), 0.03, (0.8, 0.9)) for net in (actor, critic)
        ]
        for _ in range(100):
            out, dream = actor_loss(steps)
            descend(optimizers[0], out)
            descend(optimizers[1], value_loss(dream)[0])
        return dream["action"].mean(), critic(steps[:, 0].copy())["state_value"].mean()

    # With a = 1 from x = 0, the rewards are 2 − 2 / 2^t, and their sum is 4 − 8 / 3 for γ = 1/2.
    action, value = behaviour(0.5)
    assert action > 0.9
    assert abs(value - 4 / 3) < 0.35
    assert abs(behaviour(0.0)[1]) < 0.15  # the control: without the future, x = 0 is worth 0


def doubling(outputs=("state", "reward"), **options):
    def step(s, a):
        return (s + a, a, s + a > 3)[: len(outputs)]

    env = rl.DreamerEnv(Module(step, ["state", "action"], list(outputs)), 1, 1)
    actor, critic = (
        Module(nn.Linear(1, 1, False), ["state"], [k]) for k in ("action", "state_value")
    )
    actor.module.weight.data.fill_(1)
    critic.module.weight.data.fill_(3)
    loss = rl.DreamerActorLoss(actor, critic, env, **{"imagination_horizon": 3} | options)
    return loss.make_value_estimator(gamma=0.5, lmbda=0.25)


def start(*states):
    return TensorDict(state=torch.tensor(states)[:, None], batch_size=[len(states)]).set(
        "belief", torch.zeros(len(states), 1)
    )


def test_the_returns_and_their_gradient_are_the_papers():
    loss = doubling()
    out, dream = loss(start(1.0))
    weight = torch.ones((), requires_grad=True)
    returns = [3 * (1 + weight) ** 3]
    for t in (2, 1, 0):
        reward, value = weight * (1 + weight) ** t, 3 * (1 + weight) ** (t + 1)
        returns.insert(0, reward + 0.5 * (0.75 * value + 0.25 * returns[0]))
    expected = -sum(0.5**t * returns[t] for t in range(3))
    assert_close(dream["lambda_target"].flatten(), torch.stack(returns[:3]))
    assert (dream.names, dream.requires_grad) == ([None, "time"], False)
    (out["loss_actor"] + expected).backward()
    assert_close(loss.actor_model.module.weight.grad[0, 0], weight.grad)
    assert loss.value_model.module.weight.grad is None


@pytest.mark.parametrize("options", [{"imagination_horizon": 3}, {"discount_loss": False}])
def test_one_step_returns_give_torchrls_loss_and_gradients(options):
    case, options = CASES["DreamerActorLoss"], options | {"estimator": "TD0"}
    test_loss_cases.assert_agree(case, options=options)


def test_torchrl_ignores_lambda():
    reward, value = torch.tensor([[[1.0], [8.0]]]), torch.zeros(1, 2, 1)
    for package, expected in ((rl, [3, 8]), (THEIRS, [1, 8])):
        loss = CASES["DreamerActorLoss"].build(package)
        loss.make_value_estimator(gamma=0.5, lmbda=0.5)
        assert loss.lambda_target(reward, value).flatten().tolist() == expected


def test_nothing_counts_after_an_imagined_termination_or_from_padding():
    loss = doubling(["state", "reward", "terminated"])
    out, dream = loss(start(1.0, 0.1).set(("collector", "mask"), [True, False]))
    first = 1 + 0.5 * (0.75 * 6 + 0.25 * 2)
    assert dream["lambda_target"][0].flatten().tolist() == [first, 2, 0]
    assert out["loss_actor"] == -(first + 0.5 * 2)
    out, _ = rl.DreamerValueLoss(loss.value_model, gamma=0.5)(dream)
    assert out["loss_value"] == (3 - first) ** 2 + 0.5 * (6 - 2) ** 2


def test_the_actor_explores_in_its_dreams():
    loss, seen = doubling(), set()
    loss.actor_model.module.register_forward_hook(lambda *_: seen.add(rl.exploration_type().value))
    loss(start(1.0))
    assert seen == {"random"}


def test_a_transformed_environment_shapes_the_dream():
    plain = doubling(imagination_horizon=1)
    env = rl.TransformedEnv(plain.model_based_env, rl.RewardScaling(0, 10))
    loss = rl.DreamerActorLoss(plain.actor_model, plain.value_model, env, imagination_horizon=1)
    assert loss(start(1.0))[1]["next", "reward"].item() == 10


@pytest.mark.parametrize("flag", ["is_init", ("next", "done")])
def test_the_model_starts_each_episode_anew(flag):
    case = CASES["DreamerModelLoss"]
    steps = case.steps(2, 4)
    steps[flag] = (torch.arange(4) == (2 if flag == "is_init" else 1)).expand(2, 4)[..., None]
    _, latents = case.build(recurrent=True).forward(steps)
    assert (latents["belief"] == 0).all(-1).tolist() == [[False, False, True, False]] * 2
    assert_close(latents["next", "true_reward"], steps["next", "task", "reward"])
    assert not latents.requires_grad


def test_a_vector_observations_error_does_not_grow_with_the_batch():
    keys = later(
        "reco_pixels", "reward", "prior_mean", "prior_std", "posterior_mean", "posterior_std"
    )
    model = Module(lambda x: (2 * x, *[x[..., :1]] * 5), later("pixels"), keys)
    steps = TensorDict(
        next={"pixels": torch.ones(2, 3, 4), "reward": torch.ones(2, 3, 1)}, batch_size=[2, 3]
    )
    assert rl.DreamerModelLoss(model)(steps)[0]["loss_model_reco"] == 4


def test_the_environment_keeps_its_specs_and_starts_where_it_is_told():
    env = doubling().model_based_env
    env.set_specs_from_env(rl.PendulumEnv())
    assert set(env.observation_keys) == set(LATENTS)
    rl.check_env_specs(env)
    assert env.reset()["state"].tolist() == [0]
    assert env.reset(start(1.0, 2.0))["state"].tolist() == [[1], [2]]
    assert env.reset(start(1.0, 2.0).set("_reset", [[True], [False]]))["state"].tolist() == [
        [0],
        [2],
    ]
    with pytest.raises(ValueError, match="obs_decoder"):
        env.decode_obs(start(1.0))
    env.obs_decoder = Module(torch.neg, ["state"], ["x"])
    assert env.decode_obs(start(1.0).set("action", [[2.0]]), True)["x"].item() == -3


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("DreamerModelLoss", ("next", "task", "reward")),
        ("DreamerModelLoss", ("next", "pixels")),
        ("DreamerValueLoss", "lambda_target"),
    ],
)
def test_shapes_that_would_broadcast_are_refused(name, key):
    steps = CASES[name].steps(2, 2)
    with pytest.raises(ValueError, match=key if isinstance(key, str) else key[-1]):
        call(CASES[name].build(), steps.set(key, steps[key][..., 0]))


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("DreamerModelLoss", "free_nats", -1),
        ("DreamerModelLoss", "reco_loss", "l3"),
        ("DreamerActorLoss", "imagination_horizon", 0),
        ("DreamerValueLoss", "gamma", 2),
    ],
)
def test_bad_options(name, option, value):
    with pytest.raises(ValueError, match=option):
        CASES[name].build(**{option: value})


@pytest.mark.slow
def test_the_recurrent_model_compiles_whole(monkeypatch):
    # Compiled code drops the prior's unused draw, which would shift the random stream.
    monkeypatch.setattr(torch, "randn_like", lambda x: (50 * x.detach().mean() + x.detach()).sin())
    case = gathered()["DreamerModelLoss"]
    loss, steps = case.build(recurrent=True, free_nats=0.0), case.steps(3, 2)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(steps).to_dict(), loss(steps).to_dict())
