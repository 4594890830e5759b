"""RayCollector on a real Ray, which runs on loopback."""

import contextlib
import inspect
import ipaddress
import os
import signal
import subprocess
import sys
import time
from functools import partial

import cloudpickle
import psutil
import pytest
import torch

from tests.collectors import toys
from tests.collectors.contract import Contract, assert_unbroken
from tests.collectors.toys import Constant, Walk, survivors
from tests.parity.members import unexplained
from torchrl_modules_ref.collectors import Collector
from torchrl_modules_ref.collectors.distributed import RayCollector, ray_pool

pytestmark = pytest.mark.slow
ray = pytest.importorskip("ray")
cloudpickle.register_pickle_by_value(toys)


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    before = set(psutil.Process().children(recursive=True))
    ray_pool.connect({"num_cpus": 1, "object_store_memory": 10**8, "log_to_driver": False})
    yield
    started = set(psutil.Process().children(recursive=True)) - before
    ray.shutdown()
    assert survivors([x.pid for x in started]) == []


class TestRay(Contract):
    build = staticmethod(partial(RayCollector, num_collectors=2, sync=True))


@pytest.mark.parametrize("sync", [True, False])
def test_a_killed_actor_is_replaced_and_no_batch_is_lost_or_repeated(sync):
    def seeded_walk():
        torch.manual_seed(os.getpid() if sync else 0)  # alike after a death, unless it is reseeded
        return Walk()

    policy, options = Constant(), {"frames_per_batch": 4, "total_frames": 48, "sync": sync}
    with RayCollector([seeded_walk] * (1 + sync), policy, **options) as collector:
        batches = [collector.next()]
        collector.update_policy_weights_(Constant(8.0))
        batches += [collector.next() for _ in range(3)]
        os.kill(victim := batches[-1]["pid"].flatten()[0].item(), signal.SIGKILL)
        batches += list(collector)
    steps = torch.cat([batch.exclude("text", "next").reshape(-1) for batch in batches])
    assert len(steps) == len(steps["noise"].unique()) == 48
    pids = steps["pid"].unique()
    assert len(pids) == 2 + sync
    assert (steps["action"][steps["pid"] == batches[-1]["pid"].flatten()[0]] == 8).all()
    assert victim not in batches[-1]["pid"]
    assert_unbroken(batches)
    for pid in pids:
        clocks = steps["clock"][steps["pid"] == pid]
        assert clocks.tolist() == list(range(len(clocks)))
    assert survivors(pids.tolist()) == []
    assert ray.is_initialized()


@pytest.mark.parametrize(("how", "text"), [("raise", "simulator broke"), ("exit", "died 2 times")])
def test_an_actor_that_keeps_failing_ends_the_collector(how, text, monkeypatch):
    monkeypatch.setattr(ray_pool, "RESTARTS", 1)
    collector = RayCollector(partial(Walk, fails_at=0, how=how), frames_per_batch=1)
    with pytest.raises(RuntimeError, match=f"(?s)Worker 0 .*{text}"):
        collector.next()
    with pytest.raises(RuntimeError, match="shut down"):
        collector.next()


def test_a_hung_actor_is_named_while_another_delivers():
    makers = [Walk, partial(Walk, fails_at=0, how="hang")]
    collector = RayCollector(makers, frames_per_batch=2, timeout=2)
    deadline = time.monotonic() + 30
    with pytest.raises(TimeoutError, match="Worker 1 has not answered"):
        any(time.monotonic() > deadline for _ in collector)


def test_a_replacement_gets_the_policy_that_was_set_and_the_weights_that_were_loaded():
    with RayCollector(Walk, toys.reporter, frames_per_batch=1, sync=True) as collector:
        collector.load_state_dict(collector.state_dict())
        collector.policy = Constant(2.0)
        state = collector.state_dict()
        state["workers"][0]["policy"]["weight"].fill_(3)
        collector.load_state_dict(state)
        os.kill(collector.next()["pid"].item(), signal.SIGKILL)
        assert collector.next()["action"].item() == 3


