"""Choosing between a traced program and plain autograd."""

from torch import Tensor

from lrsfn.curvature.coordinates import Coordinates
from lrsfn.curvature.general import AutogradHessian
from lrsfn.curvature.graph import GradientGraph
from lrsfn.curvature.operators import Hessian
from lrsfn.curvature.traced.nodes import Untraceable
from lrsfn.curvature.traced.operator import TracedHessian
from lrsfn_kernels.backends.interface import Backend


def select(graph: GradientGraph, compact: bool) -> Hessian:
    """Compact coordinates must be known at once. Flat ones can wait to see how much is asked."""
    if graph.untraced:
        return AutogradHessian(graph, graph.untraced)
    return _traced(graph, compact) if compact or graph.repays_tracing(1) else _Deferred(graph)


def _traced(graph: GradientGraph, compact: bool) -> Hessian:
    try:
        return TracedHessian(graph, compact)
    except Untraceable as reason:
        return AutogradHessian(graph, str(reason))


class _Deferred(Hessian):
    """Plain autograd, until the products made or announced are enough to repay tracing."""

    def __init__(self, graph: GradientGraph) -> None:
        self._inner: Hessian = AutogradHessian(graph, "too few products to repay tracing")
        super().__init__(Coordinates(graph.layout.size), graph.layout, self._inner.paths)
        self._graph: GradientGraph | None = graph
        self._products = 0

    def _expecting(self, products: int) -> Hessian:
        if self._graph is not None and self._graph.repays_tracing(products):
            self._inner, self._graph = _traced(self._graph, compact=False), None
            self.paths = self._inner.paths
        return self._inner

    def chunk_rows(self, rank: int) -> int:
        return self._expecting(2 * rank).chunk_rows(rank)

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        self._products += len(rows)
        self._expecting(self._products).multiply(rows, out)

    def compress(self, block: Tensor, backend: Backend) -> Tensor:
        return self._expecting(len(block)).compress(block, backend)
