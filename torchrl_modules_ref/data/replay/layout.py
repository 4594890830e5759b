"""Holds new data against the layout of the stored data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_modules_ref._core.trees import Leaves, Node, Path, label, leaf_nodes, take_apart


def conform(node: Node, leaves: Leaves, stored: Node) -> Leaves:
    """Returns the leaves in the stored dtypes, or says what does not fit."""
    if node == stored:
        return leaves
    _compare(node, stored, ())
    return {
        path: leaves[path] if kind == "object" else _cast(path, leaves[path], dtype)
        for path, (kind, _, dtype) in leaf_nodes(stored)
    }


def _compare(node: Node, stored: Node, path: Path) -> None:
    if node[:2] != stored[:2]:
        raise ValueError(
            f"For each item, {label(path)} is a {node[0]} of shape {list(node[1])}, but the storage "
            f"holds a {stored[0]} of shape {list(stored[1])}. Write a batch with extend(), and one "
            "item with add()."
        )
    if isinstance(node[2], dict):
        for names, fault in (
            (stored[2].keys() - node[2].keys(), "lacks {}, which the stored items have"),
            (node[2].keys() - stored[2].keys(), "has {}, which the stored items lack"),
        ):
            if names:
                listed = ", ".join(sorted(label((*path, name)) for name in names))
                raise ValueError(
                    f"The data {fault.format(listed)}. The first write fixes the keys."
                )
        for name, child in node[2].items():
            _compare(child, stored[2][name], (*path, name))


def _cast(path: Path, leaf: Tensor, dtype: torch.dtype) -> Tensor:
    if leaf.dtype == dtype:
        return leaf
    if leaf.is_complex() <= dtype.is_complex:
        cast = leaf.to(dtype)
        same = (cast.to(leaf.dtype) == leaf) | (cast.isnan() & leaf.isnan())
        if same.all() and (
            leaf.is_complex() or dtype.is_complex or ((cast < 0) == (leaf < 0)).all()
        ):
            return cast
    raise ValueError(
        f"{label(path)} is {leaf.dtype}, and its values would change in the storage's {dtype}. "
        "Cast it yourself if that is meant."
    )


def batch_of(leaves: Leaves, dims: int) -> tuple[int, ...]:
    """Returns the leading dimensions that all the leaves share."""
    shapes = {tuple(leaf.shape)[:dims] for leaf in leaves.values()}
    if len(shapes) != 1 or len(batch := shapes.pop()) != dims:
        found = {label(path): list(leaf.shape) for path, leaf in leaves.items()}
        raise ValueError(
            f"The first {dims} dimension(s) of each entry must count the items, but got {found}."
        )
    return batch


def stacked(items: Sequence[Any], dims: int, stored: Node | None = None) -> tuple[Node, Leaves]:
    """Takes a list of items apart, and stacks their leaves."""
    parts = [take_apart(item, dims) for item in items]
    stored = stored or parts[0][0]
    rows = [conform(node, leaves, stored) for node, leaves in parts]
    return stored, {
        path: (torch.stack if kind == "tensor" else np.stack)([row[path] for row in rows])
        for path, (kind, _, _) in leaf_nodes(stored)
    }
