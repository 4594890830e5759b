import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from torchrl_modules_ref import cli
from torchrl_modules_ref.envs.transforms import hash as hash_module
from torchrl_modules_ref.functional import distances

ROOT = Path(__file__).parents[1]


@pytest.mark.slow  # one of the examples starts Ray
def test_verify_runs_from_the_wheel_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "torchrl_modules_ref/py.typed" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    script = (
        "import sys; sys.modules['pytest'] = None\n"
        "from torchrl_modules_ref import cli; print(cli.__file__); sys.exit(cli.main(['verify']))"
    )
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(ROOT / "tests" / "startup")])
    }
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith(str(tmp_path))
    assert int(re.search(r"(\d+) passed, 0 failed, 0 skipped", done.stdout)[1]) >= 40


def test_verify_reports_a_wrong_answer(monkeypatch, capsys):
    monkeypatch.setitem(distances.DISTANCES, "l2", distances.DISTANCES["l1"])
    assert cli.main(["verify", "distance_loss", "MLP"]) == 1
    out = capsys.readouterr().out
    assert "FAILED torchrl_modules_ref.functional.distances.distance_loss" in out
    assert "1 passed, 1 failed, 0 skipped" in out


def test_verify_skips_an_example_whose_package_is_missing(monkeypatch, capsys):
    monkeypatch.setattr(hash_module, "__doctest_requires__", {"Hash": ["no_such"]}, raising=False)
    assert cli.main(["verify", "Hash"]) == 0
    assert "Hash: needs no_such" in capsys.readouterr().out


def test_verify_refuses_an_unknown_name(capsys):
    assert cli.main(["verify", "Nothing"]) == 2
    assert "'Nothing'" in capsys.readouterr().err


def test_a_command_is_required():
    with pytest.raises(SystemExit, match="2"):
        cli.main([])


def test_importing_loads_neither_numba_nor_torchrl():
    script = (
        "import sys, torchrl_modules_ref.objectives, torchrl_modules_ref.envs\n"
        "print(sorted({'numba', 'torchrl', 'gymnasium'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
