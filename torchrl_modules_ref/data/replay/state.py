"""A buffer's state: taking it, and restoring all of it or none."""

import collections
import contextlib
import copy as copying
import os
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchrl_modules_ref._core import checkpoints
from torchrl_modules_ref._core.checks import check_format
from torchrl_modules_ref._core.compat.state_dicts import Metadata, metadata_of, with_metadata
from torchrl_modules_ref._core.trees import from_plain, to_plain
from torchrl_modules_ref.data.replay import foreign

FORMAT, VERSION = "replay buffer", 1


def state_of(buffer: Any, copy: bool) -> dict[str, Any]:
    storage, rng = buffer._storage, buffer._rng
    storage._settle()
    transforms = copying.deepcopy(buffer._transform.state_dict())
    return {
        "format": FORMAT,
        "version": VERSION,
        "storage": storage._state(copy),
        "sampler": buffer._sampler._state(storage),
        "write_count": buffer.write_count,
        "batch_size": buffer.batch_size,
        "transforms": dict(transforms),
        "transform_metadata": metadata_of(transforms),
        "generator": None if rng is None else (str(rng.device), rng.get_state()),
        "prefetched": to_plain(prefetched(buffer)),
    }


def prefetched(buffer: Any) -> list[tuple[Any, bool]]:
    return [(future.result(), last) for future, last in buffer._queue if not future.exception()]


def as_queue(batches: list[tuple[Any, bool]]) -> Any:
    queue: Any = collections.deque((Future(), last) for _, last in batches)
    for (future, _), (batch, _) in zip(queue, batches, strict=True):
        future.set_result(batch)
    return queue


def restore(buffer: Any, state: Mapping[str, Any]) -> None:
    check_format(state, FORMAT, VERSION)
    storage, sampler, rng = buffer._storage, buffer._sampler, buffer._rng
    storage._settle()
    with _naming_gaps():
        stored = storage._restored(state["storage"])
        preview = object.__new__(type(storage))
        vars(preview).update(vars(storage) | stored | {"_edits": storage._edits + 1})
        if len(preview) and preview._clock != state["storage"]["clock"]:
            state = _unrolled(state, state["storage"]["clock"] % len(preview))
        sampling = sampler._restored(state["sampler"], preview)
        queue = as_queue(from_plain(state["prefetched"]) if buffer._prefetch else [])
        write_count, batch_size = int(state["write_count"]), state["batch_size"]
        if state["generator"] is not None:
            device, saved = state["generator"]
            rng = torch.Generator(device) if rng is None else rng
            saved = torch.Generator(rng.device).set_state(saved.clone()).get_state()
        if unused := state["sampler"].keys() - {sampler._keeps}:
            warnings.warn(
                f"{type(sampler).__name__} has no use for the saved sampler's {unused.pop()}.",
                stacklevel=2,
            )
        _load_transforms(buffer._transform, state["transforms"], state["transform_metadata"])
    storage._adopt(stored)
    vars(sampler).update(sampling)
    buffer.set_rng(rng if state["generator"] is None else rng.set_state(saved))
    buffer._queue, buffer._writer._write_count = queue, write_count
    buffer._default_batch_size_to(batch_size)


def _unrolled(state: Mapping[str, Any], oldest: int) -> Mapping[str, Any]:
    """Follows items that have moved: priorities move too, and what lists their slots is dropped."""
    sampling = {name: part for name, part in state["sampler"].items() if name != "items"}
    if (saved := sampling.get("priorities")) is not None:
        sampling["priorities"] = {**saved, "weights": saved["weights"].roll(-oldest)}
    return {**state, "sampler": sampling, "prefetched": to_plain([])}


@contextlib.contextmanager
def _naming_gaps() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"The saved state is incomplete or malformed: {error!r}") from error


def _load_transforms(transforms: nn.Module, state: Mapping[str, Any], metadata: Metadata) -> None:
    before = copying.deepcopy(transforms.state_dict())
    after = with_metadata(copying.deepcopy(state), metadata)
    try:
        transforms.load_state_dict(after)
    except BaseException:
        transforms.load_state_dict(before)
        raise


def dump(buffer: Any, path: str | os.PathLike[str]) -> None:
    checkpoints.write(Path(path), state_of(buffer, copy=False))


def load(buffer: Any, path: str | os.PathLike[str], allow_pickle: bool) -> None:
    folder = Path(path)
    if not (folder / checkpoints.MANIFEST).exists() and foreign.is_torchrls(folder):
        state = _from_torchrl(buffer, folder, allow_pickle)
    else:
        state = checkpoints.read(folder, allow_pickle, bulk=("storage", "columns"))
    restore(buffer, state)


def _from_torchrl(buffer: Any, folder: Path, allow_pickle: bool) -> dict[str, Any]:
    labels = hasattr(buffer, "priority_key")
    state = foreign.read(folder, buffer._storage.ndim, labels, allow_pickle)
    if buffer._sampler._keeps == "trajectories":  # TorchRL numbers them in another order
        state["sampler"].pop("items", None)
    absent = {"prefetched": to_plain([]), "transform_metadata": {}}
    return {"format": FORMAT, "version": VERSION} | absent | state
