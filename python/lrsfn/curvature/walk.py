"""The nodes of an autograd graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge


def nodes_behind(tensors: Iterable[Tensor], seen: set[Any] | None = None) -> list[Any]:
    """Nearest first. Nodes in `seen` are not entered, and those found are added to it."""
    return nodes_from([get_gradient_edge(t).node for t in tensors if t.requires_grad], seen)


def nodes_from(roots: Iterable[Any], seen: set[Any] | None = None) -> list[Any]:
    return list(walk(roots, seen))


def walk(roots: Iterable[Any], seen: set[Any] | None = None) -> Iterator[Any]:
    """The same nodes one at a time, for a search that may stop near the roots."""
    seen = set() if seen is None else seen
    seen.add(None)
    nodes = [root for root in dict.fromkeys(roots) if root not in seen]
    seen.update(nodes)
    for node in nodes:
        yield node
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                nodes.append(following)


def leaf_ids(nodes: Iterable[Any]) -> set[int]:
    return {id(getattr(node, "variable", None)) for node in nodes}