STUCK = """
import sys, cloudpickle
from tests.collectors import toys
from torchrl_modules_ref.collectors.distributed import RayCollector
cloudpickle.register_pickle_by_value(toys)
make = lambda: toys.Walk(fails_at=1, how="keep the lock")
cluster = {"address": sys.argv[1]}
collector = RayCollector(make, frames_per_batch=1, sync=True, ray_init_config=cluster)
print("pid", collector.next()["pid"].item(), flush=True)
collector.next()
"""
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def test_an_actor_stuck_in_native_code_ends_with_its_driver(pytestconfig):
    command = [sys.executable, "-c", STUCK, ray.get_runtime_context().gcs_address]
    options = {"env": os.environ | LOOPBACK, "cwd": pytestconfig.rootpath, "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as driver:
        actor = next(int(line[4:]) for line in driver.stdout if line.startswith("pid "))
        time.sleep(1)
        driver.kill()
    assert survivors([actor], 40) == []


JOINS = """
import sys, ray
from torchrl_modules_ref.collectors.distributed import RayCollector
from torchrl_modules_ref.envs import PendulumEnv
with RayCollector(PendulumEnv, frames_per_batch=3, ray_init_config={"address": sys.argv[1]}) as c:
    print(len(c.next()), ray.get_runtime_context().get_node_id(), end=" ")
print(ray.is_initialized())
"""


def test_it_joins_a_cluster_by_address_and_leaves_it_running():
    context = ray.get_runtime_context()
    command = [sys.executable, "-c", JOINS, context.gcs_address]
    out = subprocess.check_output(command, env=os.environ | LOOPBACK, text=True)
    assert out.split()[-3:] == ["3", context.get_node_id(), "False"]
    assert ray.get(ray.put(1)) == 1
    with pytest.raises(ValueError, match="running already"):
        RayCollector(Walk, frames_per_batch=1, ray_init_config={"num_cpus": 1})


def test_the_local_ray_listens_on_loopback_only_and_has_no_dashboard():
    found, commands = set(), ""
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {ipaddress.ip_address(x.laddr.ip) for x in process.net_connections("inet")}
            commands += " ".join(process.cmdline())
    assert found
    assert all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in found)
    assert ("raylet" in commands, "dashboard.py" in commands) == (True, False)


def test_the_backend_and_collector_kwargs():
    options = {"backend_options": {"collector_kwargs": {"max_frames_per_traj": 2}}, "sync": True}
    with Collector(Walk, frames_per_batch=3, backend="ray", **options) as collector:
        assert type(collector) is RayCollector
        assert collector.next()["step_count"].flatten().tolist() == [0, 1, 0]
    with pytest.raises(ValueError, match="both directly and in collector_kwargs"):
        RayCollector(Walk, frames_per_batch=3, collector_kwargs={"frames_per_batch": 4})


@pytest.fixture
def _peer_left_as_it_was():
    """An actor of TorchRL's adds to its class and its methods, which the parity tests would see."""
    kind = pytest.importorskip("torchrl.collectors").Collector
    methods = [inspect.unwrap(x) for _, x in inspect.getmembers(kind, inspect.isfunction)]
    before = {x: set(vars(x)) for x in (kind, *methods)}
    yield
    for owner, names in before.items():
        for name in vars(owner).keys() - names:
            delattr(owner, name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("_peer_left_as_it_was")
def test_each_member_of_an_object_is_here_or_explained():
    peer = pytest.importorskip("torchrl.collectors.distributed").RayCollector
    makers = [pytest.importorskip("torchrl.envs").PendulumEnv]
    theirs = peer(makers, None, frames_per_batch=1, remote_configs={"num_cpus": 0, "num_gpus": 0})
    try:
        with RayCollector(Walk, frames_per_batch=1) as ours:
            assert unexplained(ours, theirs) == []
    finally:
        theirs.shutdown()
