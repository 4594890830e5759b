"""Runners in other processes: what they are asked, and when."""

import collections
import contextlib
import dataclasses
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_modules_ref._core.checks import check_positive_int
from torchrl_modules_ref._core.sharing.closures import Parcel, dumps, held_by, weights_in
from torchrl_modules_ref._core.sharing.pooling import Changes, Copies, Entry, Hub
from torchrl_modules_ref._core.trees import (
    Leaves,
    Node,
    from_plain,
    leaf_nodes,
    put_together,
    take_apart,
    to_plain,
)
from torchrl_modules_ref.collectors.base import Devices
from torchrl_modules_ref.collectors.runner import Collected, Recipe, Runner
from torchrl_modules_ref.collectors.weights import Snapshot, check_filled
from torchrl_modules_ref.data.specs.base import Device
from torchrl_modules_ref.envs.batched.member import repeaters, simulators

# Pickled calls in order, by what they set. A later one replaces an earlier one of the same subject.
Updates = dict[str | frozenset[str], bytes]
# A batch on its way from a worker: its layout, its leaves and its device.
Packed = tuple[Node, Leaves, Device | None]


class Fleet:
    """Keeps a pool of workers busy, in step with each other or each at its own pace."""

    def __init__(
        self,
        recipe: Recipe,
        storing_device: Devices,
        count: int | None,
        in_step: bool,
        init_fn: Callable[[], object] | None,
        make_pool: Callable[["Fleet"], Any],
    ) -> None:
        if count is None:
            if not isinstance(recipe.env, Sequence):
                raise ValueError("Give a list with a function for each worker, or their number.")
            count = len(recipe.env)
        self.size = count = check_positive_int("The number of workers", count)
        check_filled(recipe.policy)
        fields = {
            field: for_each(name, getattr(recipe, field), count)
            for field, name in (
                ("env", "create_env_fn"),
                ("env_kwargs", "create_env_kwargs"),
                ("policy_factory", "policy_factory"),
                ("env_device", "env_device"),
                ("policy_device", "policy_device"),
            )
        }
        recipes = [
            dataclasses.replace(recipe, **{name: values[i] for name, values in fields.items()})
            for i in range(count)
        ]
        self._recipes = list(
            map(
                Parcel,
                recipes,
                weights_in([(x.env, x.env_kwargs, x.policy_factory) for x in recipes]),
            )
        )
        self._devices = for_each("storing_device", storing_device, count)
        self._seeds = torch.randint(2**31, (count,), device="cpu").tolist()
        self.shares, self.is_closed, self._init_fn = count if in_step else 1, False, init_fn
        self._in_step, self._busy = in_step, set[int]()
        self._ready: collections.deque[tuple[int, Collected]] = collections.deque()
        # The updates that each worker has not had, and all that its replacement would need.
        self._unsent: list[Updates] = [{} for _ in range(count)]
        self._history: list[Updates] = [{} for _ in range(count)]
        self._hub = Hub([[]] * count, {})
        self._pool = make_pool(self)
        with self._closing_on_failure():
            found = self.ask("introduce", dict.fromkeys(range(count), ())).values()
            self._hub = Hub([entries for entries, _ in found], held_by(self._recipes))
            copies = repeaters([addresses for _, addresses in found])  # would share their streams
            self.ask("set_seed", {i: (self._seeds[i], False) for i in copies})

    def factory(self, worker: int, replaces: bool = False) -> Callable[[], "Remote"]:
        """Returns what builds a worker. A replacement gets a new seed, so as not to repeat data."""
        if replaces:
            sequence = np.random.SeedSequence([self._seeds[worker], worker])
            self._seeds[worker] = int(sequence.generate_state(1)[0])
        recipe, seed = self._recipes[worker], self._seeds[worker]
        past = self._history[worker], self._hub.everything(worker)
        return partial(Remote, recipe, self._init_fn, seed, replaces, *past)

    def ask(self, method: str, arguments: dict[int, tuple[object, ...]]) -> dict[int, Any]:
        with self._closing_on_failure():
            self._receive(wait_for_all=True)
            self._submit(method, arguments)
        try:
            results = self._hub.absorb(self._pool.results(arguments))
        except KeyboardInterrupt:
            self.close()
            raise
        for worker, args in arguments.items():
            if method == "set_seed":
                self._seeds[worker] = args[0]
            elif method == "load_state":
                self._history[worker] = {method: cloudpickle.dumps((method, args))}
        return results

    def next_batches(
        self, frames: int, left: float, at_random: float
    ) -> list[tuple[int, Collected]]:
        """Returns the parts of a batch. The counts are of batches, with this one."""
        with self._closing_on_failure():
            if self._in_step:
                self._busy = set(range(self.size))
                self._submit("collect", dict.fromkeys(self._busy, (frames, at_random > 0)))
                self._receive(wait_for_all=True)
                return sorted((self._ready.popleft() for _ in range(self.size)), key=lambda x: x[0])
            self._occupy(frames, left, at_random)
            if not self._ready:
                self._receive(wait_for_all=False)
            batch = self._ready.popleft()
            self._occupy(frames, left - 1, at_random - 1)
            return [batch]

    def set_weights(self, snapshot: Snapshot, workers: Sequence[int]) -> None:
        """A busy worker gets them with its next request, so that nobody waits."""
        message = dumps(("load_weights", snapshot))
        kind, content = snapshot
        subject = "weights" if kind in ("state", "function") else frozenset([kind, *content])
        for worker in workers:
            for updates in (self._unsent[worker], self._history[worker]):
                updates.pop(subject, None)
                updates[subject] = message

    @property
    def waiting(self) -> list[Any]:
        """The batches that have been collected and not delivered, as plain data."""
        return [(i, to_plain(x.steps), x.ends.tolist(), x.restarted) for i, x in self._ready]

    @waiting.setter
    def waiting(self, batches: list[Any]) -> None:
        self._ready = collections.deque(
            (i, Collected(from_plain(steps), np.array(ends), restarted))
            for i, steps, ends, restarted in batches
        )

    def close(self, close_env: bool = True) -> None:
        self.is_closed = True
        self._pool.close()

    def _occupy(self, frames: int, left: float, at_random: float) -> None:
        """Has each worker one batch ahead, as long as that batch will be delivered."""
        for worker in sorted(set(range(self.size)) - self._busy - {i for i, _ in self._ready}):
            if (ahead := len(self._busy) + len(self._ready)) < left:
                self._submit("collect", {worker: (frames, ahead < at_random)})
                self._busy.add(worker)

    def _submit(self, method: str, arguments: dict[int, tuple[object, ...]]) -> None:
        self._hub.level()
        requests = {
            i: (self._unsent[i], self._hub.news(i), method, x) for i, x in arguments.items()
        }
        self._pool.submit("serve", requests)
        for worker in arguments:
            self._unsent[worker] = {}

    def _receive(self, wait_for_all: bool) -> None:
        answers = self._pool.results(sorted(self._busy), wait_for_all)
        for worker, collected in self._hub.absorb(answers).items():
            steps = _unpacked(collected.steps, self._devices[worker])
            self._ready.append((worker, collected._replace(steps=steps)))
            self._busy.remove(worker)

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


