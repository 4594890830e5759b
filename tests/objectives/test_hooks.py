import abc
import functools
import inspect
import threading

import pytest
import torch
from tensordict import TensorDict
from torch.utils.checkpoint import checkpoint

from torchrl_modules_ref._core.modes import thread_modes
from torchrl_modules_ref.data import Categorical
from torchrl_modules_ref.envs import ExplorationType, exploration_type, set_exploration_type
from torchrl_modules_ref.modules import EGreedyModule, GRUModule, NoisyLinear
from torchrl_modules_ref.objectives import LossModule

INSIDE = (ExplorationType.DETERMINISTIC, True)


def modes():
    return exploration_type(), thread_modes.recurrent


def depth():
    return len(inspect.stack(0))


class Runs(LossModule):
    def forward(self, function):
        return function()

    def actor_loss(self, function):
        return function()

    def loss_critic(self, function):
        return function()

    def helper(self, function):
        return function()


def test_forward_and_the_parts_are_hooked():
    loss = Runs()
    assert loss(modes) == loss.actor_loss(modes) == loss.loss_critic(modes) == INSIDE
    assert loss.helper(modes) == modes() == (None, None)


def test_depth_is_the_same_after_5000_instances():
    first = Runs()(depth)
    for _ in range(5000):
        last = Runs()
    assert last(depth) == first


def test_depth_is_the_same_under_1100_subclasses():
    cls = Runs
    for _ in range(1100):
        cls = type("Child", (cls,), {})
    assert cls()(depth) == Runs()(depth)
    assert cls()(modes) == INSIDE


def test_a_mixins_forward_is_hooked_once():
    class Mixin:
        def forward(self, function):
            return function()

    class Mixed(Mixin, LossModule): ...

    class Child(Mixed): ...

    assert Child()(modes) == INSIDE
    assert Child()(depth) == Runs()(depth)
    assert Mixin().forward(modes) == (None, None)


def test_a_diamond_runs_every_override_in_pythons_order():
    class Mixin:
        def forward(self, function):
            return ["mixin", function()]

    class Left(Mixin, LossModule): ...

    class Right(Mixin, LossModule):
        def forward(self, function):
            return ["right", *super().forward(function)]

    class Both(Left, Right): ...

    assert Both()(modes) == ["right", "mixin", INSIDE]


def test_an_override_that_wraps_its_parent_is_hooked():
    class Child(Runs):
        @functools.wraps(Runs.forward)
        def forward(self, function):
            return function()

    assert Child()(modes) == INSIDE


class Calls:
    def __call__(self, function):
        return function()


@pytest.mark.parametrize(
    "method",
    [
        lambda self, function: function(),
        staticmethod(lambda function: function()),
        classmethod(lambda cls, function: function()),
        functools.partialmethod(lambda self, function, option: function(), option=1),
        torch.no_grad()(lambda self, function: function()),
        Calls(),
    ],
)
@pytest.mark.parametrize("place", ["body", "mixin", "assigned later"])
def test_whatever_python_would_call_is_hooked(method, place):
    if place == "mixin":
        cls = type("Loss", (type("Mixin", (abc.ABC,), {"forward": method}), LossModule), {})
    else:
        cls = type("Loss", (LossModule,), {"forward": method} if place == "body" else {})
    if place == "assigned later":
        cls.forward = method
    assert cls()(modes) == INSIDE


def test_a_method_that_is_assigned_to_one_loss_is_hooked():
    loss = Runs()
    loss.actor_loss = lambda function: function()
    assert loss.actor_loss(modes) == INSIDE


def test_a_method_whose_body_would_run_later_is_refused():
    def generator(self):
        yield modes()

    async def coroutine(self):
        return modes()

    for method in (generator, coroutine):
        with pytest.raises(TypeError, match=r"Loss\.actor_loss is a generator or a coroutine"):
            type("Loss", (LossModule,), {"actor_loss": method})


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["GRU", "noisy"])
def test_a_checkpoint_recomputes_in_the_modes_of_the_loss(kind, reentrant):
    gru, noisy = GRUModule(3, 3, in_key="x", out_key="y"), NoisyLinear(3, 3, std_init=1.0)
    x, layer = torch.randn(2, 5, 3, requires_grad=True), gru if kind == "GRU" else noisy

    def network(x):
        data = TensorDict(x=x, is_init=torch.zeros(2, 5, 1, dtype=torch.bool), batch_size=[2, 5])
        return (gru(data)["y"] if kind == "GRU" else noisy(x)).square().sum()

    def gradients(function):
        layer.zero_grad()
        torch.manual_seed(0)
        with set_exploration_type("random"):
            Runs()(function).backward()
        return {name: x.grad for name, x in layer.named_parameters() if x.grad is not None}

    expected = gradients(lambda: network(x))
    assert expected
    found = gradients(lambda: checkpoint(network, x, use_reentrant=reentrant))
    torch.testing.assert_close(found, expected)


def test_nested_calls_and_exceptions_restore_the_modes():
    loss = Runs()

    def reenter():
        with set_exploration_type("mean"):
            return loss(modes), exploration_type()

    with set_exploration_type("random"):
        assert loss(reenter) == (INSIDE, ExplorationType.MEAN)
        with pytest.raises(ZeroDivisionError):
            loss(lambda: loss.actor_loss(lambda: 1 / 0))
        assert modes() == (ExplorationType.RANDOM, None)


def test_the_mode_is_the_losses_own():
    loss = Runs()
    loss.deterministic_sampling_mode = ExplorationType.MEAN
    assert loss(exploration_type) == ExplorationType.MEAN


def test_another_thread_keeps_exploring():
    inside, finish, seen = threading.Event(), threading.Event(), []
    worker = threading.Thread(
        target=Runs(), args=(lambda: (inside.set(), finish.wait(30), seen.append(modes())),)
    )
    explore = EGreedyModule(Categorical(2), eps_init=1.0)
    worker.start()
    assert inside.wait(30)
    with set_exploration_type("random"):
        actions = explore(TensorDict(action=torch.zeros(4000).long(), batch_size=[4000]))["action"]
        assert thread_modes.recurrent is None
        finish.set()
        worker.join()
    assert actions.float().mean().item() == pytest.approx(0.5, abs=0.03)
    assert seen == [INSIDE]


@pytest.mark.slow
@pytest.mark.slow
def test_many_loss_classes_compile_in_one_program():
    for i in range(12):
        namespace = {"LossModule": LossModule}
        exec(f"class Loss(LossModule):\n  def forward(self, x): return x + {i}", namespace)
        assert (
            torch.compile(namespace["Loss"](), fullgraph=True, backend="eager")(torch.ones(1))
            == i + 1
        )
