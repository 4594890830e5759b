"""Worker processes that report every failure, and never outlive their parent."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import random
import signal
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from multiprocessing import resource_tracker, util
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import numpy as np
import torch

from torchrl_modules_ref._core.messages import Message, pack, readable, receive, send, unpack

# Importing torch and building a simulator may take much longer than any later call.
STARTUP_SECONDS = 600.0
_CAN_DUMP_STACK = hasattr(faulthandler, "register")


class Workers:
    """Processes that each build one object, and then run its methods on request.

    A method that raises leaves the workers running. A worker that dies or hangs, or an interrupt
    in the middle of a call, ends them all, because replies would no longer match requests.
    """

    def __init__(
        self,
        factories: Sequence[Callable[[], Any]],
        *,
        start_method: str | None,
        timeout: float | None,
        shutdown_timeout: float,
        threads: int,
        daemon: bool,
    ) -> None:
        context: Any = multiprocessing.get_context(start_method or "spawn")
        payloads = [cloudpickle.dumps(factory) for factory in factories]
        if os.name == "posix":  # or each forked worker would start a tracker of its own
            resource_tracker.ensure_running()
        self.timeout = timeout
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []
        self._stack_pipes: list[Connection] = []
        # This runs on garbage collection too, and at exit before multiprocessing joins its children.
        resources = (self._processes, self._pipes, self._stack_pipes, shutdown_timeout)
        self.close = util.Finalize(self, _stop, resources, exitpriority=10)
        with self._ending_on_failure():
            for payload in payloads:
                (ours, theirs), (stack_in, stack_out) = context.Pipe(), context.Pipe(duplex=False)
                args = (payload, theirs, stack_out, threads)
                process = context.Process(target=_serve, args=args, daemon=daemon)
                process.start()
                self._processes.append(process)
                self._pipes.append(ours)
                self._stack_pipes.append(stack_in)
                theirs.close()
                stack_out.close()
            patience = None if timeout is None else max(timeout, STARTUP_SECONDS)
            _results(self._receive(range(len(payloads)), patience))

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Runs a method in the workers whose numbers are given, all at once."""
        with self._ending_on_failure(KeyboardInterrupt):
            self.submit(method, arguments)
            return self.results(arguments)

    def submit(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> None:
        """Starts a method in workers that have no result waiting."""
        if not self.close.still_active():
            raise RuntimeError("The workers have been shut down. Make new ones.")
        requests = {i: pack((method, args)) for i, args in arguments.items()}
        with self._ending_on_failure():
            for i, request in requests.items():
                with contextlib.suppress(ConnectionError):  # a dead worker is reported on receiving
                    send(self._pipes[i], request)

    def results(self, workers: Collection[int], wait_for_all: bool = True) -> dict[int, Any]:
        """Returns the results of these workers, or of those that are the first to have one."""
        with self._ending_on_failure():
            replies = self._receive(workers, self.timeout, wait_for_all)
        return _results(replies)

    @contextlib.contextmanager
    def _ending_on_failure(self, failure: type[BaseException] = BaseException) -> Any:
        try:
            yield
        except failure:
            for process in self._processes:
                process.kill()
            self.close()
            raise

    def _receive(
        self, workers: Any, timeout: float | None, wait_for_all: bool = True
    ) -> dict[int, Message]:
        waiting, replies = {self._pipes[i]: i for i in workers}, dict[int, Message]()
        start = time.monotonic()
        while waiting and (wait_for_all or not replies):
            ready = readable(waiting, 0.2)
            for pipe in ready:
                try:
                    replies[waiting[pipe]] = receive(pipe)
                except (EOFError, ConnectionError):
                    raise self._death(waiting[pipe]) from None
                del waiting[pipe]
            for pipe, i in () if ready else waiting.items():
                # A child of the worker may keep the pipe open after the worker has gone.
                if not self._processes[i].is_alive() and not pipe.poll():
                    raise self._death(i)
                if timeout is not None and time.monotonic() - start > timeout:
                    raise TimeoutError(
                        f"Worker {i} has not answered in {timeout:g} s. If it is only slow, raise "
                        f"timeout.\n{self._stack(i)}"
                    )
        return {i: replies[i] for i in workers if i in replies}

    def _death(self, worker: int) -> RuntimeError:
        self._processes[worker].join(1)
        status = self._processes[worker].exitcode
        cause = f" ({signal.strsignal(-status)})" if status and status < 0 else ""
        return RuntimeError(
            f"Worker {worker} died with exit status {status}{cause}. If that was at its start, "
            'check that your script runs under `if __name__ == "__main__":`.'
        )

    def _stack(self, worker: int) -> str:
        if not _CAN_DUMP_STACK:
            return ""
        os.kill(self._processes[worker].pid, signal.SIGUSR1)
        pipe, text = self._stack_pipes[worker], b""
        while pipe.poll(0.1 if text else 1) and (chunk := os.read(pipe.fileno(), 1 << 16)):
            text += chunk
        return text.decode(errors="replace")


def _results(replies: dict[int, Message]) -> dict[int, Any]:
    results = {}
    for worker, reply in replies.items():
        failure, results[worker] = unpack(reply)
        if failure:
            raise RuntimeError(f"Worker {worker} raised an exception:\n\n{failure}")
    return results


def _stop(processes: list[Any], pipes: list[Any], stack_pipes: list[Any], patience: float) -> None:
    try:
        for pipe in pipes:
            with contextlib.suppress(OSError):
                send(pipe, (b"", []))
        deadline = time.monotonic() + patience
        for process, pipe in zip(processes, pipes, strict=True):
            with contextlib.suppress(EOFError, OSError):  # a large reply would block its worker
                while pipe in wait([pipe, process.sentinel], max(deadline - time.monotonic(), 0)):
                    if not os.read(pipe.fileno(), 1 << 20):
                        break
            process.join(max(deadline - time.monotonic(), 0))
    finally:
        for process in processes:
            process.kill()
            process.join()
        for pipe in (*pipes, *stack_pipes):
            pipe.close()


def _serve(payload: bytes, pipe: Connection, stack_pipe: Connection, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on
    if _CAN_DUMP_STACK:
        faulthandler.register(signal.SIGUSR1, stack_pipe.fileno())
    threading.Thread(target=_die_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    random.seed()  # forked workers would all repeat their parent's streams
    np.random.seed()
    try:
        served = pickle.loads(payload)()
    except Exception:
        send(pipe, pack((traceback.format_exc(), None)))
        return
    with contextlib.closing(served), contextlib.suppress(EOFError, ConnectionError):
        send(pipe, pack((None, None)))
        while (request := receive(pipe))[0]:
            try:
                method, args = unpack(request)
                reply = pack((None, getattr(served, method)(*args)))
            except Exception:
                reply = pack((traceback.format_exc(), None))
            send(pipe, reply)


def _die_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    adopter = os.getppid()
    # A forked sibling can hold the parent's sentinel open, so watch for a new parent as well.
    while not wait([parent.sentinel], 0.5) and os.getppid() == adopter:
        pass
    os._exit(1)
