from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

from tests.envs.toys import Teams, Ticker, steady
from tests.steps import assert_same
from torchrl_modules_ref import envs as E
from torchrl_modules_ref.data import Bounded, Composite, Unbounded

GOLDEN = Path(__file__).parents[2] / "golden"
close = torch.testing.assert_close


def uneven():
    return E.SerialEnv(2, Ticker, create_env_kwargs=[{"length": 2}, {"length": 5}])


def play(env, steps=8):
    return env.rollout(steps, steady(env), break_when_any_done=False)


def test_specs_follow_every_change():
    base = Ticker()
    env = E.TransformedEnv(base, E.StepCounter())
    assert "is_init" not in env.reset()
    assert "is_init" in env.append_transform(E.InitTracker()).observation_spec
    env.insert_transform(0, E.RewardSum()).transform.pop()
    assert set(env.observation_keys) - set(base.observation_keys) == {
        "step_count",
        "episode_reward",
    }
    base.reward_spec = Bounded(-9, 9, 1)
    assert env.reward_spec == Bounded(-9, 9, 1)
    assert env.length == 3


def test_wrapping_a_transformed_env_leaves_it_alone():
    inner = Ticker().append_transform(E.StepCounter(2))
    for unwrap in (True, False):
        outer = E.TransformedEnv(inner, E.Compose(E.InitTracker()), auto_unwrap=unwrap)
        assert (outer.base_env is inner) != unwrap
        assert {"is_init", "step_count"} <= set(outer.rollout(9).keys())
    assert "is_init" not in inner.rollout(9)


def test_inverses_run_in_reverse_and_leave_the_policys_action():
    shift = E.ObservationNorm(1.0, 1.0, in_keys_inv=["push"])
    env = Ticker().append_transform(
        E.Compose(shift, E.ObservationNorm(0.0, 4.0, in_keys_inv=["push"]))
    )
    (step,) = play(env, 1)
    assert (step["push"].tolist(), step["next", "reward"].item()) == ([1, 1], -1 + 2 * (1 / 4 - 1))
    assert env.full_action_spec["push"].space.high.tolist() == [12, 12]


@pytest.mark.parametrize("root_done", [False, True])
def test_episode_transforms_follow_groups_of_agents(root_done):
    env = Teams(root_done).append_transform(
        E.Compose(E.StepCounter(50), E.RewardSum(), E.InitTracker())
    )
    E.check_env_specs(env)
    steps = play(env)
    for team in ("red", "blue"):
        close(steps[team, "episode_reward"], steps[team, "count"])
        close(steps[team, "is_init"], steps[team, "count"] == 0)
    counts = (
        steps["step_count"].unsqueeze(-1).expand(2, 8, 2, 1)
        if root_done
        else steps["red", "step_count"]
    )
    close(counts.float(), steps["red", "count"])


def test_stored_counts_and_next_stacks_equal_the_online_ones():
    online = play(
        uneven().append_transform(
            E.Compose(E.StepCounter(), E.RewardSum(), E.CatFrames(3, -1, ["wide"]))
        )
    )
    offline = E.Compose(
        E.StepCounter(), E.RewardSum(), E.CatFrames(3, -1, ["wide", ("next", "wide")])
    )
    assert_same(offline(play(uneven())), online)
    stored = play(uneven()).transpose(0, 1)
    close(
        E.CatFrames(3, -1, ["wide"], as_inverse=True).inv(stored)["wide"],
        online["wide"].transpose(0, 1),
    )


def test_running_statistics_count_only_the_rows_that_moved():
    norm, raw = E.VecNorm(["wide"], decay=1), play(uneven())
    play(uneven().append_transform(norm))
    starts = E.InitTracker()(raw)["is_init"].squeeze(-1)
    seen = torch.cat([raw["wide"][starts], raw["next", "wide"].flatten(0, 1)])
    close(norm.loc["wide"], seen.mean(0).float())
    close(norm.scale["wide"], seen.std(0, correction=0).float())
    close(norm.to_observation_norm()(raw.clone())["wide"], norm.frozen_copy()(raw.clone())["wide"])


def test_running_statistics_far_from_zero_and_after_a_nan():
    norm = E.VecNorm(["x"], decay=1)
    x = 1e5 + torch.randn(1000, 1)
    with pytest.raises(ValueError, match="'x' is not finite"):
        norm(TensorDict(x=x * torch.nan, batch_size=[1000]))
    close(norm(TensorDict(x=x, batch_size=[1000]))["x"].std(), torch.tensor(1.0), atol=1e-3, rtol=0)


