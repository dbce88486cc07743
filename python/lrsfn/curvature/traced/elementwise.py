"""Sums of tangents with constant coefficients, and the folding of chains of them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lrsfn.curvature.traced.nodes import Constant, Node, Shape, keep_to_budget, ordered
from lrsfn.curvature.traced.views import Expand, expand, reshape, with_rank


class Factor(NamedTuple):
    """A number times, optionally, a tensor that broadcasts."""

    scale: float = 1.0
    constant: Constant | None = None

    def times(self, other: "Factor") -> "Factor":
        left, right = self.constant, other.constant
        if left is None or right is None:
            return Factor(self.scale * other.scale, left or right)
        return Factor(self.scale * other.scale, Constant(left.tensor * right.tensor))

    def plus(self, other: "Factor") -> "Factor":
        left, right = self.constant, other.constant
        if left is right:
            return Factor(self.scale + other.scale, left)
        if not self.scale or not other.scale:
            return self if self.scale else other
        if left is None:
            return other.plus(self)
        addend = 1.0 if right is None else right.tensor
        ratio = other.scale / self.scale
        return Factor(self.scale, Constant(torch.add(left.tensor, addend, alpha=ratio)))


ONE = Factor()


class Combine(Node):
    """Σ factor ⊙ operand, broadcast to `shape`. It runs as a chain of `Scale` and `Accumulate`."""

    def __init__(self, terms: dict[Node, Factor], shape: Sequence[int]) -> None:
        super().__init__(list(terms), shape, next(iter(terms)).dtype)
        self.terms = terms

    def rebuilt(self, operands: Sequence[Node | None]) -> Node:
        pairs = zip(operands, self.terms.values(), strict=True)
        return combine([(node, factor) for node, factor in pairs if node], self.shape)


def combine(terms: Iterable[tuple[Node, Factor]], shape: Sequence[int]) -> Node:
    merged: dict[Node, Factor] = {}
    for node, factor in terms:
        node = node.operands[0] if type(node) is Expand else with_rank(node, len(shape))
        merged[node] = merged[node].plus(factor) if node in merged else factor
    if list(merged.values()) == [ONE]:
        return expand(next(iter(merged)), shape)
    return Combine(merged, shape)


def add(nodes: Sequence[Node]) -> Node | None:
    return combine([(node, ONE) for node in nodes], nodes[0].shape) if nodes else None


def fold(roots: Sequence[Node]) -> None:
    """Merge each `Combine` into those that read it, in place, wherever that saves passes.

    Higher derivatives of an activation arrive as long webs of products and sums. Their
    coefficients can be multiplied out once, for all directions.
    """
    nodes = ordered(roots)
    combines = [node for node in nodes if type(node) is Combine]
    kept = {o for node in nodes if type(node) is not Combine for o in node.operands} | set(roots)
    readers: dict[Node, dict[Combine, None]] = {node: {} for node in nodes}
    for node in combines:
        for operand in node.operands:
            readers[operand][node] = None
    pending = [node for node in combines if node not in kept]
    while len(pending) > len(pending := [n for n in pending if not _eliminate(n, readers)]):
        pass
    for node in combines:
        node.operands = tuple(node.terms)


def _eliminate(node: Combine, readers: dict[Node, dict[Combine, None]]) -> bool:
    terms, targets = node.terms, readers[node]
    added = sum(target.size * (len(terms.keys() - target.terms.keys()) - 1) for target in targets)
    if added > node.size * len(terms):
        return False
    for target in targets:
        outer = target.terms.pop(node)
        for operand, inner in terms.items():
            factor, old = outer.times(inner), target.terms.get(operand)
            target.terms[operand] = factor if old is None else old.plus(factor)
            readers[operand][target] = None
    for operand in terms:
        del readers[operand][node]
    # Nothing reads the node now, so its coefficients can be freed.
    terms.clear()
    keep_to_budget()
    return True


class Pointwise(Node):
    """Can write its result to `out`, which may be its first operand's memory."""

    def run(self, *values: Tensor, out: Tensor | None = None) -> Tensor:
        raise NotImplementedError


class Scale(Pointwise):
    def __init__(self, operand: Node, factor: Factor) -> None:
        super().__init__([operand], _broadcast(operand.shape, factor), operand.dtype)
        self._scale, self._constant = factor
        if self._constant is not None and self._scale != 1:
            key = "times", self._scale
            self._constant = self._constant.form(key, lambda t: Constant(t * self._scale))

    def run(self, *values: Tensor, out: Tensor | None = None) -> Tensor:
        if self._constant is None:
            return torch.mul(values[0], self._scale, out=out)
        constant = self._constant.like(values[0] if out is None else out, replace=True)
        return torch.mul(values[0], constant, out=out)


class Accumulate(Pointwise):
    def __init__(self, total: Node, operand: Node, factor: Factor) -> None:
        shape = _joint(total.shape, _broadcast(operand.shape, factor))
        super().__init__([total, operand], shape, total.dtype)
        self._scale, self._constant = factor

    def run(self, *values: Tensor, out: Tensor | None = None) -> Tensor:
        total, value = values
        if self._constant is None:
            return torch.add(total, value, alpha=self._scale, out=out)
        constant = self._constant.like(total if out is None else out, replace=True)
        return torch.addcmul(total, value, constant, value=self._scale, out=out)


def _joint(left: Shape, right: Shape) -> Shape:
    return tuple(b if a == 1 else a for a, b in zip(left, right, strict=True))


def _broadcast(shape: Shape, factor: Factor) -> Shape:
    if factor.constant is None:
        return shape
    other = tuple(factor.constant.tensor.shape)
    return _joint(shape, (1,) * (len(shape) - len(other)) + other)


class Sum(Node):
    """Keeps the summed dimensions, as ones."""

    def __init__(self, operand: Node, axes: set[int]) -> None:
        shape = [1 if axis in axes else size for axis, size in enumerate(operand.shape)]
        super().__init__([operand], shape, operand.dtype)
        self.axes, self._batched = axes, [axis + 1 for axis in sorted(axes)]

    def run(self, value: Tensor) -> Tensor:
        if len(self.axes) > 1 and 0 in self.axes and value.stride(self._batched[-1]) == 1:
            # Summing over both ends of a tensor at once does not vectorise.
            return value.sum(1, keepdim=True).sum(self._batched[1:], keepdim=True)
        return value.sum(self._batched, keepdim=True)


def total(node: Node, axes: Iterable[int], shape: Sequence[int]) -> Node:
    summed = {axis for axis in axes if node.shape[axis] != 1}
    if summed and isinstance(node, Sum):
        summed, node = summed | node.axes, node.operands[0]
    return reshape(Sum(node, summed) if summed else node, shape)
