import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.steps import assert_same
from torchrl_modules_ref import data, envs, modules, objectives
from torchrl_modules_ref._core import checkpoints
from torchrl_modules_ref.collectors import Collector
from torchrl_modules_ref.record import Checkpointer

GOLDEN = Path(__file__).parents[1] / "golden" / "training_run_v1"


class Run:
    def __init__(self, folder, seed):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        joined = envs.CatTensors(
            ["th", "thdot"], "observation", del_keys=False, unsqueeze_if_oor=True
        )
        env = envs.TransformedEnv(envs.PendulumEnv(), envs.Compose(joined, envs.RewardNorm(0.9)))
        actor = modules.Actor(modules.MLP(2, 1, num_cells=[4]))
        critic = modules.ValueOperator(modules.MLP(3, 1, num_cells=[4]), ["observation", "action"])
        self.loss = objectives.DDPGLoss(actor, critic)
        optimizer = torch.optim.Adam(self.loss.parameters())
        updater = objectives.HardUpdate(self.loss, value_network_update_interval=3)
        self.update = objectives.Update(self.loss, optimizer, updater)
        self.collector, self.draws = Collector(env, actor, frames_per_batch=5), []
        self.buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(12), batch_size=4)
        parts = {"loss": self.loss, "optimizer": optimizer, "updater": updater, "draws": self.draws}
        self.checkpointer = Checkpointer(
            folder, **parts, collector=self.collector, buffer=self.buffer
        )

    def train(self, rounds):
        for step in range(self.checkpointer.load(), rounds):
            self.buffer.extend(self.collector.next())
            self.update(self.buffer.sample())
            self.draws.append((random.random(), np.random.rand(), torch.rand(()).item()))
            self.checkpointer.save(step + 1)
        return self


def numbers(folder, count=0, settings=None):
    buffer, notes = data.ReplayBuffer(storage=data.LazyTensorStorage(9)), {"count": count}
    buffer.extend(torch.arange(count))
    return Checkpointer(folder, settings, buffer=buffer, notes=notes), buffer, notes


def test_a_resumed_run_ends_bit_for_bit_as_an_unbroken_one(tmp_path):
    unbroken = Run(tmp_path / "a", seed=0).train(5)
    Run(tmp_path / "b", seed=0).train(2)
    resumed = Run(tmp_path / "b", seed=1).train(5)
    torch.testing.assert_close(
        resumed.loss.state_dict(), unbroken.loss.state_dict(), rtol=0, atol=0
    )
    assert_same(resumed.buffer[:], unbroken.buffer[:], rtol=0, atol=0)
    assert resumed.draws == unbroken.draws
    assert len(list((tmp_path / "b").glob("buffers-*"))) == 1


@pytest.mark.parametrize("fatal_write", [1, 2])  # the buffer's, and the run's
def test_a_save_that_fails_leaves_the_last_one_whole(tmp_path, monkeypatch, fatal_write):
    checkpointer, buffer, notes = numbers(tmp_path, 3)
    checkpointer.save(1)
    buffer.extend(torch.arange(2)), notes.update(count=5)
    writes = iter([*[checkpoints.write] * (fatal_write - 1), lambda *_: 1 / 0])
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write", lambda *args: next(writes)(*args))
        with pytest.raises(ZeroDivisionError):
            checkpointer.save(2)
    checkpointer, buffer, notes = numbers(tmp_path)
    assert (checkpointer.load(), len(buffer), notes) == (1, 3, {"count": 3})
    checkpointer.save(2)
    assert len(list(tmp_path.glob("buffers-*"))) == 1


def test_another_runs_checkpoint_is_neither_loaded_nor_replaced(tmp_path):
    numbers(tmp_path, 3, {"env": "Hopper"})[0].save(7)
    other, buffer, _ = numbers(tmp_path, 1, {"env": "Ant"})
    with pytest.raises(ValueError, match="env is 'Hopper' there and 'Ant' here"):
        other.load()
    with pytest.raises(FileExistsError, match="has not loaded"):
        other.save(1)
    with pytest.raises(ValueError, match=r"the parts \['buffer', 'notes'\]"):
        Checkpointer(tmp_path, {"env": "Hopper"}, buffer=buffer).load()
    assert len(buffer) == 1
    assert numbers(tmp_path, 0, {"env": "Hopper"})[0].load() == 7


def test_what_cannot_be_restored_in_place_is_refused_at_once(tmp_path):
    with pytest.raises(TypeError, match="frames is a int"):
        Checkpointer(tmp_path, frames=3)


@pytest.mark.parametrize("make", [list, data.ReplayBuffer])
def test_objects_load_only_from_a_trusted_folder(tmp_path, make):
    saved, fresh = make(), make()
    saved.extend([Path("a")])
    Checkpointer(tmp_path, paths=saved).save(1)
    with pytest.raises(ValueError, match="pass allow_pickle=True"):
        Checkpointer(tmp_path, paths=fresh).load()
    assert not len(fresh)
    assert Checkpointer(tmp_path, paths=fresh).load(allow_pickle=True) == 1
    assert fresh[0] == Path("a")


def test_a_damaged_checkpoint_is_refused(tmp_path):
    numbers(tmp_path, 3)[0].save(1)
    (file,) = tmp_path.glob("*.tensors.bin")
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(ValueError, match="damaged"):
        numbers(tmp_path)[0].load()


def test_the_stored_checkpoint_opens_wherever_it_is_moved(tmp_path):
    checkpointer, buffer, notes = numbers(shutil.copytree(GOLDEN, tmp_path / "run"), 0, {"seed": 1})
    assert (checkpointer.load(), buffer[:].tolist(), notes) == (7, [0, 1, 2], {"count": 3})
    assert random.random() == random.Random(1).random()