@pytest.mark.parametrize("standard", [False, True])
def test_init_stats_sees_the_transforms_before_it(standard):
    def make():
        return uneven().append_transform(
            E.Compose(
                E.ObservationNorm(50.0, 9.0, ["wide"]),
                E.ObservationNorm(in_keys=["wide"], standard_normal=standard),
            )
        )

    env = make()
    with pytest.raises(RuntimeError, match="init_stats"):
        env.reset()
    with pytest.raises(ValueError, match="time, which is dimension 1"):
        env.transform[1].init_stats(10)
    env.transform[1].init_stats(400, reduce_dim=(0, 1), cat_dim=1)
    (resumed := make()).load_state_dict(env.state_dict())
    std, mean = torch.std_mean(play(resumed, 200)["wide"])
    assert (std.item(), mean.item()) == pytest.approx((1, 0), abs=0.1)


def test_vecnorm_scales_a_reward_and_does_not_shift_it():
    steps = E.GymEnv("CartPole-v1").append_transform(E.VecNorm()).rollout(5)
    close(steps["next", "reward"], torch.ones(5, 1))
    stored = TensorDict(next={"reward": [1.0, 7.0]}, x=[1.0, 7.0], batch_size=[2])
    norm = E.VecNorm([("next", "reward"), "x"])
    for transform in (lambda: norm, norm.to_observation_norm):
        result = transform()(stored.clone())
        close(result["next", "reward"], torch.tensor([1 / 5, 7 / 5]))
        close(result["x"], torch.tensor([-1.0, 1.0]))


def test_vecnorm_knows_a_reward_by_its_spec():
    rename = E.RenameTransform(["reward"], ["score"])
    env = E.GymEnv("CartPole-v1").append_transform(E.Compose(rename, E.VecNorm(["score"])))
    close(env.rollout(3)["next", "score"], torch.ones(3, 1))


def test_action_mask_makes_random_actions_legal():
    for env in (
        uneven().append_transform(E.ActionMask()),
        E.SerialEnv(2, lambda: Ticker().append_transform(E.ActionMask())),
    ):
        steps = env.rollout(9, break_when_any_done=False)
        close(steps["action"], steps["action_mask"].long().argmax(-1))
        steps = env.rollout(
            9, lambda x, env=env: x.update(env.full_action_spec.rand()), break_when_any_done=False
        )
        close(steps["action"], steps["action_mask"].long().argmax(-1))


def test_primer_values():
    primers = Composite(a=Bounded(1, 2, 3), b=Unbounded(2))
    assert primers.is_in(E.TensorDictPrimer(primers, random=True)(TensorDict(batch_size=[4])))
    fixed = E.TensorDictPrimer(
        primers, default_value={"a": 1.5, "b": lambda: torch.tensor([1.0, 2.0])}
    )
    assert fixed(TensorDict(a=[9.0] * 3))["a"].tolist() == [9] * 3
    assert uneven().append_transform(fixed.clone()).reset()["a"].tolist() == [[1.5] * 3] * 2
    start = E.TensorDictPrimer(
        th=Unbounded(()), thdot=Unbounded(()), default_value=0.5, call_before_env_reset=True
    )
    assert E.PendulumEnv().append_transform(start).reset(TensorDict(), set_state=True)["th"] == 0.5


def test_stack_makes_one_group_of_several_agents():
    class Pair(E.EnvBase):
        def __init__(self):
            super().__init__()
            self.observation_spec = Composite({name: {"x": Unbounded(1)} for name in "ab"})
            self.action_spec = Composite({name: {"action": Bounded(0, 9, 1)} for name in "ab"})
            self.reward_spec = Composite({name: {"reward": Unbounded(1)} for name in "ab"})

        def _reset(self, tensordict):
            return self.observation_spec.zero()

        def _step(self, tensordict):
            return TensorDict({n: {"x": tensordict[n, "action"], "reward": [1.0]} for n in "ab"})

    env = Pair().append_transform(E.Stack(["a", "b"], "agents", "agents", ["a", "b"]))
    E.check_env_specs(env)
    steps = env.rollout(3)
    close(steps["next", "agents", "x"], steps["agents", "action"])
    assert env.action_spec.shape == env.reward_spec.shape == (2, 1)


