"""Choosing between a traced program and plain autograd. A trace is only ever a speed-up."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from lrsfn.curvature.coordinates import Coordinates
from lrsfn.curvature.general import AutogradHessian
from lrsfn.curvature.graph import GradientGraph
from lrsfn.curvature.operators import Hessian
from lrsfn.curvature.refusal import SecondDerivativeError
from lrsfn.curvature.scratch import scratch_rows
from lrsfn.curvature.traced.nodes import Untraceable
from lrsfn.curvature.traced.operator import TracedHessian
from lrsfn_kernels.backends.interface import Backend
from lrsfn_kernels.blocks import empty_block

TRACER_FAILED = "the tracer failed"

_Result = TypeVar("_Result")


class DeferredHessian(Hessian):
    """Plain autograd, until the products made and expected are enough to repay tracing.

    It keeps the graph, and returns to autograd if the trace fails at any time. A refusal of the
    loss is no failure of the trace.
    """

    def __init__(self, graph: GradientGraph) -> None:
        reason = graph.untraced or "too few products to repay tracing"
        self._inner: Hessian = AutogradHessian(graph, reason)
        super().__init__(self._inner.coordinates, graph.layout, self._inner.paths)
        self._graph, self._may_trace = graph, not graph.untraced
        self._made = 0

    def expect(self, products: int, compact: bool = False) -> None:
        if not self._may_trace or not self._graph.repays_tracing(self._made + products):
            return
        self._may_trace = False
        try:
            self._inner = TracedHessian(self._graph, compact)
        except Exception as error:
            self._fall_back(error)
        self.coordinates, self.paths = self._inner.coordinates, self._inner.paths

    def chunk_rows(self, rank: int) -> int:
        return self._inner.chunk_rows(rank)

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        self._count(len(rows))
        in_place = len(rows) > 0 and rows.data_ptr() == out.data_ptr()
        if not (in_place and isinstance(self._inner, TracedHessian)):
            self._attempt(lambda inner: inner.multiply(rows, out))
            return
        # A trace that fails half way must leave the directions for autograd.
        spare = empty_block(self.chunk_rows(len(rows)), self.size, rows.dtype, self.device)
        for chunk in rows.split(len(spare)):
            self.multiply(spare[: len(chunk)].copy_(chunk), chunk)

    def sample(self, rows: Tensor, draw: Callable[[], None]) -> None:
        """Directions that can be drawn again need no spare copy."""
        self._count(len(rows))
        self._attempt(lambda inner: inner.sample(rows, draw))

    def compress(self, block: Tensor, backend: Backend) -> Tensor:
        self.expect(len(block))
        self._made += len(block)
        return self._attempt(lambda inner: inner.compress(block, backend))

    def _count(self, products: int) -> None:
        if products > 1:
            self.expect(products)
        self._made += products

    def _attempt(self, work: Callable[[Hessian], _Result]) -> _Result:
        if isinstance(self._inner, TracedHessian):
            self._inner.refuse_changed_sources()
            try:
                return work(self._inner)
            except Exception as error:
                self._fall_back(error)
        # The traceback has gone by now, and the trace's memory with it.
        return work(self._inner)

    def _fall_back(self, error: Exception) -> None:
        if isinstance(error, SecondDerivativeError):
            raise error
        reason = str(error).partition("\n")[0]
        if not isinstance(error, Untraceable):
            reason = f"{TRACER_FAILED} ({type(error).__name__}: {reason})"
        self._inner = AutogradHessian(self._graph, reason)
        if not self.coordinates.is_identity:
            self._inner = _Restricted(self._inner, self.coordinates, self._graph)
        self.paths = self._inner.paths


class _Restricted(Hessian):
    """A flat operator, in the compact coordinates that a caller's block already has."""

    def __init__(self, flat: Hessian, coordinates: Coordinates, graph: GradientGraph) -> None:
        super().__init__(coordinates, graph.layout, flat.paths)
        self._flat = flat

    def chunk_rows(self, rank: int) -> int:
        return self._flat.chunk_rows(rank)

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        group = max(scratch_rows(rows, self.dimension), 1)
        for start in range(0, len(rows), group):
            lifted = self.coordinates.lift(rows[start : start + group])
            self._flat.multiply(lifted, lifted)
            out[start : start + group] = self.coordinates.restrict(lifted)
