"""Each loss as a few lines of plain torch, from its paper and its documented equations.

An oracle takes the online networks, a deep copy as their targets, a batch and the loss's options.
It returns each term, and the priorities as ``"td_error"``. It uses nothing of the package. Only
its ``make`` does, which builds the loss.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.objectives.naive.plain import GAMMA
from tests.objectives.naive.wrapping import Wrapper


@dataclass
class Oracle:
    equations: Callable
    make: Callable  # of a Wrapper and the options
    networks: dict  # a Shape for each role
    options: list = field(default_factory=lambda: [{}])
    scalars: tuple = ()  # the loss's own parameters
    discrete: bool = False
    steps: Callable = Wrapper.steps
    only: dict = field(default_factory=dict)  # the values of a trait, where not all apply


UNWEIGHTED = {"weight": [False]}  # for a loss that takes no priority weights


def prepared(loss, **keys):
    loss.set_keys(**keys)
    return loss.make_value_estimator(gamma=GAMMA)


def gathered():
    files = [
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    ]
    return {name: oracle for file in files for name, oracle in file.ORACLES.items()}