def test_resize_keeps_bytes_and_averages():
    out = E.Resize((1, 2))(
        TensorDict(pixels=torch.tensor([[[0, 0, 255, 255]]], dtype=torch.uint8))
    )["pixels"]
    assert (out.dtype, out.tolist()) == (
        torch.uint8,
        [[[36, 219]]],
    )  # a triangle of weights 3, 3, 1


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: E.CatFrames(2, 0), ValueError, "count from the end"),
        (
            lambda: Ticker().append_transform(E.CatFrames(2, -2, ["wide"])).reset(),
            ValueError,
            "UnsqueezeTransform",
        ),
        (
            lambda: Ticker().append_transform(E.CatTensors()).reset(),
            ValueError,
            "'image': \\[3, 4, 6\\]",
        ),
        (
            lambda: Ticker().append_transform(E.GrayScale()).reset(),
            ValueError,
            "ToTensorImage first",
        ),
        (
            lambda: Ticker().append_transform(E.Reward2GoTransform()).reset(),
            ValueError,
            "whole episodes",
        ),
        (
            lambda: Ticker().append_transform(E.ActionMask("push")).reset(),
            TypeError,
            "discrete action",
        ),
        (
            lambda: Ticker(1).append_transform(E.NoopResetEnv(2, False)).reset(),
            RuntimeError,
            "noops=2",
        ),
        (
            lambda: uneven().append_transform(E.NoopResetEnv()).reset(),
            ValueError,
            "inside the batch",
        ),
        (lambda: Ticker().append_transform(E.StepCounter), TypeError, "Expected a transform"),
        (lambda: E.ClipTransform(["x"], low=1, high=0), ValueError, "wrong way round"),
        (lambda: E.StepCounter()(TensorDict(next={"done": [True]})), ValueError, "Set batch_size"),
        (lambda: E.VecNorm(["x"]).freeze()(TensorDict(x=1.0)), RuntimeError, "no statistics"),
        (
            lambda: E.TensorDictPrimer(defualt_value=1.0),
            TypeError,
            "'defualt_value' must be a spec",
        ),
        (
            lambda: setattr(
                Ticker().append_transform(E.InitTracker()), "reward_spec", Unbounded(1)
            ),
            AttributeError,
            "base_env",
        ),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


def stateful():
    norm = E.ObservationNorm(in_keys=["wide"])
    return uneven().append_transform(
        E.Compose(norm, E.VecNorm(), E.CatFrames(3, -1, ["observation"]))
    )


def test_golden_state_dict_loads():
    golden, env = torch.load(GOLDEN / "transforms_state_v1.pt", weights_only=True), stateful()
    env.load_state_dict(golden["state"])
    step = env.step(steady(env)(TensorDict(batch_size=[2])))
    for key in ("wide", "observation"):
        close(step["next", key], golden["next"][key])
    # The file's reward is centred. The same sums lead from it to the one that is only scaled.
    sums = env.transform[1].get_extra_state()
    mean, square = (sums[f"reward_{x}"] / sums["reward_count"] for x in ("sum", "ssq"))
    raw = golden["next"]["reward"] * (square - mean**2).sqrt() + mean
    close(step["next", "reward"], (raw / square.sqrt()).float())
    golden["state"]._metadata["transform.transforms.1"]["version"] = 2
    with pytest.raises(RuntimeError, match="VecNorm has layout version 2"):
        env.load_state_dict(golden["state"])


@pytest.mark.parametrize(
    "make",
    [
        lambda **keys: E.ObservationNorm(0.0, 2.0, in_keys=["th"], **keys),
        lambda **keys: E.ClipTransform(["step_count"], high=2, **keys),
        lambda **keys: E.RewardScaling(0, 2, ["episode_reward"], **keys),
    ],
)
def test_a_transform_may_not_overwrite_what_the_next_step_reads(make):
    def pendulum(*last):
        env = E.PendulumEnv(seed=0)
        return env.append_transform(E.Compose(E.StepCounter(), E.RewardSum(), *last))

    with pytest.raises(ValueError, match="reads at the next step"):
        play(pendulum(make()))
    assert_same(play(pendulum(make(out_keys=["x"]))).exclude("x", ("next", "x")), play(pendulum()))


@pytest.mark.parametrize(
    ("transform", "shape", "message"),
    [
        (E.Resize(8), (40, 32, 3), "Put ToTensorImage first"),
        (E.ToTensorImage(), (3, 40, 32), "channels first already"),
    ],
)
def test_images_whose_channels_are_on_the_other_side(transform, shape, message):
    with pytest.raises(ValueError, match=message):
        transform(TensorDict(pixels=torch.zeros(shape, dtype=torch.uint8)))


@pytest.mark.parametrize("make", [lambda: E.ClipTransform(high=1), lambda: E.SqueezeTransform(-1)])
def test_a_transform_without_keys_would_do_nothing(make):
    with pytest.raises(ValueError, match="Pass in_keys or in_keys_inv"):
        make()
