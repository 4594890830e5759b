import inspect
import threading

import pytest
import torch
from tensordict import TensorDict

from torchrl_modules_ref._core.modes import thread_modes
from torchrl_modules_ref.data import Categorical
from torchrl_modules_ref.envs import ExplorationType, exploration_type, set_exploration_type
from torchrl_modules_ref.modules import EGreedyModule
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
def test_many_loss_classes_compile_in_one_program():
    for i in range(12):
        namespace = {"LossModule": LossModule}
        exec(f"class Loss(LossModule):\n  def forward(self, x): return x + {i}", namespace)
        assert (
            torch.compile(namespace["Loss"](), fullgraph=True, backend="eager")(torch.ones(1))
            == i + 1
        )
