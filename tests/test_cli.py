import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from torchrl_modules_ref import cli

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_verify_runs_from_the_wheel_outside_the_checkout(tmp_path):
    """The wheel is the package, byte for byte. `make docs` verifies all of that, and this a part."""
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {
            x: wheel.read(x) for x in wheel.namelist() if x.startswith("torchrl_modules_ref/")
        }
        wheel.extractall(tmp_path / "site")
    files = (x for x in ROOT.glob("torchrl_modules_ref/**/*") if "__pycache__" not in x.parts)
    assert packed == {x.relative_to(ROOT).as_posix(): x.read_bytes() for x in files if x.is_file()}
    assert "torchrl_modules_ref/py.typed" in packed
    script = (
        "import sys; sys.modules['pytest'] = None\n"
        "from torchrl_modules_ref import cli; print(cli.__file__)\n"
        "from torchrl_modules_ref.verify import discovery; list(discovery.modules())\n"
        "parts = ['torchrl_modules_ref.functional', 'SACLoss', 'ParallelEnv', 'Hash']\n"
        "sys.exit(cli.main(['verify', *parts, '--workers', '--timeout', '600']))"
    )
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(ROOT / "tests" / "startup")])
    }
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith(str(tmp_path))
    for counted in ("passed", "checked"):
        assert int(re.search(rf"(\d+) {counted}, 0 failed, 0 skipped", done.stdout)[1]) >= 40


def test_verify_reports_a_wrong_answer_in_the_copy_that_is_first_on_the_path(tmp_path):
    shutil.copytree(ROOT / "torchrl_modules_ref", tmp_path / "copy" / "torchrl_modules_ref")
    with open(tmp_path / "copy/torchrl_modules_ref/functional/distances.py", "a") as file:
        file.write('DISTANCES["l2"] = DISTANCES["l1"]\n')
    script = (
        "import sys; sys.path.insert(0, 'copy'); from torchrl_modules_ref import cli\n"
        "sys.exit(cli.main(['verify', 'distance_loss', 'MLP']))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1
    for kind in ("example", "equation"):
        name = "torchrl_modules_ref.functional.distances.distance_loss"
        assert f"FAILED {name} ({kind} at copy/" in done.stdout
    assert "examples: 1 passed, 1 failed, 0 skipped" in done.stdout


def test_a_short_name_is_ours_first_and_starts_no_worker(tmp_path, monkeypatch, capsys):
    (tmp_path / "distances.py").write_text('""">>> 1\n2"""')
    monkeypatch.chdir(tmp_path)
    assert cli.main(["verify", "-v", "distances", "ParallelEnv", "RayCollector"]) == 2
    out, err = capsys.readouterr()
    assert "passed torchrl_modules_ref.functional.distances.distance_loss\n" in out
    assert f"For {tmp_path / 'distances.py'}, write 'distances:'." in out
    assert re.search(r"skipped \S+ParallelEnv: starts .*--workers", out)
    assert re.search(r"skipped \S+RayCollector: starts Ray", out)
    assert re.findall(r"Nothing ran for '(\w+)'", err) == ["ParallelEnv", "RayCollector"]
    assert cli.main(["verify", "distances:"]) == 1
    assert "FAILED distances (example at distances.py:1)" in capsys.readouterr().out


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
