"""What every transform promises."""

import copy
import io
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict

from tests.contract.rules import public_subclasses
from tests.envs.toys import Ticker, steady
from tests.envs.transforms.cases import CASES
from tests.steps import assert_same
from torchrl_modules_ref import data, envs
from torchrl_modules_ref.envs import SerialEnv, Transform, TransformedEnv, check_env_specs

OURS = SimpleNamespace(**vars(data) | vars(envs))
LENGTHS = [{"length": 2}, {"length": 3}, {"length": 5}]
# These mix the rows of a batch, or refuse one.
NOT_ROW_BY_ROW = ["VecNorm", "VecNormV2", "NoopResetEnv", "TrajCounter", "RNDTransform"]
NOT_ROW_BY_ROW += ["RewardNorm"]
# These change the course of an episode, or learn from it, so stored steps come out differently.
NOT_REPLAYABLE = ["FrameSkipTransform", "NoopResetEnv", "VecNorm", "StepCounter", "Compose"]
NOT_REPLAYABLE += ["VecNormV2", "VecNormV2 stateless", "TrajCounter", "RewardNorm"]
NOT_REPLAYABLE += ["BatchSizeTransform"]  # whose function would see time as a batch dimension


def cases(but=()):
    return pytest.mark.parametrize("name", [name for name in CASES if name not in but])


def play(env, steps=9):
    return env.rollout(steps, steady(env), break_when_any_done=False)


def test_every_transform_has_a_case():
    tested_elsewhere = {"EndOfLifeTransform", "Reward2GoTransform", "Tokenizer"}
    tested_elsewhere |= {"ObservationTransform", "PixelRenderTransform", "VideoRecorder"}
    tested_elsewhere |= {"DreamerDecoder"}  # which needs a DreamerEnv
    # These are for buffers, and refuse an environment.
    tested_elsewhere |= {"BurnInTransform", "MultiStepTransform", "RandomCropTensorDict"}
    assert {cls.__name__ for cls in public_subclasses(Transform)} - tested_elsewhere <= set(CASES)


@cases()
def test_specs_stay_true_and_the_bases_stay_as_they_were(name):
    base = Ticker()
    before = base.specs.clone()
    check_env_specs(TransformedEnv(base, CASES[name](OURS)))
    assert base.specs == before


@cases(but=NOT_ROW_BY_ROW)
def test_after_a_batch_equals_inside_it_through_partial_resets(name):
    outside = TransformedEnv(SerialEnv(3, Ticker, create_env_kwargs=LENGTHS), CASES[name](OURS))
    inside = SerialEnv(
        3,
        lambda length: TransformedEnv(Ticker(length), CASES[name](OURS)),
        create_env_kwargs=LENGTHS,
    )
    assert outside.specs == inside.specs
    assert_same(play(outside), play(inside))
    assert_same(
        *(env.rollout(9, steady(env), break_when_all_done=True) for env in (outside, inside))
    )
    check_env_specs(outside)


@cases()
def test_state_dict_resumes_in_the_middle_of_an_episode(name):
    env = TransformedEnv(Ticker(length=7), CASES[name](OURS))
    state = env.step_mdp(play(env, 2)[..., -1])
    torch.save(env.state_dict(), file := io.BytesIO())
    resumed = TransformedEnv(copy.deepcopy(env.base_env), CASES[name](OURS))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    runs = []
    for twin in (copy.deepcopy(env), resumed, env):
        torch.manual_seed(0)
        runs.append(
            twin.rollout(
                9, steady(twin), auto_reset=False, tensordict=state, break_when_any_done=False
            )
        )
    assert_same(runs[0], runs[2])
    assert_same(runs[1], runs[2])


@cases(but=NOT_REPLAYABLE)
def test_stored_steps_come_out_as_they_would_online(name):
    env = TransformedEnv(SerialEnv(3, Ticker, create_env_kwargs=LENGTHS), CASES[name](OURS))
    online, raw = play(env), play(SerialEnv(3, Ticker, create_env_kwargs=LENGTHS))
    raw["reward"] = raw["next", "reward"]
    if name == "RewardSum":
        del raw["reward"]
    offline = CASES[name](OURS)(raw)
    assert_same(offline.select(*env.observation_keys), online.select(*env.observation_keys))


@cases()
def test_a_clone_belongs_to_nobody(name):
    env = TransformedEnv(Ticker(), transform := CASES[name](OURS))
    play(env)
    assert transform.clone().parent is None
    assert transform.container is env
    check_env_specs(TransformedEnv(Ticker(), transform.clone()))
    with pytest.raises(ValueError, match="clone"):
        TransformedEnv(Ticker(), transform)


@cases(but=[name for name, make in CASES.items() if set(make(OURS).in_keys) <= {"reward"}])
def test_a_missing_key_is_named(name):
    with pytest.raises(
        KeyError, match=r"needs the key '\w+', but the environment before it has only"
    ):
        TransformedEnv(envs.PendulumEnv(), CASES[name](OURS)).reset()
    if name != "ActionMask":
        stored = TensorDict(next={"done": [[False]]}, batch_size=[1])
        with pytest.raises(KeyError, match="needs the key"):
            CASES[name](OURS)(stored)
        assert list(stored.keys(True, True)) == [("next", "done")]
