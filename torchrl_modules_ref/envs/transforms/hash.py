"""The Hash transform."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from torchrl_modules_ref.envs.transforms.base import KeyList
from torchrl_modules_ref.envs.transforms.unary import UnaryTransform


class Hash(UnaryTransform):
    r"""Gives each string of a batch its SHA-256 digest.

    .. math:: h = \text{SHA-256}\big(\text{UTF-8}(\text{seed} + \text{string})\big)

    There is no Unicode normalisation and no case folding.

    Args:
        in_keys: The entries to hash.
        out_keys: Where to write each digest.
        seed: Text to put before each string. An integer stands for its decimal digits.

    Keys:
        Reads strings, ``[*batch]``. Writes ``uint8``, ``[*batch, 32]``.

    Examples:
        The digest of "abc" is the first test vector of the standard.

        >>> from tensordict import NonTensorStack, TensorDict
        >>> from torchrl_modules_ref.envs import Hash
        >>> data = TensorDict(text=NonTensorStack("abc", ""), batch_size=[2])
        >>> [bytes(row[:4]).hex() for row in Hash(["text"], ["digest"])(data)["digest"]]
        ['ba7816bf', 'e3b0c442']
    """

    def __init__(
        self, in_keys: KeyList, out_keys: KeyList, *, seed: str | int | None = None
    ) -> None:
        super().__init__(in_keys, out_keys, fn=self._digests)
        if not isinstance(seed, str | int | None):
            raise TypeError(f"seed must be a string or an integer, got {type(seed).__name__}.")
        self.seed = seed

    def _digests(self, value: Any) -> Tensor:
        if isinstance(value, list):
            rows = [self._digests(item) for item in value]
            return torch.stack(rows) if rows else torch.empty(0, 32, dtype=torch.uint8)
        if not isinstance(value, str):
            raise TypeError(f"Hash takes strings, got {type(value).__name__}.")
        digest = hashlib.sha256(f"{'' if self.seed is None else self.seed}{value}".encode())
        return torch.frombuffer(bytearray(digest.digest()), dtype=torch.uint8)
