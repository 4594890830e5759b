"""What every collector does. A test class supplies ``build``, and says how batches are made."""

import io

import pytest
import torch
from tensordict import TensorDict

from tests.collectors.toys import Constant, Walk
from tests.steps import assert_same
from torchrl_modules_ref import data
from torchrl_modules_ref.envs import PendulumEnv, SerialEnv


def trajectories(batches):
    """Maps each id to its steps' process, clock and flag, in the order of delivery."""
    found = {}
    for batch in batches:
        keys = (("collector", "traj_ids"), "pid", "clock", ("next", "done"))
        for id_, *step in zip(*(batch[key].flatten().tolist() for key in keys), strict=True):
            found.setdefault(id_, []).append(step)
    return found


def assert_unbroken(batches, length=3):
    for steps in trajectories(batches).values():
        pids, clocks, flags = zip(*steps, strict=True)
        assert len(set(pids)) == 1
        assert clocks == tuple(range(clocks[0], clocks[0] + len(steps)))
        assert flags == ((False,) * (length - 1) + (True,))[: len(steps)]


class Contract:
    in_step = True  # whether the order of the batches is fixed

    def test_frames_ids_random_steps_and_weights(self):
        policy = Constant()
        options = {"frames_per_batch": 8, "total_frames": 95, "init_random_frames": 9}
        with self.build(lambda: SerialEnv(2, Walk), policy, **options) as collector:
            batches = [collector.next() for _ in range(4)]
            kept = [batch.clone() for batch in batches]
            policy.weight.data.fill_(6)
            batches += [collector.next() for _ in range(4)]
            collector.update_policy_weights_(TensorDict(weight=[7.0]))
            with pytest.raises(ValueError, match=r"name or shape of .'bias'"):
                collector.update_policy_weights_(TensorDict(bias=[0.0]))
            batches += list(collector)
            assert (len(collector), len(batches), list(collector)) == (12, 12, [])
        assert {(batch.numel(), batch.names[-1]) for batch in batches} == {(8, "time")}
        assert_unbroken(batches)
        for batch, copy in zip(batches, kept, strict=False):
            assert_same(batch.exclude("text", "next"), copy.exclude("text", "next"))
            assert batch.reshape(-1)[-1]["text"] == str(batch["clock"].flatten()[-1].item())
        used = [batch["extra"].unique().item() for batch in batches]
        if self.in_step:
            assert used == [0] * 2 + [6] * 2 + [7] * 4 + [8] * 4
        assert (used.count(0), 8 in used) == (2, True)
        assert all(
            (batch["action"].abs() <= 1).all() == (batch["extra"] == 0).all() for batch in batches
        )
        with pytest.raises(RuntimeError, match="shut down"):
            collector.reset()

    def test_a_seed_fixes_the_data_and_a_state_resumes_it(self):
        def starts(count):
            batches = [collector.next() for _ in range(count)]
            return [batch.flatten_keys().to_dict() for batch in batches]

        with self.build(PendulumEnv, frames_per_batch=4, max_frames_per_traj=3) as collector:
            firsts = []
            for seed in (1, 1, 2):
                collector.set_seed(seed)
                batches = starts(1)
                collector.state_dict()  # waits for every worker, so that the next ones include each
                firsts.append(
                    {x for batch in batches + starts(2) for x in batch["th"].flatten().tolist()}
                )
            assert firsts[0] == firsts[1] if self.in_step else firsts[0] & firsts[1]
            assert not firsts[0] & firsts[2]
            torch.save((collector.state_dict(), torch.get_rng_state()), file := io.BytesIO())
            expected = starts(2 if self.in_step else 1)
            collector.set_seed(9)
            state, ambient = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            collector.load_state_dict(state)
            torch.set_rng_state(ambient)
            torch.testing.assert_close(starts(len(expected)), expected, rtol=0, atol=0)

    def test_a_thread_fills_a_buffer_while_this_one_samples(self):
        sampler = data.SliceSampler(slice_len=2)
        buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(50), sampler=sampler)
        options = {"replay_buffer": buffer, "postproc": data.MultiStep(0.5, 2)}
        with self.build(Walk, Constant(), frames_per_batch=4, **options) as collector:
            assert (collector.next(), len(buffer)) == (None, 4)
            collector.start()
            collector.update_policy_weights_(Constant(9.0))
            for _ in range(100_000):
                batch = buffer.sample(20)
                assert (batch["clock"].view(-1, 2).diff() == 1).all()
                if (batch["action"] == 9).all():
                    break
            with collector.pause():
                count = buffer.write_count
                assert set(buffer["next", "reward"].flatten().tolist()) == {1, 1.5}
                assert buffer.write_count == count
            with pytest.raises(RuntimeError, match="Sample from it"):
                collector.next()
        assert (batch["action"] == 9).all()
