"""SipHash over the rows of a byte array, compiled with numba."""

import numpy as np

from torchrl_modules_ref._core.jit import kernel

U64, BLOCK = np.uint64, 128


@kernel
def _rotated(x: np.uint64, bits: int) -> np.uint64:
    return (x << U64(bits)) | (x >> U64(64 - bits))


@kernel
def _mix(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray, rounds: int) -> None:
    for _ in range(rounds):
        for i in range(len(a)):
            w, y = a[i] + b[i], c[i] + d[i]
            x, z = _rotated(b[i], 13) ^ w, _rotated(d[i], 16) ^ y
            w, y = _rotated(w, 32) + z, y + x
            a[i], b[i], c[i], d[i] = w, _rotated(x, 17) ^ y, _rotated(y, 32), _rotated(z, 21) ^ w


@kernel
def siphash_rows(
    words: np.ndarray, last: np.ndarray, start: np.ndarray, per_word: int, final: int
) -> np.ndarray:
    """Hashes each row of ``words`` with its ``last`` word. A block of rows shares each instruction."""
    count, width = words.shape
    out = np.empty(count, np.uint64)
    lanes = np.empty((5, min(BLOCK, count)), np.uint64)
    a, b, c, d, word = lanes[0], lanes[1], lanes[2], lanes[3], lanes[4]
    for first in range(0, count, BLOCK):
        size = min(BLOCK, count - first)
        a[:], b[:], c[:], d[:] = start[0], start[1], start[2], start[3]
        for j in range(width + 1):
            for i in range(size):
                word[i] = words[first + i, j] if j < width else last[first + i]
                d[i] ^= word[i]
            _mix(a, b, c, d, per_word)
            for i in range(size):
                a[i] ^= word[i]
        c ^= U64(0xFF)
        _mix(a, b, c, d, final)
        for i in range(size):
            out[first + i] = a[i] ^ b[i] ^ c[i] ^ d[i]
    return out


def siphash(rows: np.ndarray, start: list[int], per_word: int, final: int) -> np.ndarray:
    count, length = rows.shape
    whole = length - length % 8
    last = np.zeros((count, 8), np.uint8)
    last[:, : length - whole], last[:, 7] = rows[:, whole:], length % 256
    words = np.require(np.ascontiguousarray(rows[:, :whole]).view(U64), requirements="A")
    state = np.array(start, np.int64).view(U64)
    return siphash_rows(words, last.view(U64)[:, 0].copy(), state, per_word, final).view(np.int64)
