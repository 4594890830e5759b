import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torch import nn
from torch.testing import assert_close

from tests.objectives.cases import call, gathered
from tests.objectives.fitting import fit
from tests.objectives.networks import continuous_steps
from torchrl_modules_ref.data import Bounded, Composite, Unbounded
from torchrl_modules_ref.modules import MLP, Actor, GRUModule, SafeModule, ValueOperator
from torchrl_modules_ref.objectives import DDPGLoss, TD3BCLoss, TD3Loss

DDPG, TD3, TD3BC = (gathered()[name] for name in ("DDPGLoss", "TD3Loss", "TD3BCLoss"))
STATE_ACTION = ["observation", "action"]


class Quadratic(nn.Linear):
    def __init__(self):
        super().__init__(3, 1, bias=False)

    def forward(self, state, action):
        return super().forward(torch.cat([state, action, action.square()], -1))


def learnt(kind, actions, terminates=False, **options):
    """Returns the action and its value, where the one state pays 1 − (a − 0.5)² and γ is 0.5."""
    ones, actions = torch.ones(len(actions), 1), actions.unsqueeze(-1)
    later = {"observation": ones, "reward": 1 - (actions - 0.5) ** 2, "done": ones.bool()}
    later["terminated"] = ones.bool() & terminates
    steps = TensorDict(observation=ones, action=actions, next=later, batch_size=[len(ones)])
    actor = Actor(nn.Sequential(nn.Linear(1, 1, bias=False), nn.Tanh()))
    critic = ValueOperator(Quadratic(), STATE_ACTION)
    fit(kind(actor, critic, **options).make_value_estimator(gamma=0.5), steps, 150, 0.1)
    out = critic(actor(steps[0]))
    return out["action"].item(), out["state_action_value"].item()


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize(("kind", "options"), [(DDPGLoss, {}), (TD3Loss, {"bounds": (-1, 1)})])
def test_learns_the_best_action_and_its_value_through_a_time_limit(kind, options, terminates):
    """TD3's noise costs σ² = 0.04 of each later reward. The control ends at the time limit."""
    action, value = learnt(kind, torch.linspace(-1, 1, 64), terminates, **options)
    assert action == pytest.approx(0.5, abs=0.02)
    assert value == pytest.approx(1 if terminates else 1.96 if options else 2, abs=0.02)


@pytest.mark.parametrize(("alpha", "expected"), [(2, 0.2576), (0, 0)])
def test_td3_bc_improves_on_its_data_unless_it_only_imitates(alpha, expected):
    """The data's mean is 0, so a = λ (0.5 − a), with λ = α / Q and Q = 2 − 2 (a − 0.5)²."""
    options = {"alpha": alpha, "bounds": (-1, 1), "policy_noise": 0}
    action, _ = learnt(TD3BCLoss, torch.linspace(-1, 1, 16), **options)
    assert action == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("kind", [TD3Loss, TD3BCLoss])
def test_each_element_gets_its_own_noise_within_both_limits(kind):
    def critic(action):
        seen.append(action)
        return action[..., :1]

    seen, options = [], {"bounds": (-1, torch.tensor([1, 0.1])), "noise_clip": 0.6}
    options["policy_noise"] = 0.2
    actor = Actor(lambda x: 0 * x[..., :2])
    loss = kind(actor, ValueOperator(critic, ["action"]), delay_qvalue=False, **options)
    loss(continuous_steps(4000))
    noise = seen[0]
    assert noise[:, 0].std().item() == pytest.approx(0.2, abs=0.01)
    assert noise.T.corrcoef()[0, 1].abs() < 0.06
    assert_close(noise.aminmax(dim=0), (torch.tensor([-0.6, -0.6]), torch.tensor([0.6, 0.1])))


def test_td3_bc_masks_and_weighs_both_parts_of_the_actors_loss():
    loss, steps = TD3BC.build(), continuous_steps(6)
    out = loss.qvalue_network(loss.actor_network(steps[:4].clone()))
    q, weight = out["state_action_value"][:, 0], torch.rand(6)
    each = (out["action"] - steps["action"][:4]).square().mean(-1) - 2.5 * q / q.abs().mean()
    steps.update({"priority_weight": weight, ("collector", "mask"): torch.arange(6) < 4})
    assert_close(loss(steps)["loss_actor"], each @ weight[:4] / weight[:4].sum())


def test_td3_bc_only_imitates_while_every_value_is_zero():
    loss = TD3BC.build()
    for weight in loss.qvalue_network.parameters():
        weight.data.zero_()
    out = loss(continuous_steps(6))
    assert_close(out["loss_actor"], out["bc_loss"])


def test_ddpg_target_critic_uses_its_own_trunk():
    loss, steps = DDPG.build(trunk=True), continuous_steps(6)
    loss.actor_network[0].module.weight.data += 1
    later = steps["next"].clone()
    later["action"] = loss.actor_network(later.clone())["action"]
    value = loss.target_value_network(later)["state_action_value"] * ~later["terminated"]
    assert_close(loss(steps)["target_value"], (later["reward"] + 0.99 * value)[:, 0])


