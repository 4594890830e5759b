"""Copies of the package from a git clone: the working tree, and a revision."""

import io
import shutil
import subprocess
import zipfile
from pathlib import Path

from torchrl_modules_ref.bench.workloads.workload import OURS

PACKAGE = Path(__file__).resolve().parents[2]


def _git(folder: Path, *arguments: str) -> bytes:
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True)
    except FileNotFoundError:
        raise ValueError("git is not installed.") from None
    if done.returncode:
        raise ValueError(done.stderr.decode(errors="replace").strip())
    return done.stdout


def commit_of(package: Path) -> str:
    """Returns the commit, with ``+`` if the package has changed since. Empty outside a clone."""
    try:
        _git(package, "ls-files", "--error-unmatch", "__init__.py")
        changed = bool(_git(package, "status", "--porcelain", "."))
        return _git(package, "rev-parse", "HEAD").decode().strip() + "+" * changed
    except ValueError:
        return ""


def clone_here() -> Path:
    """Returns the root of the clone that holds the current folder."""
    try:
        root = Path(_git(Path.cwd(), "rev-parse", "--show-toplevel").decode().strip())
    except ValueError as error:
        raise ValueError(f"--against must run in a clone of {OURS}. {error}") from None
    if not (root / OURS / "__init__.py").is_file():
        raise ValueError(f"--against must run in a clone of {OURS}, and {root} is not one.")
    return root


def export(root: Path, revision: str | None, folder: Path) -> str:
    """Copies a revision's package, or else the working tree's, and returns its commit.

    Both get the workloads of the running package, so that they are timed on the same code.
    """
    skipped = shutil.ignore_patterns("__pycache__")
    if revision is None:
        commit = commit_of(root / OURS)
        shutil.copytree(root / OURS, folder / OURS, ignore=skipped)
    else:
        try:
            name = f"{revision}^{{commit}}"
            commit = _git(root, "rev-parse", "--verify", "--end-of-options", name).decode().strip()
            archive = _git(root, "archive", "--format=zip", commit, OURS)
        except ValueError as error:
            raise ValueError(f"{revision!r} is not a revision of {OURS}. {error}") from None
        zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    shutil.rmtree(folder / OURS / "bench", ignore_errors=True)
    shutil.copytree(PACKAGE / "bench", folder / OURS / "bench", ignore=skipped)
    return commit
