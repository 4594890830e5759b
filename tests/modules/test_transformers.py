import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.testing import assert_close

from tests.modules.cases.models import SMALL, WINDOWS, windows, wrapped
from tests.parity.packages import OURS
from torchrl_modules_ref import envs
from torchrl_modules_ref.data import Bounded, Unbounded
from torchrl_modules_ref.modules import (
    DecisionTransformer,
    DecisionTransformerInferenceWrapper,
    DTActor,
    OnlineDTActor,
)

KEYS = ["observation", "action", "return_to_go"]


@pytest.mark.parametrize("cls", [DecisionTransformer, DTActor, OnlineDTActor])
@pytest.mark.parametrize("training", [False, True])
def test_a_step_sees_the_past_but_not_its_own_action(cls, training):
    model, inputs = cls(3, 2, SMALL).train(training), [x.requires_grad_() for x in WINDOWS()]
    out = model(*inputs)
    out = torch.cat(out, -1) if cls is OnlineDTActor else out
    for t in range(4):
        grads = torch.autograd.grad(out[0, t, -1], inputs, retain_graph=True)
        seen = [(grad[0] != 0).any(-1).tolist() for grad in grads]
        assert seen == [[i < last for i in range(4)] for last in (t + 1, t, t + 1)]
        assert not any(grad[1:].any() for grad in grads)


def test_any_batch_shape():
    model, inputs = DecisionTransformer(3, 2, SMALL).eval(), WINDOWS()
    expected = model(*inputs)
    assert_close(model(*(x[1] for x in inputs)), expected[1])
    assert_close(model(*(x[:4].unflatten(0, (2, 2)) for x in inputs)).flatten(0, 1), expected[:4])


@pytest.mark.parametrize("rates", [{}, {"resid_pdrop": 0.5}, {"attn_pdrop": 0.5}])
def test_each_dropout_acts_in_training_only(rates):
    model = DecisionTransformer(3, 2, SMALL | {"resid_pdrop": 0, "attn_pdrop": 0} | rates)
    inputs = WINDOWS()
    assert model(*inputs).equal(model(*inputs)) == (not rates)
    assert model.eval()(*inputs).equal(model(*inputs))


def test_a_given_config_is_left_alone():
    config = DecisionTransformer.DTConfig(8, 1, 2, n_inner=None)
    assert DTActor(3, 2, config).transformer.blocks[0].mlp_in.out_features == 32
    assert config.n_inner is None


def test_learns_to_repeat_the_previous_action_with_the_sign_of_the_return():
    actor = DTActor(1, 1, SMALL | {"n_embd": 32, "n_inner": 64, "resid_pdrop": 0, "attn_pdrop": 0})
    optimizer = torch.optim.Adam(actor.parameters(), 3e-3)
    for _ in range(120):
        observation, action, return_to_go = torch.randn(3, 32, 3, 1).sign()
        wanted = action[:, :-1] * return_to_go[:, 1:]
        loss = (actor(observation, action, return_to_go)[:, 1:] - wanted).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.05  # without either input, the least is 1


@pytest.mark.parametrize(
    ("context", "steps", "actions"),
    [(1, [0, 0, 3], [0, 0, 0]), (2, [0, 2, 3], [0, 3, 0]), (9, [1, 2, 3], [2, 3, 0])],
)
def test_what_the_wrapped_policy_sees(context, steps, actions):
    data = TensorDict(dict.fromkeys(KEYS, torch.tensor([[1], [2], [3]])))
    seen = wrapped(OURS, context).mask_context(data)
    assert [seen[key].flatten().tolist() for key in KEYS] == [steps, actions, steps]


def test_the_wrapper_leaves_the_windows_as_they_were():
    names = ["s", ("past", "a"), "r"]
    policy = TensorDictModule(DTActor(3, 2, SMALL), names, ["action"])
    spec = Bounded(-1, 1, (2,))
    wrapper = DecisionTransformerInferenceWrapper(policy, inference_context=2, spec=spec)
    wrapper.set_tensor_keys(**dict(zip(KEYS, names, strict=True)))
    data = TensorDict(dict(zip(names, WINDOWS(), strict=True)), [5])
    before = data.clone()
    out = wrapper(data)
    assert_close(data, before)
    assert_close(out.select(*names[:2]), before.select(*names[:2]))
    assert out["action"].shape == (5, 2)
    assert wrapper.in_keys == names
    assert wrapper.spec["action"] == spec


def test_the_wrapper_acts_in_an_environment():
    names = ["angles", "actions", "returns"]
    stacked = ["angles", "returns"]
    transforms = envs.Compose(
        envs.TensorDictPrimer(actions=Unbounded((3, 1))),
        envs.UnsqueezeTransform(-1, in_keys=["th", "thdot"], out_keys=stacked),
        envs.UnsqueezeTransform(-1, in_keys=stacked),
        envs.CatFrames(3, -2, stacked),
    )
    env = envs.TransformedEnv(envs.PendulumEnv(), transforms)
    policy = TensorDictModule(lambda s, a, r: s.cumsum(-2), names, ["action"])
    wrapper = DecisionTransformerInferenceWrapper(policy, inference_context=2)
    wrapper.set_tensor_keys(**dict(zip(KEYS, names, strict=True)))
    steps = env.rollout(4, wrapper)
    assert_close(steps["action"][1:, 0], steps["th"][1:] + steps["th"][:-1])


def model(**changes):
    return DecisionTransformer(3, 2, SMALL | changes)


def without_its_action():
    wrapper = wrapped(OURS, 2)
    wrapper.set_tensor_keys(out_action="torque")
    return wrapper


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: model(n_head=3), ValueError, "must divide"),
        (lambda: model(activation="reul"), ValueError, "activation"),
        (lambda: model(n_heads=2), TypeError, "n_heads"),
        (lambda: model(attn_pdrop=2), ValueError, "attn_pdrop"),
        (lambda: model(n_positions=11)(*WINDOWS()), ValueError, "4 steps.*1 to 3"),
        (lambda: model()(*WINDOWS()[::-1]), ValueError, "n = 3, 2 and 1"),
        (lambda: model()(*(x[0, 0] for x in WINDOWS())), ValueError, "time"),
        (lambda: DecisionTransformerInferenceWrapper(model()), TypeError, "TensorDictModule"),
        (lambda: wrapped(OURS, 0), ValueError, "inference_context"),
        (lambda: wrapped(OURS, 2).set_tensor_keys(reward="r"), ValueError, "no key 'reward'"),
        (lambda: wrapped(OURS, 2)(windows().exclude("action")), KeyError, "CatFrames"),
        (lambda: wrapped(OURS, 2)(windows().apply(lambda x: x[:, 0])), ValueError, "windows"),
        (lambda: without_its_action()(windows()), KeyError, "out_action"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
