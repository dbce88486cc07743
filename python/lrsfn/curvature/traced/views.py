"""Nodes that move numbers without arithmetic. Their builders cancel what can be cancelled."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lrsfn.curvature.traced.nodes import Node, Shape


class View(Node):
    is_view = True

    def run(self, value: Tensor) -> Tensor:
        return value


class Reshape(View):
    def run(self, value: Tensor) -> Tensor:
        return value.reshape(value.shape[0], *self.shape)


def reshape(node: Node, shape: Sequence[int]) -> Node:
    if type(node) is Reshape:
        node = node.operands[0]
    return node if node.shape == tuple(shape) else Reshape([node], shape, node.dtype)


def with_rank(node: Node, rank: int) -> Node:
    """Leading ones, which broadcasting would otherwise line up with the directions."""
    missing = rank - len(node.shape)
    return reshape(node, (1,) * missing + node.shape) if missing else node


class Permute(View):
    def __init__(self, operand: Node, order: Shape) -> None:
        super().__init__([operand], [operand.shape[axis] for axis in order], operand.dtype)
        self.order, self._batched = order, (0, *[axis + 1 for axis in order])

    def run(self, value: Tensor) -> Tensor:
        return value.permute(self._batched)


def permute(node: Node, order: Sequence[int]) -> Node:
    if isinstance(node, Permute):
        order, node = [node.order[axis] for axis in order], node.operands[0]
    return node if list(order) == sorted(order) else Permute(node, tuple(order))


def transpose(node: Node) -> Node:
    return permute(node, (1, 0))


class Expand(View):
    def run(self, value: Tensor) -> Tensor:
        return value.expand(-1, *self.shape)


def expand(node: Node, shape: Sequence[int]) -> Node:
    node = with_rank(node, len(shape))
    if type(node) is Expand:
        node = node.operands[0]
    return node if node.shape == tuple(shape) else Expand([node], shape, node.dtype)


class Cast(View):
    def run(self, value: Tensor) -> Tensor:
        return value.to(self.dtype)


def cast(node: Node, dtype: torch.dtype) -> Node:
    return node if node.dtype == dtype else Cast([node], node.shape, dtype)


class Slice(View):
    def __init__(self, operand: Node, axis: int, start: int, length: int, step: int = 1) -> None:
        shape = list(operand.shape)
        shape[axis] = length
        super().__init__([operand], shape, operand.dtype)
        self._index = (slice(None),) * (axis + 1) + (slice(start, start + length * step, step),)

    def run(self, value: Tensor) -> Tensor:
        return value[self._index]


def narrow(node: Node, axis: int, start: int, length: int, step: int = 1) -> Node:
    return node if length == node.shape[axis] else Slice(node, axis, start, length, step)


class Item(View):
    """One of a node's several results."""

    def __init__(self, operand: Node, index: int, shape: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__([operand], shape, dtype)
        self._index = index

    def run(self, values: Any) -> Tensor:
        return values[self._index]


class Concatenate(Node):
    """Operands placed along `axis` from their `starts`, with zeros in any gaps."""

    def __init__(self, operands: Sequence[Node], axis: int, starts: Sequence[int], length: int):
        shape = list(operands[0].shape)
        shape[axis] = length
        super().__init__(operands, shape, operands[0].dtype)
        self.axis, self.starts = axis, list(starts)

    def rebuilt(self, operands: Sequence[Node | None]) -> Node:
        starts = [start for start, node in zip(self.starts, operands, strict=True) if node]
        return Concatenate([*filter(None, operands)], self.axis, starts, self.shape[self.axis])

    def run(self, *values: Tensor) -> Tensor:
        axis = self.axis + 1
        if sum(value.shape[axis] for value in values) == self.shape[self.axis]:
            return torch.cat(values, axis)
        result = values[0].new_zeros(len(values[0]), *self.shape)
        for value, start in zip(values, self.starts, strict=True):
            result.narrow(axis, start, value.shape[axis]).copy_(value)
        return result


def concatenate(nodes: Sequence[Node], axis: int) -> Node:
    lengths = [node.shape[axis] for node in nodes]
    starts = [sum(lengths[:index]) for index in range(len(nodes))]
    return nodes[0] if len(nodes) == 1 else Concatenate(nodes, axis, starts, sum(lengths))


Geometry = tuple[int, Shape, Shape]  # a tensor's storage offset, shape and strides


def _window(flat: Tensor, geometry: Geometry) -> Tensor:
    offset, shape, strides = geometry
    return flat.as_strided(
        (len(flat), *shape), (flat.stride(0), *strides), flat.storage_offset() + offset
    )


class Strided(View):
    """Any view at all, of a one-dimensional operand that stands for a whole storage."""

    def __init__(self, storage: Node, geometry: Geometry) -> None:
        super().__init__([storage], geometry[1], storage.dtype)
        self._geometry = geometry

    def run(self, storage: Tensor) -> Tensor:
        return _window(storage.contiguous(), self._geometry)


class Overwrite(Node):
    """A storage of `length`, or zeros, after `value` has been written to one view of it."""

    def __init__(self, storage: Node | None, value: Node | None, geometry: Geometry, length: int):
        operands = [node for node in (storage, value) if node is not None]
        super().__init__(operands, [length], operands[0].dtype)
        self._geometry, self._has = geometry, (storage is not None, value is not None)

    def rebuilt(self, operands: Sequence[Node | None]) -> Node:
        storage, value = operands[0] if self._has[0] else None, operands[-1]
        return Overwrite(storage, value if self._has[1] else None, self._geometry, self.size)

    def run(self, *values: Tensor) -> Tensor:
        result = values[0].new_empty(len(values[0]), math.prod(self.shape))
        result[:] = values[0] if self._has[0] else 0
        _window(result, self._geometry)[:] = values[-1] if self._has[1] else 0
        return result
