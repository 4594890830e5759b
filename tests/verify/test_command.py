"""`torchrl-ref verify` on other people's code, which may do anything."""

import contextlib
import functools
import multiprocessing
import os
import pty
import re
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.verify.commands import run_command
from torchrl_modules_ref import cli
from torchrl_modules_ref.verify import checks
from torchrl_modules_ref.verify.docstrings import Docstring

COMMAND = [sys.executable, "-m", "torchrl_modules_ref", "verify"]
GOOD = ">>> 1 + 1\n2"


def function(name, docstring):
    return f'def {name}():\n    r"""\n{textwrap.indent(docstring, "    ")}\n    """\n'


def functions(**docstrings):
    return "".join(function(*pair) for pair in docstrings.items())


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")


@functools.cache
def lone_process():
    """It has no other thread, so it forks, as the command does. A worker of pytest-xdist cannot."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module", autouse=True)
def _ends_the_lone_process():
    yield
    lone_process().shutdown()
    lone_process.cache_clear()


def verify(folder, *arguments, here=False):
    call = functools.partial(run_command, folder, "verify", "-v", *arguments)
    status, out, err = call() if here else lone_process().submit(call).result()
    reports = re.findall(r"^(passed|skipped|FAILED) ([\w.]+)(.*(?:\n .*)*)", out, re.M)
    return SimpleNamespace(
        status=status,
        out=out,
        err=err,
        passed=[name for word, name, _ in reports if word == "passed"],
        skipped={name: rest for word, name, rest in reports if word == "skipped"},
        failed={name: rest for word, name, rest in reports if word == "FAILED"},
    )


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


LOSSES = '''\
"""\\
>>> 2 * 2
4
"""
import functools
import math
from elsewhere import theirs

def double(x):
    """Doubles.

    .. equation:: y = 2 * x

    >>> from mine.losses import double
    >>> double(2)
    4
    """
    return 2 * x

def wrong_sign(x):
    """.. equation:: y = -x"""
    return x

def wrong_loop(x):
    """.. math:: y = x

    .. reference::

        x = torch.randn(3)
        expected = x + 1
    """
    return x

def borrows():
    """.. math:: x

    >>> 1
    1
    >>> math.pi > 3  # borrowed
    True
    """

def malformed():
    """
    >>>1
    """

alias = double

class Loss:
    @property
    def shown(self):
        """>>> "twice"
        'twice'
        """
    @functools.cached_property
    def cached(self):
        """>>> "twice"
        'twice'
        """
    @staticmethod
    def half(x):
        """.. equation:: y = x / 2"""
        return x / 2
    @classmethod
    @functools.cache
    def make(cls):
        """
        ```
        >>> 3
        3
        ```
        """
'''
PACKAGE = {
    "elsewhere.py": function("theirs", ">>> 1\n2"),
    "mine/__init__.py": "from mine.losses import Loss, double",
    "mine/__main__.py": "open('main ran', 'w')",
    "mine/losses.py": LOSSES,
    "mine/public.py": "from mine.losses import double\n__all__ = ['double']",
    "mine/empty.py": "",
    "mine/loose/good.py": function("f", GOOD),
    "mine/skipping.py": "__doctest_requires__ = {'needs': ['no_such>=1']}\n"
    + functions(needs=GOOD, marked=">>> 1  # doctest: +SKIP\n2"),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("project"), PACKAGE)
    return folder


@pytest.fixture(scope="module")
def whole(project):
    return verify(project, "mine/", here=True)


def test_each_object_is_found_once_and_counted(whole, project):
    inside = ["", ".double", ".double", ".Loss.shown", ".Loss.cached", ".Loss.half", ".Loss.make"]
    assert whole.passed == ["mine.loose.good.f", *(f"mine.losses{name}" for name in inside)]
    assert "examples: 6 passed, 2 failed, 2 skipped\n" in whole.out
    assert "equations: 2 checked, 2 failed, 0 skipped, 1 unchecked\n" in whole.out
    assert "unchecked mine.losses.borrows: 1" in whole.out
    assert whole.status == 1
    assert not (project / "main ran").exists()


@pytest.mark.parametrize(
    ("name", "kind", "line", "cause"),
    [
        ("wrong_sign", "equation", "y = -x", "y"),
        ("wrong_loop", "equation", "reference::", "expected"),
        ("borrows", "example", "# borrowed", "NameError: name 'math'"),
        ("malformed", "example", ">>>1", "lacks blank after >>>"),
    ],
)
def test_a_failure_has_its_object_its_line_and_its_cause(whole, name, kind, line, cause):
    number = LOSSES.count("\n", 0, LOSSES.index(line)) + 1
    place, _, account = whole.failed[f"mine.losses.{name}"].partition("\n")
    assert place == f" ({kind} at mine/losses.py:{number})"
    assert cause in account


def test_a_log_has_a_plain_line_for_each_module(whole):
    lines = ["importing mine", "[3/14] mine.loose.good", "[4/14] mine.losses"]
    assert whole.err.splitlines() == lines


def test_a_terminal_has_one_line_that_is_wiped(project, monkeypatch):
    reader, writer = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.chdir(project)
    with open(reader, "rb", 0) as screen, open(writer, "w") as terminal:
        with contextlib.redirect_stderr(terminal):
            assert cli.main(["verify", "mine.loose"]) == 0
        shown = b""
        while not shown.endswith(b"[1/1] mine.loose.good.f\r\x1b[K"):
            shown += screen.read(1)
    assert b"\n" not in shown


@pytest.mark.parametrize(
    ("name", "passed"),
    [
        ("mine.double", ["mine.losses.double"] * 2),
        ("mine.public", ["mine.losses.double"] * 2),
        ("mine:Loss.cached", ["mine.losses.Loss.cached"]),
        ("mine.Loss.make", ["mine.losses.Loss.make"]),
        ("./mine/loose/good.py", ["mine.loose.good.f"]),
    ],
)
def test_a_name_or_a_path_selects(project, name, passed):
    done = verify(project, name)
    assert (done.status, done.passed) == (0, passed)


def test_exclusion(project):
    done = verify(
        project, "mine.losses", "--exclude", "wrong_*", "--exclude", "Loss", "--exclude=*r*"
    )
    assert (done.status, done.passed) == (0, ["mine.losses", *["mine.losses.double"] * 2])
    assert "excluded: 8" in done.out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("mine.skipping", "Nothing ran for 'mine.skipping': all was skipped"),
        ("mine.loose mine.empty", "Nothing ran for 'mine.empty': no example"),
        ("mine.loose --exclude good", "outside what was excluded"),
        ("mine.loose --exclude god", "--exclude 'god' fits no module"),
        ("mine.loose mine.lose", "has no attribute 'lose'"),
        ("yours.losses", "no module 'yours'"),
        ("mine.__main__", "is a program"),
        ("mine/__main__.py", "is a program"),
        ("mine/none.py", "nor a file or folder that exists"),
        (".", "is no package"),
        ("mine.loose --timeout nan", "positive number"),
    ],
)
def test_running_nothing_is_no_success(project, arguments, cause):
    done = verify(project, *arguments.split())
    assert done.status == 2
    assert cause in done.err


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("#", "# coding: latin-1").encode("latin-1"),
        lambda text: text.replace("    ", "\t").encode(),
        lambda text: text.replace("    >>> ", "\xa0 \xa0 >>>\xa0").encode(),
    ],
    ids=["windows", "latin-1", "tabs", "no-break spaces"],
)
def test_a_file_as_people_save_it(tmp_path, save):
    text = "#\n" + function("f", ">>> print('é')\né\n>>> 1\n2")
    (tmp_path / "my losses.py").write_bytes(save(text))
    assert (
        "(example at my losses.py:6)\n    Failed example:\n" in verify(tmp_path, "my losses.py").out
    )


def test_a_file_that_has_the_name_of_a_loaded_module_is_refused(tmp_path):
    write(tmp_path, {"doctest.py": function("f", GOOD)})
    done = verify(tmp_path, "doctest.py")
    assert (done.status, done.passed) == (2, [])
    assert "Rename it" in done.err


def optimize(monkeypatch, level):
    """Stands in for -O and -OO, under which Python would compile all of torch again."""
    flags = {name: getattr(sys.flags, name) for name in dir(sys.flags) if name[0] != "_"}
    monkeypatch.setattr(sys, "flags", SimpleNamespace(**flags | {"optimize": level}))


def test_stripped_docstrings_are_no_success(project, monkeypatch):
    optimize(monkeypatch, 2)
    done = verify(project, "mine.loose", here=True)
    assert (done.status, done.passed) == (2, [])
    assert "without -OO" in done.err


def test_a_stripped_assert_is_no_success(monkeypatch):
    optimize(monkeypatch, 1)
    (check,) = checks.checks_of(Docstring("sys.f", sys, None, ">>> assert False"))
    assert "-O removes" in check.obstacle


MISHAPS = {
    "exits": (">>> import sys\n>>> sys.exit(0)", "SystemExit"),
    "vanishes": (">>> import os\n>>> os._exit(0)", "exited early, with status 0"),
    "reads": (">>> 0\n0\n>>> input()", "EOFError"),
    "segfaults": (">>> import ctypes\n>>> ctypes.string_at(0)", "Segmentation fault"),
    "interrupts": (">>> 0\n0\n>>> raise KeyboardInterrupt", "KeyboardInterrupt"),
    "floods": (">>> 0\n0\n>>> while True: print('x' * 9999)", "printed more than"),
    "escapes": (">>> 0\n0\n>>> print('\\x1b[2J')", "\\x1b[2J"),
}


def test_a_mishap_fails_its_own_example_alone(tmp_path):
    sources = {name: text for name, (text, _) in MISHAPS.items()}
    files = {"bad/a.py": functions(**sources, good=GOOD), "bad/z.py": function("f", GOOD)}
    imports = {"raises": "\n1 / 0", "syntax": "\n(", "quits": "\nraise SystemExit(0)"}
    files |= {f"bad/{name}.py": text for name, text in imports.items()}
    write(tmp_path, files | {"bad/dies.py": "import os; os.abort()"})
    done = verify(tmp_path, "bad/")
    assert (done.status, done.passed) == (1, ["bad.a.good", "bad.z.f"])
    lines = files["bad/a.py"].splitlines()
    for name, (text, cause) in MISHAPS.items():
        line = lines.index(f"    {text.splitlines()[-1]}") + 1
        assert done.failed[f"bad.a.{name}"].startswith(f" (example at bad/a.py:{line})")
        assert cause in done.failed[f"bad.a.{name}"]
    for name in imports:
        assert done.failed[f"bad.{name}"].startswith(f" (import at bad/{name}.py:2)")
    assert "Aborted" in done.failed["bad.dies"]
    assert "imports: 4 failed" in done.out


@pytest.mark.slow
def test_what_hangs_is_ended(tmp_path):
    hangs = ">>> import signal\n>>> _ = signal.signal(15, signal.SIG_IGN)\n>>> sum(range(10**15))"
    files = {"slow/a.py": "while True: pass", "slow/b.py": functions(hangs=hangs, good=GOOD)}
    write(tmp_path, files)
    done = verify(tmp_path, "slow/", "--timeout", "3")
    assert (done.status, done.passed) == (1, ["slow.b.good"])
    assert "within 3 seconds" in done.failed["slow.a"]
    assert re.match(
        r" \(example at slow/b.py:5\)\s+.*within 3 seconds", done.failed["slow.b.hangs"]
    )


MEDDLES = """\
>>> import os, random, torch
>>> torch.get_default_dtype(), torch.is_grad_enabled(), os.listdir(), os.getenv("MEDDLED")
(torch.float32, True, [], None)
>>> round(random.random(), 3), round(torch.rand(()).item(), 3), torch.tensor(0.5)
(0.844, 0.496, tensor(0.5000))
>>> torch.set_default_dtype(torch.float64); _ = torch.set_grad_enabled(False)
>>> torch.set_printoptions(precision=1); os.environ["MEDDLED"] = "1"
>>> class Mine: pass
>>> torch.save(Mine(), "litter.pt"); os.chdir("/")"""


def test_no_example_or_import_changes_what_another_finds(tmp_path):
    meddling = "import torch; torch.set_default_dtype(torch.float64)\n" + function("f", GOOD)
    write(tmp_path, {"state/a.py": meddling, "state/b.py": functions(f=MEDDLES, g=MEDDLES)})
    assert verify(tmp_path, "state/").passed == ["state.a.f", "state.b.f", "state.b.g"]
    assert not list(tmp_path.rglob("litter.pt"))


@pytest.mark.slow  # a new interpreter loads torch
def test_a_module_keeps_the_threads_that_its_import_starts(tmp_path):
    pool = "import concurrent.futures as c\npool = c.ThreadPoolExecutor(1)\npool.submit(int).result()\n"
    example = ">>> from threaded import pool\n>>> pool.submit(abs, -1).result()\n1"
    write(tmp_path, {"threaded.py": pool + function("f", example)})
    assert verify(tmp_path, "threaded.py").passed == ["threaded.f"]


@pytest.mark.slow  # a new interpreter loads torch
def test_what_torch_refuses_in_a_fork_runs_in_a_new_interpreter(tmp_path):
    refusal = "Cannot re-initialize CUDA in forked subprocess"
    example = f">>> import gpu, os\n>>> assert gpu.PID == os.getpid(), {refusal!r}"
    write(tmp_path, {"gpu.py": "import os\nPID = os.getpid()\n" + function("f", example)})
    assert verify(tmp_path, "gpu.py").passed == ["gpu.f"]


def starters(mark):
    """Examples that each leave a file, in a process that they start or in a stand-in for Ray."""
    touch = f"pathlib.Path({str(mark)!r}).touch"
    process = ">>> p = multiprocessing.get_context({!r}).Process(target={}); p.start(); p.join()"
    examples = {
        "forks": process.format("fork", touch),
        "spawns": process.format("spawn", touch),
        "hides": f">>> try: _ = os.system('touch {mark}')\n... except BaseException: pass",
        "runs": f">>> _ = subprocess.run(['touch', {str(mark)!r}])",
        "joins": f">>> from ray import init\n>>> init({touch})",
    }
    imports = ">>> import multiprocessing, os, pathlib, subprocess\n"
    return {name: imports + text for name, text in examples.items()}


@pytest.fixture
def crowd(tmp_path):
    asks = "import subprocess; subprocess.run(['true'])\n"
    files = {
        "ray.py": "def init(then): then()",
        "crowd/a.py": asks + functions(**starters(tmp_path / "started"), good=GOOD),
        "crowd/b.py": f"import subprocess; subprocess.Popen(['touch', '{tmp_path}/started']).wait()",
    }
    write(tmp_path, files)
    return tmp_path


def test_no_worker_starts_unasked(crowd):
    done = verify(crowd, "crowd/")
    assert (done.status, done.passed) == (0, ["crowd.a.good"])
    assert set(done.skipped) == {"crowd.b", *(f"crowd.a.{name}" for name in starters(""))}
    assert all("--workers" in reason for reason in done.skipped.values())
    assert not (crowd / "started").exists()


def test_workers_start_when_asked(crowd):
    done = verify(crowd, "crowd.a", "--workers")
    assert (done.status, len(done.passed), done.skipped) == (0, 6, {})
    assert (crowd / "started").exists()


def leaves_a_daemon(file):
    """An example that starts a daemon which ignores SIGTERM, and notes the two processes' numbers."""
    daemon = "trap '' TERM; sleep 600 > /dev/null & echo $!"
    return (
        ">>> import os, pathlib, subprocess, time\n"
        f">>> pid = subprocess.check_output({daemon!r}, shell=True, start_new_session=True)\n"
        ">>> _ = pathlib.Path('pids').write_text(f'{int(pid)} {os.getpid()} {os.getcwd()}')\n"
        f">>> os.rename('pids', {str(file)!r})\n"
    )


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", ">>> os._exit(1)"])
def test_no_process_outlives_its_example(tmp_path, ending):
    write(tmp_path, {"one.py": function("f", leaves_a_daemon(tmp_path / "pids") + ending)})
    assert verify(tmp_path, "one.py", "--workers").status == bool(ending)
    *pids, folder = (tmp_path / "pids").read_text().split()
    assert all(is_gone(int(pid)) for pid in pids)
    assert not Path(folder).exists()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_command(tmp_path, number):
    example = leaves_a_daemon(tmp_path / "pids") + ">>> time.sleep(600)"
    write(tmp_path, {"deep/er/one.py": function("f", example)})
    with subprocess.Popen(
        [*COMMAND, "deep.er", "--workers"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as command:
        while not (tmp_path / "pids").exists():
            assert command.poll() is None
            time.sleep(0.05)
        family = [x.pid for x in psutil.Process(command.pid).children(recursive=True)]
        os.killpg(command.pid, number)
        err = command.stderr.read()
    *pids, folder = (tmp_path / "pids").read_text().split()
    assert set(map(int, pids)) < set(family)
    if number == signal.SIGINT:
        assert (command.returncode, err.splitlines()[-1]) == (
            130,
            "Interrupted after 0 of 1 checks.",
        )
    deadline = time.monotonic() + (30 if number == signal.SIGKILL else 0)
    while not all(map(is_gone, family)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not Path(folder).parent.exists()