@pytest.mark.parametrize("kind", [DDPGLoss, TD3Loss, TD3BCLoss])
def test_agents_under_nested_keys_count_as_rows(kind):
    def run(steps, *group):
        torch.manual_seed(0)
        state, action, value = ((*group, k) for k in (*STATE_ACTION, "state_action_value"))
        actor = Actor(nn.Linear(3, 2), in_keys=[state], out_keys=[action])
        critic = ValueOperator(MLP(5, 1, num_cells=[]), [state, action], [value])
        spec = Composite({action: Bounded(-1, 1, (7, 2))}, shape=(7,))  # of 7 environments
        loss = kind(actor, critic, **{} if kind is DDPGLoss else {"action_spec": spec})
        roles = {"state_action_value", "action", "reward", "done", "terminated"}
        loss.set_keys(**{k: (*group, k) for k in roles & set(vars(loss.tensor_keys))})
        return loss(steps).to_dict(), steps["td_error"]

    flat = continuous_steps(4, 3)
    team = TensorDict(agents=flat.exclude("next"), next={"agents": flat["next"]}, batch_size=[4])
    assert_close(run(team, "agents"), run(flat))


def test_ddpg_takes_an_action_in_parts():
    plain, steps = DDPG.build(), continuous_steps(6)
    split = SafeModule(lambda x: x.split(1, -1), ["action"], ["left", "right"])
    critic = ValueOperator(plain.value_network.module, ["observation", "left", "right"], ["q"])
    loss = DDPGLoss(TensorDictSequential(plain.actor_network, split), critic)
    loss.set_keys(state_action_value="q")
    assert_close(loss(split(steps.clone()).exclude("action")).to_dict(), plain(steps).to_dict())


@pytest.mark.parametrize(
    ("kind", "options"), [(DDPGLoss, {}), (TD3Loss, {"bounds": (-9, 9), "policy_noise": 0})]
)
def test_a_recurrent_actor_remembers_the_episode_at_next_states(kind, options):
    rnn = GRUModule(input_size=3, hidden_size=2, in_key="observation", out_key="action")
    critic = ValueOperator(lambda action: action.sum(-1, keepdim=True), ["action"], ["q"])
    steps, seen = continuous_steps(2, 4), torch.randn(2, 5, 3)
    steps["observation"], steps["next", "observation"] = seen[:, :-1], seen[:, 1:]
    steps["is_init"] = (torch.arange(4) == 0).expand(2, 4).unsqueeze(-1)
    steps["next", "done"] = steps["next", "terminated"] = torch.zeros(2, 4, 1, dtype=torch.bool)
    loss = kind(rnn, critic, **options)
    loss.set_keys(state_action_value="q")
    out, q = loss(steps), rnn.gru(seen)[0].sum(-1)
    assert_close(out["loss_actor"], -q[:, :-1].mean())
    assert_close(out["target_value"], steps["next", "reward"][..., 0] + 0.99 * q[:, 1:])


def renamed_action():
    loss = TD3.build()
    loss.set_keys(action="observation")
    return loss


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: TD3.build(bounds=(-1, 1)), ValueError, "either action_spec or bounds"),
        (lambda: TD3.build(action_spec=None), ValueError, "either action_spec or bounds"),
        (lambda: TD3.build(action_spec=None, bounds=(1, -1)), ValueError, "low <= high"),
        (lambda: TD3.build(action_spec=Unbounded(2)), TypeError, "must be Bounded"),
        (lambda: TD3.build(action_spec=Bounded(0, 1, (3, 1, 2))), ValueError, "one environment"),
        (lambda: TD3.build(noise_clip=-1), ValueError, "noise_clip must be at least 0"),
        (lambda: TD3BC.build(alpha=torch.nan), ValueError, "alpha must be at least 0"),
        (renamed_action, KeyError, "to write 'observation', but it writes .'action'."),
        (lambda: DDPGLoss(nn.Linear(3, 2), None), TypeError, "Wrap it in an Actor"),
        (lambda: DDPGLoss(Actor(abs), [ValueOperator(abs)]), TypeError, "one value_network"),
        (lambda: DDPGLoss(Actor(abs), ValueOperator(abs)), ValueError, "Add the action"),
        (
            lambda: DDPGLoss(Actor(abs), ValueOperator(lambda s, a: a.sum(-1), STATE_ACTION)),
            ValueError,
            r"'state_action_value' has shape \[4\]",
        ),
        (
            lambda: TD3BCLoss(Actor(nn.Linear(3, 1)), ValueOperator(abs), bounds=(0, 1)).actor_loss,
            KeyError,
            "to write 'state_action_value'",
        ),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        call(make(), continuous_steps(4))


def test_td3_bc_refuses_a_stored_action_that_would_broadcast():
    with pytest.raises(ValueError, match=r"'action' has shape \[2\]"):
        TD3BC.build().actor_loss(continuous_steps(2).set("action", torch.zeros(2)))
