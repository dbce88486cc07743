"""The nodes of a linear program, and walks over them."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lrsfn.curvature.traced.budget import active_budget

Shape = tuple[int, ...]


class Untraceable(Exception):
    """The product does something that a linear program cannot express, or not in its memory."""


def keep_to_budget() -> None:
    if (budget := active_budget()).is_exceeded():
        raise Untraceable(f"a trace would pass its memory budget of {budget.limit / 1e9:.2g} GB")


class Node:
    """A tensor of `shape` that is linear in the direction. Its value is k of them, (k, *shape)."""

    # A view may share memory with its first operand. Any other node's value is newly allocated.
    is_view = False
    # Multiply-adds per direction, and the size of the constant that they stream through.
    work = weights = 0
    # For a product of a tangent with a layer's δ, that layer.
    crossing: Hashable | None = None

    def __init__(self, operands: Sequence["Node"], shape: Sequence[int], dtype: torch.dtype):
        self.operands, self.shape, self.dtype = tuple(operands), tuple(shape), dtype
        self.size = math.prod(self.shape)

    def run(self, *values: Any) -> Any:
        raise NotImplementedError

    def rebuilt(self, operands: Sequence["Node | None"]) -> "Node":
        """The same operation on other operands. None is zero, and is never all of them."""
        node = object.__new__(type(self))
        node.__dict__ = self.__dict__.copy()
        node.operands = tuple(filter(None, operands))
        return node


class Input(Node):
    """A span of the direction."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__((), shape, dtype)


class Constant:
    """A tensor that does not depend on the direction, and the forms made from it so far."""

    def __init__(self, tensor: Tensor, layer: Hashable | None = None) -> None:
        self.tensor, self.layer = tensor, layer
        self._forms: dict[Hashable, Any] = {}
        active_budget().count(tensor)

    def form(self, key: Hashable, make: Callable[[Tensor], Any]) -> Any:
        if key not in self._forms:
            self._forms[key] = made = make(self.tensor)
            if isinstance(made, Tensor):
                active_budget().count(made)
        return self._forms[key]

    def laid_out(self, order: Shape, replace: bool = False) -> Tensor:
        """The tensor `in_order`. A copy that would pass the budget is made anew for each use.

        With `replace`, the old layout is given up.
        """
        if order in self._forms:
            return self._forms[order]
        laid = self.form(order, lambda tensor: in_order(tensor, order))
        if replace:
            self.tensor = laid
        if active_budget().is_exceeded():
            del self._forms[order]
        return laid

    def like(self, value: Tensor, replace: bool = False) -> Tensor:
        """The tensor, laid out as one direction of `value` is. Mixed layouts do not vectorise."""
        if not 1 < self.tensor.ndim == value.ndim - 1:
            return self.tensor
        return self.laid_out(memory_order(value.stride()[1:]), replace)


@functools.lru_cache(maxsize=1024)
def memory_order(strides: Shape) -> Shape:
    """Dimensions from the outermost in memory to the innermost."""
    if 0 in strides:
        return tuple(range(len(strides)))
    return tuple(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))


def inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """`tensor`, dense in memory with its dimensions in `order`."""
    return tensor.permute(*order).contiguous().permute(*inverse(order)) if order else tensor


def ordered(roots: Iterable[Node | None], seen: set[Node] | None = None) -> list[Node]:
    """The nodes under `roots` and not yet `seen`, each after its operands."""
    seen = set() if seen is None else seen
    nodes: list[Node] = []
    # Recurrent models nest too deeply for recursion.
    stack = [(root, False) for root in roots if root is not None][::-1]
    while stack:
        node, ready = stack.pop()
        if ready:
            nodes.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(operand, False) for operand in node.operands[::-1] if operand not in seen]
    return nodes


def consumers(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    found: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for operand in node.operands:
            found[operand].append(node)
    return found


def substitute(
    roots: Sequence[Node | None], replacements: Mapping[Node, Node | None]
) -> list[Node | None]:
    """`roots` with some nodes replaced. None is zero, and removes whatever only it feeds."""
    new = dict(replacements)
    for node in ordered(roots, set(new)) if new else ():
        if any(operand in new for operand in node.operands):
            operands = [new.get(operand, operand) for operand in node.operands]
            new[node] = node.rebuilt(operands) if any(operands) else None
    return [root and new.get(root, root) for root in roots]
