"""Sends Python objects down a pipe, with large arrays beside the pickle and not copied into it."""

import os
import pickle
import select
from collections.abc import Collection
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import numpy as np

# Arrays from this many bytes on travel by themselves, where a pipe has a file descriptor.
LARGE = 1 << 16 if os.name == "posix" else float("inf")
Message = tuple[bytes, list[Any]]


def pack(content: Any) -> Message:
    large: list[Any] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes >= LARGE:
            large.append(buffer.raw())
        return buffer.raw().nbytes < LARGE

    try:
        return pickle.dumps(content, 5, buffer_callback=is_small), large
    except (pickle.PicklingError, AttributeError):  # a lambda, or a local class
        return cloudpickle.dumps(content), []


def unpack(message: Message) -> Any:
    return pickle.loads(message[0], buffers=message[1])


def send(pipe: Connection, message: Message) -> None:
    pipe.send_bytes(pickle.dumps((message[0], [len(view) for view in message[1]])))
    for view in message[1]:
        while view:
            view = view[os.write(pipe.fileno(), view) :]


def receive(pipe: Connection) -> Message:
    pickled, sizes = pickle.loads(pipe.recv_bytes())
    large = [np.empty(size, np.uint8) for size in sizes]
    for view in (array.data for array in large):
        while view:
            if not (count := os.readv(pipe.fileno(), [view])):
                raise EOFError
            view = view[count:]
    return pickled, large


def readable(pipes: Collection[Any], seconds: float) -> list[Any]:
    """Does what multiprocessing's ``wait`` does, without building a selector at each step."""
    if not hasattr(select, "poll"):
        return wait(pipes, seconds)
    poll, by_number = select.poll(), {pipe.fileno(): pipe for pipe in pipes}
    for number in by_number:
        poll.register(number, select.POLLIN)
    return [by_number[number] for number, _ in poll.poll(1000 * seconds)]
