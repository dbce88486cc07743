"""Choosing between a traced program and plain autograd."""

from torch import Tensor

from lrsfn.curvature.general import AutogradHessian
from lrsfn.curvature.graph import GradientGraph
from lrsfn.curvature.operators import Hessian
from lrsfn.curvature.traced.nodes import Untraceable
from lrsfn.curvature.traced.operator import TracedHessian
from lrsfn_kernels.backends.interface import Backend


class DeferredHessian(Hessian):
    """Plain autograd, until the products made and expected are enough to repay tracing."""

    def __init__(self, graph: GradientGraph) -> None:
        reason = graph.untraced or "too few products to repay tracing"
        self._inner: Hessian = AutogradHessian(graph, reason)
        super().__init__(self._inner.coordinates, graph.layout, self._inner.paths)
        self._graph = None if graph.untraced else graph
        self._made = 0

    def expect(self, products: int, compact: bool = False) -> None:
        if (graph := self._graph) is None or not graph.repays_tracing(self._made + products):
            return
        try:
            self._inner = TracedHessian(graph, compact)
        except Untraceable as reason:
            self._inner = AutogradHessian(graph, str(reason))
        self._graph, self.coordinates, self.paths = None, self._inner.coordinates, self._inner.paths

    def chunk_rows(self, rank: int) -> int:
        return self._inner.chunk_rows(rank)

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        if len(rows) > 1:
            self.expect(len(rows))
        self._made += len(rows)
        self._inner.multiply(rows, out)

    def compress(self, block: Tensor, backend: Backend) -> Tensor:
        self.expect(len(block))
        self._made += len(block)
        return self._inner.compress(block, backend)
