"""Losses, recurrent modules and transforms on the batches that users really give them."""

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torch.testing import assert_close

from tests.order.episodes import IDS, MASK, episode
from torchrl_modules_ref import collectors, data, envs, modules, objectives
from torchrl_modules_ref.objectives import value

SLICE_END = ("collector", "slice_end")
CRITIC = modules.ValueOperator(lambda s: 10 * s.sum(-1, keepdim=True))
GAE = value.GAE(gamma=0.9, lmbda=0.8, value_network=CRITIC)


def q_network(*before):
    key = "features" if before else "observation"
    head = nn.Linear(3 if before else 2, 2)
    return TensorDictSequential(
        *before, modules.QValueActor(head, in_keys=[key], action_space="categorical")
    )


def test_a_time_limit_bootstraps_where_terminated_is_not_stored():
    steps = episode(1, "truncated").exclude(("next", "terminated"))
    reward, later = steps["next", "reward"], steps["next", "observation"]
    assert_close(GAE(steps.copy())["value_target"], reward + 0.9 * CRITIC(later))

    network = q_network()
    loss = objectives.DQNLoss(network, action_space="categorical", loss_function="l1")
    loss.make_value_estimator(gamma=0.9)
    q, next_q = (
        network(x.select("observation"))["action_value"][0] for x in (steps, steps["next"])
    )
    wanted = q[steps["action"][0]] - reward.squeeze() - 0.9 * next_q.max()
    assert_close(loss(steps)["loss"], wanted.abs())


def test_reward_to_go_refuses_part_of_an_episode_and_stores_nothing():
    buffer = data.TensorDictReplayBuffer(transform=envs.Reward2GoTransform(1.0, out_keys=["to_go"]))
    steps = episode(6, "terminated").set(("next", "reward"), torch.ones(6, 1))
    with pytest.raises(ValueError, match="set_truncated=True"):
        buffer.extend(steps[:3])
    assert not len(buffer)
    buffer.extend(steps)
    assert buffer["to_go"].flatten().tolist() == [6, 5, 4, 3, 2, 1]


def test_shuffled_steps_are_refused_although_their_ids_agree():
    with pytest.raises(ValueError, match="do not follow"):
        GAE(episode(20)[torch.randperm(20)])


def test_an_end_mark_vouches_for_augmented_observations():
    steps = episode(6).exclude(IDS)
    steps["observation"] += 0.1
    with pytest.raises(ValueError, match="slice_end"):
        GAE(steps.copy())
    marked = GAE(steps.copy().set(SLICE_END, (steps["serial"] == 5)[:, None]))
    assert_close(marked["advantage"], GAE(steps.unsqueeze(0))["advantage"][0])


def test_a_trace_refuses_steps_that_look_ahead_already():
    steps = data.MultiStep(0.9, 3)(episode(6))
    with pytest.raises(ValueError, match="MultiStep"):
        GAE(steps.copy())
    one_step = value.TD0Estimator(gamma=0.9, value_network=CRITIC)(steps)
    later = CRITIC(steps["next", "observation"])
    assert_close(
        one_step["value_target"], steps["next", "reward"] + steps["gamma"][:, None] * later
    )


@pytest.mark.parametrize("kind", [modules.GRUModule, modules.LSTMModule])
def test_recurrent_ppo_has_ratios_of_one_on_shuffled_steps(kind):
    policy = TensorDictSequential(
        modules.SafeModule(lambda th: th.unsqueeze(-1), ["th"], ["observation"]),
        kind(1, 4, in_key="observation", out_key="features"),
        modules.SafeModule(
            nn.Sequential(nn.Linear(4, 2), modules.NormalParamExtractor()),
            ["features"],
            ["loc", "scale"],
        ),
    )
    policy = modules.ProbabilisticActor(
        policy, ["loc", "scale"], distribution_class=modules.TanhNormal, return_log_prob=True
    )
    env = (
        envs.PendulumEnv()
        .append_transform(envs.StepCounter(7))
        .append_transform(envs.InitTracker())
    )
    steps = next(iter(collectors.Collector(env, policy, frames_per_batch=30)))
    steps["advantage"] = torch.ones(30, 1)
    loss = objectives.ClipPPOLoss(policy, None, entropy_bonus=False, reduction="none")
    for rows in (torch.arange(30), torch.randperm(30)[:12], torch.randperm(30).view(5, 6)):
        terms = loss(steps[rows])["loss_objective"]
        assert_close(terms, -torch.ones_like(terms), atol=1e-4, rtol=0)


def test_a_recurrent_n_step_target_has_seen_the_steps_between():
    gru = nn.GRU(2, 3, batch_first=True)
    network = q_network(modules.GRUModule(gru=gru, in_key="observation", out_key="features"))
    steps = episode(6, "truncated").set("is_init", (torch.arange(6) == 0)[:, None])
    steps["next", "reward"].zero_()
    seen = torch.cat([steps["observation"], steps["next", "observation"][-1:]])
    q = network[-1](gru(seen)[0])[1]
    later = torch.tensor([3, 4, 5, 6, 6, 6])
    wanted = q[torch.arange(6), steps["action"]] - 0.9 ** (later - torch.arange(6)) * q[later].amax(
        -1
    )
    loss = objectives.DQNLoss(
        network, action_space="categorical", loss_function="l1", reduction="none"
    )
    loss.make_value_estimator(gamma=0.9)
    assert_close(loss(data.MultiStep(0.9, 3)(steps))["loss"].flatten(), wanted.abs())
    with pytest.raises(ValueError, match="needs the memory"):
        loss(data.MultiStep(0.9, 3)(steps)[:4])


def test_compiled_code_stops_a_trace_where_the_trajectory_changes():
    steps = torch.cat([episode(4), episode(3, number=1)])
    compiled = torch.compile(GAE, backend="eager", fullgraph=True)
    wanted = torch.cat([GAE(part)["advantage"] for part in steps.split([4, 3])])
    assert_close(compiled(steps.copy())["advantage"], wanted)


def test_steps_that_are_masked_for_a_burn_in_still_build_the_memory():
    gru = modules.GRUModule(2, 3, in_key="observation", out_key="features")
    steps = episode(6).set("is_init", torch.zeros(6, 1, dtype=torch.bool))
    with modules.set_recurrent_mode():
        wanted = gru(steps.copy())["features"]
        assert_close(gru(steps.set(MASK, torch.arange(6) > 2))["features"], wanted)


@pytest.mark.parametrize("fill", [torch.zeros_like, torch.clone])
def test_padding_that_seems_to_follow_is_no_step(fill):
    steps = episode(4).set(MASK, torch.ones(4, dtype=torch.bool))
    steps["next", "observation"][-1] = fill(steps["observation"][-1])
    padding = steps[-1:].apply(fill).set(MASK, torch.tensor([False]))
    padding["next", "reward"] += 100
    assert_close(GAE(torch.cat([steps, padding]))["advantage"][:4], GAE(steps)["advantage"])
