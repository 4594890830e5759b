"""What a generated case is made of: the kind of networks, of keys and of batch."""

import random
from dataclasses import dataclass, field

# How a critic gets its features. "method" shares the trunk as a bound method, and "head" gives the
# loss only the critic's head, which reads what the actor's trunk writes.
SHARING = ["separate", "trunk", "method", "head"]
TRAITS = {
    "keys": ["flat", "nested", "group"],  # with "group", a critic reads a whole nested tensordict
    "listed": [False, True],  # whether an ensemble is given as a list, or as its first member
    "in_place": [False, True],
    "dropout": [False, True],
    "batch_norm": [False, True],
    "closure": [False, True],
    "mask": [False, True],
    "weight": [False, True],
    "n_step": [False, True],
}


@dataclass(frozen=True)
class Recipe:
    seed: int = 0
    sharing: str = "separate"
    separate_losses: bool = False
    keys: str = "flat"
    listed: bool = False
    in_place: bool = False
    dropout: bool = False
    batch_norm: bool = False
    closure: bool = False
    mask: bool = False
    weight: bool = False
    n_step: bool = False
    random: bool = False  # whether dropout and sampling draw from torch's generator
    options: dict = field(default_factory=dict)  # for the loss and its oracle alike

    def __str__(self):
        words = [name for name, value in vars(self).items() if value is True]
        return "-".join([str(self.seed), self.sharing, self.keys, *words])


def recipes(name, count, **only):
    """Deals each trait's values evenly over the recipes, in an order that the name seeds."""
    rng = random.Random(name)

    def dealt(values):
        return rng.sample([values[i % len(values)] for i in range(count)], count)

    columns = {trait: dealt(values) for trait, values in (TRAITS | only).items()}
    for i in range(count):
        turn, sharing = divmod(i, len(SHARING))
        traits = {"sharing": SHARING[sharing], "separate_losses": bool(turn % 2)}
        yield Recipe(i, **traits | {trait: column[i] for trait, column in columns.items()})
