"""Asks autograd's graph what a result depends on."""

from collections.abc import Iterable

from torch import Tensor


def leaves(results: Iterable[Tensor], inputs: Iterable[Tensor] = ()) -> list[Tensor]:
    """Lists the leaves that a gradient of the results would reach, other than through ``inputs``."""
    results, inputs = list(results), list(inputs)
    found = {id(x): x for x in results if x.requires_grad and x.grad_fn is None}
    seen = {None, *(x.grad_fn for x in inputs)}
    nodes = [x.grad_fn for x in results]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            if (leaf := getattr(node, "variable", None)) is not None:
                found[id(leaf)] = leaf
            nodes += [earlier for earlier, _ in node.next_functions]
    given = set(map(id, inputs))
    return [leaf for key, leaf in found.items() if key not in given]
