"""When a trace may use oneDNN's matrix product.

oneDNN and torch keep about half a megabyte for each shape of product, for a thousand shapes, and
offer no way to release it. So a model whose batches keep changing shape goes back to BLAS.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lrsfn.curvature import costs
from lrsfn.curvature.graph import GradientGraph
from lrsfn.curvature.layout import Layout

_served = WeakIdKeyDictionary()  # by a model's first parameter
_allowed = ContextVar("onednn", default=True)


def served(layout: Layout) -> list[int]:
    """A hash of each of this model's first few shapes of graph."""
    return _served.setdefault(layout.params[0], [])


def serves(graph: GradientGraph) -> bool:
    # Experts share out a fixed number of rows, so the graph's size alone would not tell.
    layers = [layer.delta.shape for layer in graph.layers if layer.delta is not None]
    shape, known = hash((graph.elements, *layers)), served(graph.layout)
    if shape not in known and len(known) < costs.ONEDNN_GRAPHS:
        known.append(shape)
    return shape in known


@contextmanager
def allowing(allowed: bool) -> Iterator[None]:
    token = _allowed.set(allowed)
    try:
        yield
    finally:
        _allowed.reset(token)


def suits(like: Tensor, rows: int, inner: int, columns: int) -> bool:
    large = rows * inner * columns >= costs.SMALLEST_ONEDNN and min(inner, columns) >= 8
    return large and _allowed.get() and costs.has_onednn(like.device, like.dtype)
