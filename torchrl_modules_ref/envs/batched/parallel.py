"""A batch of environments, each in its own process."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torchrl_modules_ref._core.checks import check_positive_int, check_timeout
from torchrl_modules_ref._core.keys import key_path
from torchrl_modules_ref._core.workers import Workers
from torchrl_modules_ref.data.specs.base import Device
from torchrl_modules_ref.envs.batched.base import (
    BatchedEnv,
    Factories,
    FactoryKwargs,
    member_factories,
)
from torchrl_modules_ref.envs.batched.member import Member
from torchrl_modules_ref.envs.batched.shared import Mailboxes, Places
from torchrl_modules_ref.envs.spec_access import INPUTS, OUTPUTS

IN, OUT = ("in",), ("out",)


class ParallelEnv(BatchedEnv):
    """Several environments as one, each in its own process, with tensors in shared memory.

    It gives the same data as :class:`SerialEnv`, and pays off when a step takes more than a few
    hundred microseconds. A worker that raises, dies or hangs gives an error with its traceback or
    exit status. The workers end with :meth:`close`, with Ctrl-C during a call, and with this process.

    Args:
        num_workers: The number of environments.
        create_env_fn: Makes an environment, or a list with a function for each. Lambdas work.
        create_env_kwargs: Its arguments, or a list with the arguments for each.
        device: The device of the batch. Defaults to the environments'.
        num_sub_threads: The number of torch threads in each worker.
        serial_for_single: A speed hint without effect. For one environment, use :class:`SerialEnv`.
        mp_start_method: ``"spawn"`` (the default), ``"forkserver"`` or ``"fork"``. The first two
            import your script again, so keep its work under ``if __name__ == "__main__":``.
        daemon: Whether the workers are daemons, which cannot have workers of their own.
        shutdown_timeout: The seconds that a worker gets to close, before it is killed.
        timeout: The seconds after which a silent worker counts as hung. Its start may take 600.
            ``None`` waits for ever.

    Keys:
        Those of one environment, with ``num_workers`` in front of each shape.

    Examples:
        >>> from torchrl_modules_ref.envs import ParallelEnv, PendulumEnv, StepCounter
        >>> env = ParallelEnv(2, lambda: PendulumEnv().append_transform(StepCounter(2)))
        >>> env.rollout(3, break_when_any_done=False)["step_count"].squeeze(-1).tolist()
        [[0, 1, 0], [0, 1, 0]]
        >>> env.close()
    """

    def __init__(
        self,
        num_workers: int,
        create_env_fn: Factories,
        *,
        create_env_kwargs: FactoryKwargs = None,
        device: Device | None = None,
        num_sub_threads: int = 1,
        serial_for_single: bool = False,
        mp_start_method: str | None = None,
        daemon: bool = False,
        shutdown_timeout: float = 10.0,
        timeout: float | None = 120.0,
    ) -> None:
        super().__init__()
        check_timeout(timeout)
        factories = member_factories(num_workers, create_env_fn, create_env_kwargs)
        self._workers = Workers(
            [partial(_RemoteMember, factory, i) for i, factory in enumerate(factories)],
            start_method=mp_start_method,
            timeout=timeout,
            shutdown_timeout=shutdown_timeout,
            threads=check_positive_int("num_sub_threads", num_sub_threads),
            daemon=daemon,
        )
        try:
            self._adopt(len(factories), device)
            self._share_memory()
        except BaseException:
            self.close()
            raise

    def _close(self) -> None:
        self._workers.close()
        vars(self).pop("_mail", None)

    def __getstate__(self) -> Any:
        raise TypeError(
            "A ParallelEnv cannot be copied or pickled. Pass a function that makes one."
        )

    def _share_memory(self) -> None:
        places: Places = {}
        for part in INPUTS + OUTPUTS:
            sides = [IN] * (part in INPUTS or self._sent is None) + [OUT] * (part != "action")
            for key, spec in self._part(part).items(True, True):
                if spec is not None and spec.dtype is not None:
                    places |= {side + key_path(key): (spec.shape[1:], spec.dtype) for side in sides}
        self._mail = Mailboxes(places, self.num_workers)
        try:
            self._ask_all("attach", places, self.num_workers, self._mail.memory.name)
        finally:  # without a name, the block goes when the last process does, however that ends
            self._mail.memory.unlink()

    def _ask(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        try:
            return self._workers.call(method, arguments)
        finally:
            if not self._workers.close.still_active():
                self.close()

    def _exchange(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        mail = self._mail
        requests = {
            i: (method, None if data is None else mail.write(i, data, IN), *rest)
            for i, (data, *rest) in arguments.items()
        }
        notes = self._ask("by_mail", requests)
        return {i: mail.read(i, note, OUT, copy=False) for i, note in notes.items()}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for i, state in enumerate(self._ask_all("invoke", "state_dict", (), {})):
            destination.update({f"{prefix}worker{i}.{key}": value for key, value in state.items()})

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, *faults: Any
    ) -> None:
        missing, unexpected, _ = faults
        for i in range(self.num_workers):
            own = f"{prefix}worker{i}."
            part = {k.removeprefix(own): state.pop(k) for k in list(state) if k.startswith(own)}
            result = self._ask("invoke", {i: ("load_state_dict", (part, False), {})})[i]
            missing += [own + key for key in result.missing_keys]
            unexpected += [own + key for key in result.unexpected_keys]
        super()._load_from_state_dict(state, prefix, metadata, strict, *faults)


class _RemoteMember:
    """A member in a worker, which gets its inputs and leaves its outputs in shared memory."""

    def __init__(self, factory: Callable[[], Member], index: int) -> None:
        self.member, self.index = factory(), index

    def __getattr__(self, name: str) -> Any:
        return getattr(self.member, name)

    def attach(self, places: Places, count: int, name: str) -> None:
        self.mail = Mailboxes(places, count, name)

    def by_mail(self, method: str, note: Any, *args: Any) -> Any:
        data = None if note is None else self.mail.read(self.index, note, IN, copy=True)
        return self.mail.write(self.index, getattr(self.member, method)(data, *args), OUT)