class Remote(Runner):
    """A runner in a worker, which has torch's generator to itself."""

    def __init__(
        self,
        recipe: Parcel,
        init_fn: Callable[[], object] | None,
        seed: int,
        reseeds: bool,
        updates: Updates,
        news: Changes,
    ) -> None:
        torch.manual_seed(seed)
        if init_fn is not None:
            init_fn()
        super().__init__(recipe.content)
        self.env._specs()  # on seeing these, a transform may draw a matrix or learn its shapes
        self._copies = Copies(self.env, self.policy, weights=recipe.weights)
        self._address = recipe.address
        self.serve(updates, news, *(("set_seed", (seed, False)) if reseeds else ("reset", ())))

    def serve(
        self, updates: Updates, news: Changes, method: str, args: tuple[object, ...]
    ) -> tuple[Any, Changes]:
        for message in updates.values():
            name, arguments = pickle.loads(message)
            getattr(self, name)(*arguments)
        result, changes = self._copies.around(news, getattr(self, method), *args)
        if method == "collect":
            result = result._replace(steps=_packed(result.steps))
        return result, changes

    def introduce(self) -> tuple[list[Entry], list[int | None]]:
        return self._copies.entries(self._address), list(map(self._address, simulators(self.env)))

    def _seed_policy(self, seed: int) -> None:
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)

    def _generators(self) -> dict[str, torch.Generator]:
        return super()._generators() | {"torch": torch.default_generator}


def for_each(name: str, value: Any, count: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"There are {count} workers, but {name} has {len(value)} entries.")
    return list(value)


def _packed(steps: TensorDictBase) -> Packed:
    """NumPy's arrays pickle many times as fast as tensors."""
    node, leaves = take_apart(steps, 0)
    for path, x in leaves.items():
        if isinstance(x, Tensor):
            leaves[path] = x.cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return node, leaves, steps.device


def _unpacked(packed: Packed, storing_device: Device | None) -> TensorDictBase:
    node, leaves, device = packed
    for path, (kind, shape, dtype) in leaf_nodes(node):
        if kind == "tensor":
            raw = torch.from_numpy(np.require(leaves[path], requirements="W"))
            leaves[path] = (
                raw.view(dtype).view(shape) if len(raw) else torch.empty(shape, dtype=dtype)
            )
    steps = put_together(node, leaves, ())
    steps.names = [*[None] * (steps.ndim - 1), "time"]
    device = device if storing_device is None else storing_device
    return steps if device is None else steps.to(device)
