"""Mapping over nested containers, of every kind that torch knows how to take apart."""

from collections.abc import Callable
from typing import Any, TypeVar

from tensordict import is_tensor_collection
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

Tree = TypeVar("Tree")


def map_tensors(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """Applies a function to each tensor, inside tensordicts too, and keeps the other leaves."""
    return tree_map_only(Tensor, function, tree)


def map_leaves(function: Callable[[Any], object], tree: Tree) -> Tree:
    """Applies a function to each leaf. A tensordict counts as one leaf."""
    return tree_map(function, tree, is_leaf=is_tensor_collection)
