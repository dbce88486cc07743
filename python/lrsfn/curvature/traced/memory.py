"""Which node a tensor holds while a product is being recorded.

Tangents are recognised by their storage, so any view and any write in place is understood.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lrsfn.curvature.traced import views
from lrsfn.curvature.traced.nodes import Node, Untraceable, inverse, memory_order
from lrsfn.curvature.traced.views import Geometry


def geometry_of(tensor: Tensor) -> Geometry:
    return tensor.storage_offset(), tensor.shape, tensor.stride()  # type: ignore[return-value]


def _dense_order(geometry: Geometry, length: int) -> Sequence[int] | None:
    """The order of dimensions in memory, if the geometry covers a storage of `length` once."""
    _, shape, strides = geometry
    order, expected = memory_order(strides), 1
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != expected:
            return None
        expected *= shape[axis]
    return order if expected == length else None


class _Memory:
    """What a storage holds: its first view covers all of it, and the others are known so far."""

    def __init__(self, length: int, geometry: Geometry, node: Node) -> None:
        self.length, self.views, self.dtype = length, {geometry: node}, node.dtype

    def flat(self) -> Node:
        geometry, node = next(iter(self.views.items()))
        order = _dense_order(geometry, self.length)
        if order is None:
            return views.Overwrite(None, node, geometry, self.length)
        return views.reshape(views.permute(node, order), [self.length])

    def view(self, geometry: Geometry) -> Node:
        if geometry not in self.views:
            order = _dense_order(geometry, self.length)
            if order is None:
                node: Node = views.Strided(self.flat(), geometry)
            else:
                node = views.reshape(self.flat(), [geometry[1][axis] for axis in order])
                node = views.permute(node, inverse(order))
            self.views[geometry] = node
        return self.views[geometry]


def read(tensor: Tensor) -> Node | None:
    """None for a tensor that does not depend on the direction, as an empty one cannot."""
    if tensor.layout is not torch.strided:
        return None
    memory = tensor.untyped_storage().__dict__.get("lrsfn_memory")
    if memory is None or not tensor.numel():
        return None
    if memory.dtype is not tensor.dtype:
        raise Untraceable("the product reinterprets its numbers")
    return memory.view(geometry_of(tensor))


def note(tensor: Tensor, node: Node, overwritten: bool = False) -> None:
    """`tensor` holds `node`. It is a new tensor or a new view, unless it was `overwritten`."""
    storage, geometry = tensor.untyped_storage(), geometry_of(tensor)
    old = storage.__dict__.get("lrsfn_memory")
    if old is not None and not overwritten:
        old.views.setdefault(geometry, node)
        return
    length = storage.nbytes() // tensor.itemsize
    storage.__dict__["lrsfn_memory"] = new = _Memory(length, geometry, node)
    if old is not None and node.size != length:
        whole = views.Overwrite(old.flat(), node, geometry, length)
        new.views = {(0, (length,), (1,)): whole, geometry: node}
