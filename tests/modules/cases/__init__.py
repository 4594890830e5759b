"""Small examples of every module, for the contract suite and the parity suite.

Each file here has ``CASES``, whose keys start with a class's name, and may have ``ELSEWHERE``, which
gives the reason for each public module that cannot be a case.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import torch
from tensordict import TensorDict, is_tensor_collection


@dataclass
class Case:
    make: Callable  # of a package's namespace
    inputs: Callable  # gives a tensor, a tensordict, or a tuple of them
    exports: bool = False  # whether it must compile whole and export
    no_parity: str = ""  # why its outputs cannot be compared with TorchRL's


def data(batch=(5,), **widths):
    """Makes a function that draws a tensordict with entries of these widths."""
    return lambda: TensorDict({k: torch.randn(*batch, n) for k, n in widths.items()}, batch)


def arguments(case, convert=lambda x: x):
    torch.manual_seed(1)
    given = case.inputs()
    given = given if isinstance(given, tuple) else (given,)
    return [x.apply(convert) if is_tensor_collection(x) else convert(x) for x in given]


def tensors(result):
    """Flattens a module's result into a dictionary."""
    if isinstance(result, tuple | list):
        return {(i, key): x for i, part in enumerate(result) for key, x in tensors(part).items()}
    return dict(result.items(True, True)) if is_tensor_collection(result) else {"out": result}


def run(module, case, convert=lambda x: x):
    given = arguments(case, convert)
    torch.manual_seed(2)
    return tensors(module(*given))


def gathered(name):
    files = [
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    ]
    return {key: value for file in files for key, value in getattr(file, name, {}).items()}
