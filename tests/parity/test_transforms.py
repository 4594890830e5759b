"""The transforms beside TorchRL's, where the contract's cases do not reach."""

import pytest
import torch
from tensordict import TensorDict

from tests.envs.toys import steady, toys
from tests.envs.transforms.cases import CASES
from tests.envs.transforms.test_sequences import stream
from tests.parity.members import unexplained
from tests.parity.packages import BOTH, OURS, THEIRS, TOLERANCE
from tests.steps import assert_same


def memory(p):
    return p.GRUModule(1, 2, in_key="observation", out_key="y")


STORED = {
    "BurnInTransform": lambda p: p.BurnInTransform([memory(p)], 2),
    "MultiStepTransform": lambda p: p.MultiStepTransform(3, 0.5),
    "RandomCropTensorDict": lambda p: p.RandomCropTensorDict(2, mask_key="real"),
    "Reward2GoTransform": lambda p: p.Reward2GoTransform(),
    "Tokenizer": lambda p: p.Tokenizer(["a"], ["b"], tokenizer=list),
}
ONLY_OURS = ("CountBonus", "ReduceTransform", "RewardNorm", "Resize")  # its last needs torchvision
MADE_BY_BOTH = {k: x for k, x in CASES.items() if k not in ONLY_OURS} | STORED


@pytest.mark.parametrize("name", MADE_BY_BOTH)
def test_each_member_of_an_object_is_here_or_explained(name):
    ours, theirs = (MADE_BY_BOTH[name](p) for p in BOTH)
    if name not in (*STORED, "CenterCrop"):
        held = [
            p.TransformedEnv(toys(p, p)[0](), x) for p, x in zip(BOTH, (ours, theirs), strict=True)
        ]
        for env in held:
            env.rollout(1)
    of_the_base = unexplained(OURS.Transform(), THEIRS.Transform())  # which has its own test
    assert [x for x in unexplained(ours, theirs) if x not in of_the_base] == []


@pytest.mark.parametrize("root_done", [False, True])
def test_the_keys_that_the_counters_list(root_done):
    def listed(p):
        counter, tracker = p.StepCounter(3), p.InitTracker()
        env = p.TransformedEnv(toys(p, p)[1](root_done), p.Compose(counter, tracker))
        env.reset()
        names = ["step_count", "truncated", "done", "terminated", "reset"]
        found = [getattr(counter, f"{name}_keys") for name in names] + [tracker.reset_keys]
        return list(map(set, found)), set(tracker.init_keys)

    (ours, our_marks), (theirs, their_marks) = map(listed, BOTH)
    assert ours == theirs
    assert our_marks - their_marks == (
        {("red", "is_init"), ("blue", "is_init")} if root_done else set()
    )


def test_n_steps_across_writes():
    def written(p):
        transform = STORED["MultiStepTransform"](p)
        parts = [transform.inv(part) for part in stream(12, (4,)).split(4)]
        return torch.cat(parts)[:9].exclude(("next", "terminated"))  # which TorchRL leaves behind

    assert_same(*map(written, BOTH))


def test_burn_in():
    ours, theirs = map(memory, BOTH)
    ours.load_state_dict(theirs.state_dict())
    steps = TensorDict(batch_size=[3, 5], observation=torch.randn(3, 5, 1))
    steps.update(
        {"is_init": torch.zeros(3, 5, 1).bool(), "recurrent_state": torch.randn(3, 5, 1, 2)}
    )
    with THEIRS.set_recurrent_mode(True):
        expected = THEIRS.BurnInTransform([theirs], 2)(steps.clone())
    assert_same(OURS.BurnInTransform([ours], 2)(steps), expected, **TOLERANCE)


def test_crops_have_the_same_starts():
    time = torch.arange(6).expand(99, 6)
    steps = TensorDict(t=time, real=time < 4, batch_size=time.shape)
    ours, theirs = (STORED["RandomCropTensorDict"](p)(steps)["t"].unique(dim=0) for p in BOTH)
    assert ours.equal(theirs)


@pytest.mark.parametrize("future", [False, True])
@pytest.mark.parametrize("padding", ["same", "constant"])
def test_stacks_and_their_masks(future, padding):
    def stacked(p):
        frames = p.CatFrames(3, -1, ["observation"], padding=padding, future=future, mask_key="pad")
        return frames(stream(7, (1, 5)).refine_names("time")).select("observation", "pad")

    assert_same(*map(stacked, BOTH))


@pytest.mark.parametrize("decay", [0.9, 1.0])
@pytest.mark.parametrize("rows", [0, 2])
def test_vecnorm_v2_has_torchrls_means_and_loads_its_state(decay, rows):
    def trained(p):
        ticker = toys(p, p)[0]
        base = (
            p.SerialEnv(rows, ticker, create_env_kwargs=[{"length": 5}, {"length": 6}])
            if rows
            else ticker(5)
        )
        env = p.TransformedEnv(base, norm := p.VecNormV2(["observation"], decay=decay))
        env.rollout(4, steady(env))
        return norm

    (ours, theirs), loaded = map(trained, BOTH), OURS.VecNormV2(["observation"], decay=decay)
    torch.testing.assert_close(ours.loc["observation"], theirs.loc["observation"], **TOLERANCE)
    loaded.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(loaded.get_extra_state(), ours.get_extra_state(), **TOLERANCE)


@pytest.mark.parametrize("name", ["TrajCounter", "ActionDiscretizer"])
def test_torchrls_state_loads(name):
    theirs, ours = (p.TransformedEnv(toys(p, p)[0](), CASES[name](p)) for p in (THEIRS, OURS))
    theirs.rollout(4, break_when_any_done=False)
    ours.transform.load_state_dict(theirs.transform.state_dict())
    assert ours.reset().get("traj_count", 0) == theirs.reset().get("traj_count", 0)
    assert ours.full_action_spec["push"].shape == theirs.full_action_spec["push"].shape
