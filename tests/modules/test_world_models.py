import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import ones
from torch.testing import assert_close

from tests.modules.cases.models import prior, rollout, trajectories, world_model
from tests.parity.packages import OURS
from torchrl_modules_ref.data import Bounded, OneHot
from torchrl_modules_ref.modules import (
    DreamerActor,
    ObsDecoder,
    ObsEncoder,
    RSSMPrior,
    RSSMRollout,
)

STARTS = torch.tensor([[0, 0, 1, 0], [0, 1, 1, 1]]).bool().unsqueeze(-1)


def seeded(function, *args):
    torch.manual_seed(3)
    return function(*args)


def stepped(module, data, starts):
    steps = []
    for t, step in enumerate(data.clone().unbind(1)):
        for key in ("state", "belief"):
            carried = steps[-1]["next", key] if t else step[key]
            step[key] = torch.where(starts[:, t], 0, carried)
        steps.append(module.rssm_posterior(module.rssm_prior(step)))
    return torch.stack(steps, 1)


@pytest.mark.parametrize("flags", [(), ("is_init",), ("done",), ("is_init", "done")])
def test_the_rollout_equals_a_loop_that_starts_afresh_at_resets(flags):
    module, data, starts = rollout(OURS), trajectories(), torch.zeros_like(STARTS)
    data["state"][:, 1:] = data["belief"][:, 1:] = torch.nan  # stale, and never to be read
    if "is_init" in flags:
        data["is_init"] = STARTS.flip(1)
        starts |= STARTS.flip(1)
    if "done" in flags:
        data["next", "done"] = STARTS.roll(-1, 1)
        data["next", "done"][:, -1] = True
        starts |= STARTS
    before = data.clone()
    assert_close(seeded(module, data).to_dict(), seeded(stepped, module, data, starts).to_dict())
    assert_close(data.to_dict(), before.to_dict(), equal_nan=True)


def test_gradients_flow_through_time_but_not_across_a_reset():
    data = trajectories().set("is_init", STARTS)
    action = data["action"].requires_grad_()
    rollout(OURS)(data)["next", "posterior_mean"][:, -1].sum().backward()
    assert (action.grad != 0).any(-1).int().tolist() == [[0, 0, 1, 1], [0, 0, 0, 1]]


def test_time_is_the_dimension_of_that_name():
    module, data = rollout(OURS), trajectories().set(("next", "done"), STARTS)
    out = seeded(module, data.permute(1, 0).refine_names("time", None))
    assert out.names == ["time", None]
    assert_close(out.permute(1, 0).to_dict(), seeded(module, data).to_dict())


@pytest.mark.parametrize("batch", [(4,), (2, 3, 4)])
def test_any_batch_shape_and_a_discarded_output(batch):
    module = rollout(OURS)
    keys = ["state", "belief", "action"], ["_", "_", "_", ("next", "belief")]
    module = RSSMRollout(TensorDictModule(prior(OURS), *keys), module.rssm_posterior)
    out = module(trajectories(batch))
    assert "_" not in out
    assert_close(out["state"][..., 1:, :], out["next", "state"][..., :-1, :])


@pytest.mark.slow
def test_a_compiled_step_gives_the_same_and_is_compiled_once():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    plain, data = rollout(OURS), trajectories()
    fast = RSSMRollout(plain.rssm_prior, plain.rssm_posterior, False, True, backend)
    with torch.no_grad():
        assert_close(seeded(fast, data).to_dict(), seeded(plain, data).to_dict())
        count = len(graphs)
        fast(data)
    assert 0 < count == len(graphs)


@pytest.mark.parametrize("spec", [Bounded(-1, 1, (2, 3)), OneHot(3)])
def test_the_prior_takes_any_widths_batch_shape_and_action_shape(spec):
    module = RSSMPrior(spec, hidden_dim=6, rnn_hidden_dim=4, state_dim=3)
    inputs = torch.randn(2, 5, 3), torch.randn(2, 5, 4), spec.rand((2, 5)), torch.randn(2, 5, 3)
    assert_close([x[1, 2] for x in module(*inputs)], list(module(*(x[1, 2] for x in inputs))))


def test_default_sizes_are_the_papers():
    image = ObsDecoder()(ones(30), ones(200))
    assert (image.shape, ObsEncoder()(image).shape) == ((3, 64, 64), (1024,))


def test_parts_of_a_world_model_run_alone():
    model, state = world_model(OURS), ones(3)
    assert model.get_transition_model_operator() is model[0]
    for part in (model[:1], model.select_subsequence(out_keys=["state"])):
        assert_close(part(TensorDict(state=state)).to_dict(), {"state": model[0].module(state)})


def constant(key):
    return TensorDictModule(abs, ["state"], [key])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: DreamerActor(2, std_bias=0.1, std_min_val=0.2), ValueError, "below std_bias"),
        (lambda: ObsEncoder(2)(ones(3, 45, 64)), ValueError, "sides of 46"),
        (lambda: ObsEncoder(2, 1, 3)(ones(8, 8, 4)), ValueError, r"\[\*batch, 3, height"),
        (lambda: ObsEncoder(2, 1)(ones(3, 8, 8).byte()), ValueError, "ToTensorImage"),
        (lambda: ObsDecoder(2, 2, [3, 4, 5]), ValueError, "kernel_sizes has 3"),
        (lambda: ObsDecoder(2, latent_dim=7)(ones(3), ones(5)), ValueError, "in_features=7"),
        (lambda: prior(OURS)(ones(4), ones(3), ones(2)), ValueError, "in that order"),
        (lambda: prior(OURS)(ones(3), ones(4), ones(3)), ValueError, r"shape \[2\]"),
        (lambda: RSSMRollout(prior(OURS), constant("a")), TypeError, "rssm_prior"),
        (lambda: RSSMRollout(constant("a"), constant("b")), ValueError, "Nothing is carried"),
        (lambda: rollout(OURS)(trajectories(())), ValueError, "batch_size"),
        (lambda: rollout(OURS)(trajectories().exclude("belief")), KeyError, "'belief'.*zeros"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
