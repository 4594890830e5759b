import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from tests.objectives.cases import gathered
from tests.objectives.fitting import fit
from torchrl_modules_ref.modules import GRUModule, QMixer, QValueActor, SafeModule, SafeSequential
from torchrl_modules_ref.objectives import QMixerLoss

CASE = gathered()["QMixerLoss"]
ACTION, VALUES, CHOSEN = (("agents", k) for k in ("action", "action_value", "chosen_action_value"))


def team(network, mixer, *state):
    keys = {"action_key": ACTION, "action_value_key": VALUES, "chosen_action_value_key": CHOSEN}
    agents = QValueActor(network, action_space="categorical", **keys)
    return QMixerLoss(agents, SafeModule(mixer, [CHOSEN, *state], ["chosen_action_value"]))


def added(values):
    return values.sum(-2)


@pytest.mark.parametrize("additive", [False, True])
def test_solves_the_two_step_game_unless_the_mixer_only_adds(additive):
    """Agent 0 picks a game that always pays 7, or one that pays 8 only if both play 1.

    The best sum gives that pair 6.5. Payoffs are in quarters here.
    """
    state, action = torch.arange(12) // 4, torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]] * 3)
    reward = torch.tensor([0.0] * 4 + [7] * 4 + [0, 1, 1, 8]).unsqueeze(-1) / 4
    later = {"observation": torch.eye(3)[1 + action[:, 0]], "reward": reward}
    later["done"] = (state > 0).unsqueeze(-1)
    steps = TensorDict({"observation": torch.eye(3)[state], ACTION: action, "next": later}, [12])
    network = nn.Sequential(nn.Linear(3, 4, bias=False), nn.Unflatten(-1, (2, 2)))
    nn.init.zeros_(network[0].weight)
    loss = (
        team(network, added)
        if additive
        else team(network, QMixer((3,), 8, 2, "cpu"), "observation")
    )
    fit(loss.make_value_estimator(gamma=1), steps, 150, 0.05)
    start = loss.mixer_network(loss.local_value_network(steps[0]))
    assert start[ACTION][0] == (0 if additive else 1)
    assert 4 * start["chosen_action_value"].item() == pytest.approx(7 if additive else 8, abs=0.2)


def test_padding_is_left_out():
    loss, steps = CASE.build(), CASE.steps(6)
    expected = loss(steps[:4])["loss"]
    assert_close(loss(steps.set(("collector", "mask"), torch.arange(6) < 4))["loss"], expected)


def test_one_hot_actions_give_the_same_loss():
    steps = CASE.steps(6)
    expected = CASE.build()(steps)["loss"]
    steps[ACTION] = nn.functional.one_hot(steps[ACTION], 4)
    assert_close(CASE.build(encoding="one_hot")(steps)["loss"], expected)


def test_recurrent_agents_remember_the_episode_at_next_states():
    rnn = GRUModule(input_size=3, hidden_size=8, in_key="observation", out_key="memory")
    network = SafeSequential(rnn, SafeModule(nn.Unflatten(-1, (2, 4)), ["memory"], [VALUES]))
    steps, seen = CASE.steps(2, 4), torch.randn(2, 5, 3)
    steps["observation"], steps["next", "observation"] = seen[:, :-1], seen[:, 1:]
    steps["is_init"] = (torch.arange(4) == 0).expand(2, 4).unsqueeze(-1)
    steps["next", "done"] = steps["next", "terminated"] = torch.zeros(2, 4, 1, dtype=torch.bool)
    q = rnn.gru(seen)[0].unflatten(-1, (2, 4))
    taken = q[:, :-1].gather(-1, steps[ACTION].unsqueeze(-1)).sum(-2)
    target = steps["next", "reward"] + 0.99 * q[:, 1:].amax(-1, keepdim=True).sum(-2)
    assert_close(team(network, added)(steps)["loss"], (taken - target).square().mean())


def test_a_key_that_the_mixer_does_not_read_is_refused():
    loss = CASE.build()
    loss.set_keys(local_value=VALUES)
    with pytest.raises(KeyError, match="the mixer must read it"):
        loss(CASE.steps(4))


def test_a_reward_for_each_agent_is_refused():
    with pytest.raises(ValueError, match=r"'reward'\) has shape \[2, 2, 1\]"):
        CASE.build()(CASE.steps(2).set(("next", "reward"), torch.ones(2, 2, 1)))
