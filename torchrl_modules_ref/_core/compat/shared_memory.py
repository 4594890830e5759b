"""The file behind a block of shared memory."""

from multiprocessing.shared_memory import SharedMemory


def descriptor_of(memory: SharedMemory) -> int:
    """Returns the open file's descriptor. Only POSIX systems have one."""
    return vars(memory)["_fd"]
