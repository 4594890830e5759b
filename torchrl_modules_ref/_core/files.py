"""Reads files that someone else may have written, and nothing outside their folder."""

import mmap
from pathlib import Path


def file_in(folder: Path, name: str) -> Path:
    """Returns the path of a plain file that really lies in ``folder``."""
    path = folder / name
    if not path.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"{path} leads out of the checkpoint's folder, so it is not read.")
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing from the checkpoint, or is not a plain file.")
    return path


def mapped(path: Path) -> mmap.mmap | bytes:
    """Returns a file's bytes without loading them. They cannot be written."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
