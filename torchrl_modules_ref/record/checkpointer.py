"""Saves a whole run, and resumes it."""

import io
import os
import random
import re
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchrl_modules_ref._core import checkpoints
from torchrl_modules_ref._core.checks import check_format
from torchrl_modules_ref.data import ReplayBuffer

FORMAT, VERSION = "training run", 1
BUFFERS = re.compile(r"buffers-[0-9a-f]{16}")


class Checkpointer:
    """Saves the parts of a run in a folder, so that a later process can go on with it.

    The global random streams of torch, NumPy and Python are saved too. If a save is killed, or the
    disk fills, the folder still has the last one, whole. A run's folder serves one process at a time.

    Args:
        folder: Where the checkpoint is. Other files there, such as a log, are left alone.
        settings: What identifies the run, such as its task and its seed. :meth:`load` refuses a
            checkpoint that has others.
        **parts: Whatever has ``state_dict`` and ``load_state_dict``, replay buffers, and dictionaries
            or lists of tensors and plain values. All are restored in place, in this order.

    Examples:
        The second call finds two of its three steps done.

        >>> import tempfile, torch
        >>> from torchrl_modules_ref.record import Checkpointer
        >>> def train(folder, steps):
        ...     net, errors = torch.nn.Linear(3, 1), []
        ...     adam = torch.optim.Adam(net.parameters())
        ...     checkpointer = Checkpointer(folder, net=net, adam=adam, errors=errors)
        ...     for step in range(start := checkpointer.load(), steps):
        ...         (error := net(torch.randn(8, 3)).square().mean()).backward()
        ...         adam.step(); adam.zero_grad(); errors.append(error.item())
        ...         checkpointer.save(step + 1)
        ...     return start, len(errors)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     train(folder, 2), train(folder, 3)
        ((0, 2), (2, 3))
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        settings: Mapping[str, object] | None = None,
        **parts: Any,
    ) -> None:
        for name, part in parts.items():
            if not (isinstance(part, dict | list) or hasattr(part, "load_state_dict")):
                raise TypeError(
                    f"{name} is a {type(part).__name__}, which cannot be restored in place. Keep it "
                    "in a dictionary, or give it state_dict() and load_state_dict()."
                )
        self._folder, self._parts = Path(folder).expanduser().absolute(), parts
        self._settings = {name: repr(value) for name, value in (settings or {}).items()}
        self._replays = {name: x for name, x in parts.items() if isinstance(x, ReplayBuffer)}
        self._is_own = False  # whether the folder's checkpoint is of this run

    def load(self, *, allow_pickle: bool = False) -> int:
        """Restores the parts, and returns the saved step. Without a checkpoint, it returns 0.

        Args:
            allow_pickle: Whether to load objects other than tensors and plain values, such as NumPy's
                numbers. That can run code from the folder, so allow it only for one that you trust.
        """
        if not self._exists():
            return 0
        state = checkpoints.read(self._folder, allow_pickle=False, bulk=None)
        check_format(state, FORMAT, VERSION, str(self._folder))
        self._check_same_run(state)
        saved = self._read(state["parts"], allow_pickle)
        for name, part in self._parts.items():
            if name in self._replays:
                part.loads(self._folder / state["buffers"] / name, allow_pickle=allow_pickle)
            elif isinstance(part, list):
                part[:] = saved[name]
            elif isinstance(part, dict):
                part.clear()
                part.update(saved[name])
            else:
                part.load_state_dict(saved[name])
        _set_streams(state["streams"])
        self._is_own = True
        return state["step"]

    def save(self, step: int) -> None:
        """Replaces the checkpoint. ``step`` is any count of yours, which :meth:`load` returns."""
        if not self._is_own and self._exists():
            raise FileExistsError(
                f"{self._folder} has a checkpoint that this run has not loaded. Call load() to go on "
                "with it, or choose another folder."
            )
        buffers = f"buffers-{secrets.token_hex(8)}"
        state = {"format": FORMAT, "version": VERSION, "step": int(step), "buffers": buffers}
        state |= {"settings": self._settings, "names": list(self._parts)}
        state |= {"parts": self._serialised(), "streams": _streams()}
        try:
            for name, buffer in self._replays.items():
                buffer.dumps(self._folder / buffers / name)
        except BaseException:
            shutil.rmtree(self._folder / buffers, ignore_errors=True)
            raise
        self._is_own = True
        checkpoints.write(self._folder, state)
        for path in self._folder.iterdir():
            if BUFFERS.fullmatch(path.name) and path.name != buffers:
                shutil.rmtree(path)

    def _exists(self) -> bool:
        return (self._folder / checkpoints.MANIFEST).exists()

    def _serialised(self) -> bytes:
        states = {
            name: part if isinstance(part, dict | list) else part.state_dict()
            for name, part in self._parts.items()
            if name not in self._replays
        }
        torch.save(states, file := io.BytesIO())
        return file.getvalue()

    def _read(self, data: bytes, allow_pickle: bool) -> dict[str, Any]:
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
        if unsafe and not allow_pickle:
            raise ValueError(
                f"{self._folder} holds a pickled {min(unsafe)}, and loading that can run code. If you "
                "trust the checkpoint, pass allow_pickle=True."
            )
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=not allow_pickle)

    def _check_same_run(self, state: Mapping[str, Any]) -> None:
        saved, own = state["settings"], self._settings
        if names := sorted(x for x in saved.keys() | own.keys() if saved.get(x) != own.get(x)):
            found = "; ".join(f"{x} is {saved.get(x)} there and {own.get(x)} here" for x in names)
            raise ValueError(f"{self._folder} holds another run: {found}. Choose another folder.")
        if set(state["names"]) != set(self._parts):
            raise ValueError(
                f"{self._folder} has the parts {state['names']}, but this run has {list(self._parts)}."
            )


def _streams() -> dict[str, Any]:
    streams: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    streams["numpy"] = np.random.get_state(legacy=False)
    streams["cuda"] = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return streams | {"mps": torch.mps.get_rng_state() if torch.mps.is_available() else None}


def _set_streams(streams: Mapping[str, Any]) -> None:
    random.setstate(streams["python"])
    np.random.set_state(streams["numpy"])
    torch.set_rng_state(streams["torch"])
    torch.cuda.set_rng_state_all(streams["cuda"][: torch.cuda.device_count()])
    if streams["mps"] is not None and torch.mps.is_available():
        torch.mps.set_rng_state(streams["mps"])
