import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torch import nn

from tests.envs.toys import Ticker, steady
from torchrl_modules_ref.data import Bounded, Categorical, NonTensor
from torchrl_modules_ref.envs import (
    ChessEnv,
    ReduceTransform,
    SerialEnv,
    TransformedEnv,
    UnaryTransform,
    check_env_specs,
)


def test_the_trial_leaves_a_module_and_the_random_stream_alone():
    net = nn.Sequential(nn.Linear(2, 5), nn.BatchNorm1d(5), nn.Dropout().eval())
    env = TransformedEnv(SerialEnv(2, Ticker), UnaryTransform("observation", "code", fn=net))
    net[1].train()
    state = torch.get_rng_state()
    assert env.observation_spec["code"].shape == (2, 5)
    assert (net[1].num_batches_tracked, net[1].training, net[2].training) == (0, True, False)
    assert torch.equal(state, torch.get_rng_state())
    assert "transform.fn.0.weight" in env.state_dict()


def test_results_that_are_strings_numbers_and_tensordicts():
    env = ChessEnv(include_fen=True)
    env = env.append_transform(UnaryTransform("fen", "upper", fn=str.upper))
    env.append_transform(UnaryTransform("fen", "size", fn=len))
    env.append_transform(UnaryTransform("size", "pair", fn=lambda n: TensorDict(a=n, b=n > 0)))
    check_env_specs(env)
    assert isinstance(env.observation_spec["upper"], NonTensor)
    assert env.observation_spec["pair", "b"].dtype == torch.bool
    assert env.reset()["size"] == 56


def test_a_batch_of_strings_comes_as_a_list_or_raw():
    data = TensorDict(x=NonTensorStack("a", "b"), batch_size=[2])
    assert list(UnaryTransform("x", "y", fn=lambda x: x[::-1])(data)["y"]) == ["b", "a"]
    raw = UnaryTransform("x", "z", fn=lambda x: torch.zeros(x.batch_size), use_raw_nontensor=True)
    assert raw(data)["z"].shape == (2,)


def test_a_declared_spec_replaces_the_trial():
    def sign(x):
        assert x.abs().sum() > 0
        return (x > 0).long()

    with pytest.raises(
        ValueError, match=r"spec of 'sign', and got AssertionError.*pass output_spec"
    ):
        TransformedEnv(Ticker(), UnaryTransform("wide", "sign", fn=sign)).reset()
    for declared in (Categorical(2, (2,)), {"sign": Categorical(2, (2,))}):
        transform = UnaryTransform("wide", "sign", fn=sign, output_spec=declared)
        check_env_specs(env := TransformedEnv(SerialEnv(3, Ticker), transform))
        assert env.observation_spec["sign"] == Categorical(2, (3, 2))


def test_an_inverse_on_actions():
    options = {"fn": torch.Tensor.float, "inv_fn": torch.Tensor.double}
    env = TransformedEnv(Ticker(), UnaryTransform([], [], "push", "u", **options))
    assert (env.full_action_spec["u"].dtype, "push" in env.full_action_spec) == (
        torch.float32,
        False,
    )
    assert env.rollout(1, steady(env))["next", "reward"] == 1
    bounded = UnaryTransform([], [], "push", "u", output_spec={"u": Bounded(0, 1, (2,))}, **options)
    assert TransformedEnv(Ticker(), bounded).full_action_spec["u"] == Bounded(0, 1, (2,))


def test_reducing_a_reward_and_an_observation():
    shaping = ReduceTransform(["reward", "observation"], "reward", fn=lambda r, x: r + x[..., :1])
    env = TransformedEnv(Ticker(), shaping)
    after = env.rollout(2, steady(env))["next"]
    torch.testing.assert_close(
        after["reward"], after["observation"][:, :1] + torch.tensor([[1], [2]])
    )
    check_env_specs(env)
    assert list(
        ReduceTransform(["a", "b"], "c", fn=torch.add, del_keys=True)(TensorDict(a=1, b=2)).items()
    ) == [("c", 3)]
