import threading

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from torchrl_modules_ref import envs as E
from torchrl_modules_ref.data import Bounded, Unbounded


class Drift(E.EnvBase):
    def __init__(self, **options):
        super().__init__(**options)
        self.observation_spec, self.action_spec = Unbounded(1), Bounded(0, 1, 1)

    def _reset(self, tensordict, seed=None):
        if seed is not None:
            self.set_seed(seed)
        return TensorDict(observation=torch.rand(1, device=self.device))

    def _step(self, tensordict):
        x = torch.rand(1, device=self.device)
        return TensorDict(observation=x, reward=x, terminated=x > 0.7)


class Reseeding(Drift):
    def _set_seed(self, seed):
        torch.manual_seed(seed)


class GymDrift(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(0, 1, (1,), np.float32)

    def reset(self, seed=None, options=None):
        return torch.rand(1).numpy(), {}

    def step(self, action):
        return torch.rand(1).numpy(), 0.0, False, False, {}


def dream():
    keys = ["action"], ["state", "belief", "reward"]
    env = E.DreamerEnv(TensorDictModule(lambda a: torch.rand(3, 1).unbind(), *keys), (1,), (1,))
    env.action_spec = Unbounded(1)
    return env


def with_(transform):
    return lambda: E.GymEnv("CartPole-v1").append_transform(transform())


MAKERS = {
    "gym": lambda: E.GymEnv("CartPole-v1"),
    "gym vector": lambda: E.GymEnv("CartPole-v1", num_envs=2),
    "gym on torch": lambda: E.GymWrapper(GymDrift()),
    "chess": E.ChessEnv,
    "pendulum": E.PendulumEnv,
    "dream": dream,
    "own": Drift,
    "own that seeds torch": Reseeding,
    "batch": lambda: E.SerialEnv(2, Reseeding),
    "batch of arrays": lambda: E.SerialEnv(2, lambda: E.GymWrapper(GymDrift())),
    "function": with_(lambda: lambda data: data.set("noise", torch.rand(1))),
    "unary": with_(lambda: E.UnaryTransform("observation", "noise", fn=torch.rand_like)),
    "primer": with_(lambda: E.TensorDictPrimer(h=Unbounded(1), random=True)),
    "no-ops": with_(lambda: E.NoopResetEnv(5)),
}


def play(env, seed, **options):
    env.set_seed(seed)
    return env.rollout(12, break_when_any_done=False, **options)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_seed_fixes_the_environment_and_nothing_else(make):
    env, runs = make(), []
    for ambient, seed in enumerate([3, 3, 4]):
        before = torch.manual_seed(ambient).get_state()
        runs.append(play(env, seed))
        assert torch.equal(torch.get_rng_state(), before)
    assert (runs[0] == runs[1]).all()
    assert not (runs[0]["action"] == runs[2]["action"]).all()


def test_what_the_policy_draws_does_not_move_the_episodes():
    def noisy(data):
        return data.set("action", torch.rand(7)[:1])

    env = Drift()
    first, second, at_random = play(env, 0, policy=noisy), play(env, 0, policy=noisy), play(env, 0)
    assert torch.equal(first["observation"], second["observation"])
    assert torch.equal(first["observation"], at_random["observation"])
    assert not torch.equal(first["action"], second["action"])


@pytest.mark.parametrize("make", [Drift, Reseeding])
def test_one_seed_gives_everyone_other_numbers(make):
    torch.manual_seed(5)
    (env := E.SerialEnv(1, make).append_transform(lambda x: x.set("z", torch.rand(1)))).set_seed(5)
    step = env.rand_action(env.reset())
    assert (
        len({x.item() for x in (step["observation"], step["action"], step["z"], torch.rand(1))})
        == 4
    )


def test_a_seed_holds_under_transforms_that_come_later():
    def actions():
        (env := Drift()).set_seed(1)
        return env.append_transform(E.StepCounter()).rollout(5, break_when_any_done=False)["action"]

    assert torch.equal(actions(), actions())


def test_a_reset_may_seed_its_own_environment():
    env, before = Reseeding(), torch.get_rng_state()
    starts = [env.reset(seed=seed)["observation"].item() for seed in (1, 2, 1)]
    assert starts[0] == starts[2] != starts[1]
    assert torch.equal(torch.get_rng_state(), before)


def test_a_step_that_fails_gives_torch_its_state_back():
    env, before = Drift().append_transform(lambda data: torch.rand(1)[2]), torch.get_rng_state()
    with pytest.raises(IndexError):
        play(env, 0)
    assert torch.equal(torch.get_rng_state(), before)


def test_steps_that_overlap_in_two_threads_give_torch_its_state_back():
    inside, leave = [threading.Event() for _ in "ab"], [threading.Event() for _ in "ab"]

    def run(i):
        def wait(data):
            inside[i].set()
            assert leave[i].wait(10)

        (env := Drift().append_transform(wait)).set_seed(i)
        env.reset()

    before, threads = (
        torch.get_rng_state(),
        [threading.Thread(target=run, args=[i]) for i in (0, 1)],
    )
    for thread, event in zip(threads, inside, strict=True):
        thread.start()
        assert event.wait(10)
    for thread, event in zip(threads, leave, strict=True):  # the first in is the first out
        event.set()
        thread.join()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_generator_of_a_gpu(device):
    env, runs = Reseeding(device=device), []
    for ambient in range(2):
        torch.manual_seed(ambient)
        before = torch.cuda.get_rng_state()
        runs.append(play(env, 3))
        assert torch.equal(torch.cuda.get_rng_state(), before)
    assert (runs[0] == runs[1]).all()
    assert len(runs[0]["next", "observation"].unique()) == 12
