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

_served = WeakIdKeyDictionary()  # for a model's first parameter, the sizes of its first graphs
_allowed = ContextVar("onednn", default=True)


def serves(graph: GradientGraph) -> bool:
    """Whether this graph has one of its model's first few shapes."""
    sizes = _served.setdefault(graph.layout.params[0], set())
    if len(sizes) < costs.ONEDNN_GRAPHS:
        sizes.add(graph.elements)
    return graph.elements in sizes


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
