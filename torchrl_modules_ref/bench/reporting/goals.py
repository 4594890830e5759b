"""The speed that we aim for: TorchRL's time over ours, on one CPU thread."""

import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from torchrl_modules_ref.bench.harness.row import Row


@dataclass(frozen=True)
class Goal:
    family: str
    label: str
    pattern: str  # of the names of its rows
    mean: float  # the geometric mean of their speed-ups
    each: float = 1.0

    def rows(self, family: Iterable[Row]) -> list[Row]:
        return [row for row in family if row.peer and re.search(self.pattern, row.name)]

    def is_met(self, rows: list[Row]) -> bool:
        return mean_speedup(rows) >= self.mean and all(row.speedup >= self.each for row in rows)


def mean_speedup(rows: Iterable[Row]) -> float:
    return statistics.geometric_mean(row.speedup for row in rows)


# Every row with a peer belongs to exactly one.
GOALS = (
    Goal("values", "all but TD(0)", r"^(?!TD\(0\))", 20, each=8),
    Goal("values", "TD(0)", r"^TD\(0\)", 1),
    Goal("step_mdp", "all", "", 1.5),
    Goal("envs", "CartPole", "^CartPole", 4),
    Goal("envs", "cheetah-run", "^cheetah", 1),
    Goal("collectors", "CartPole", "^CartPole", 4),
    Goal("collectors", "cheetah-run and Pong", "^(cheetah|Pong)", 1),
    Goal("hashing", "all", "", 6),
    Goal("policies", "TanhNormal", "^TanhNormal", 1.3),
    Goal("policies", "the others", "^(?!TanhNormal)", 1),
    Goal("replay", "all", "", 3),
    Goal("scaling", "all", "", 1),
    Goal("updates", "all", "", 1),
    Goal("losses", "eager, with backward", "eager, with backward", 1.6),
    Goal("losses", "eager, forward", "eager, forward", 1),
    Goal("losses", "compiled", "compiled", 1.1),
    Goal("losses", "reduce-overhead", "reduce-overhead", 1.1),
)
