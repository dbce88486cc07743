"""The Hessian operator that runs a recorded program."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lrsfn.curvature import costs
from lrsfn.curvature.coordinates import Coordinates
from lrsfn.curvature.graph import GradientGraph
from lrsfn.curvature.operators import Hessian
from lrsfn.curvature.redirect import Shared
from lrsfn.curvature.traced import heap, onednn
from lrsfn.curvature.traced.budget import Budget
from lrsfn.curvature.traced.compression import Compression
from lrsfn.curvature.traced.nodes import Node, consumers, keep_to_budget, ordered, substitute
from lrsfn.curvature.traced.program import Output, Program, even_chunk
from lrsfn.curvature.traced.record import record
from lrsfn.curvature.traced.weights import choose
from lrsfn_kernels.backends.interface import Backend
from lrsfn_kernels.blocks import no_autocast


@Shared
@contextmanager
def _paused_collector() -> Iterator[None]:
    """A program's many short-lived objects have no cycles, but would trigger full collections."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _convolves(graph: GradientGraph) -> bool:
    return any("Convolution" in layer.node.name() for layer in graph.layers)


class TracedHessian(Hessian):
    """Holds constants but no graph. Raises Untraceable for a product that needs plain autograd."""

    @_paused_collector
    def __init__(self, graph: GradientGraph, compact: bool) -> None:
        layout = graph.layout
        self._budget = Budget(
            costs.trace_elements(layout.device, graph.elements) * layout.dtype.itemsize
        )
        self._onednn = onednn.serves(graph)
        if not self._onednn and layout.device.type == "cpu" and _convolves(graph):
            # What oneDNN keeps of each new convolution splits the heap's free blocks.
            heap.release()
        with self._budget.active():
            self._trace = trace = record(graph)
        self._versions = [source._version for source in trace.sources]
        # Counting the outputs as read marks a node that two parameters share.
        end = Node([*filter(None, trace.outputs)], (), layout.dtype)
        self._readers = consumers(ordered([end]))
        like = torch.empty(0, dtype=layout.dtype, device=layout.device)
        with self._running(layout.device):
            self._weights = [
                choose(source, output, self._readers, like, compact)
                for source, output in zip(trace.inputs, trace.outputs, strict=True)
            ]
            coordinates = Coordinates([weight.part for weight in self._weights])
            super().__init__(coordinates, layout, [weight.path for weight in self._weights])
            self._plan_products()
            keep_to_budget()
        self._compressions: dict[int, Compression] = {}

    def _plan_products(self) -> None:
        self._offsets: dict[Node, int] = {}
        replacements: dict[Node, Node] = {}
        results: list[Node | None] = []
        offset = 0
        for weight in self._weights:
            replacements |= weight.replacements
            results += weight.write(weight.terms)
            for source in weight.inputs:
                self._offsets[source] = offset
                offset += source.size
        outputs, self._zeros = [], []
        results = substitute(results, replacements)
        for (span, start), node in zip(self._offsets.items(), results, strict=True):
            if span.size and node:
                outputs.append(Output(node, 0, start))
            elif span.size:
                self._zeros.append(slice(start, start + span.size))
        self._program = Program(self._offsets, outputs, self.device)

    def refuse_changed_sources(self) -> None:
        """For the caller to ask before each use, as no other way of multiplying would mend it."""
        if self._versions != [source._version for source in self._trace.sources]:
            raise RuntimeError(
                "a parameter or an input of the loss was modified in place after its Hessian was "
                "set up; create the operator again"
            )

    @contextmanager
    def _running(self, device: torch.device) -> Iterator[None]:
        with (
            torch.no_grad(),
            no_autocast(device),
            self._budget.active(),
            onednn.allowing(self._onednn),
        ):
            yield

    def chunk_rows(self, rank: int) -> int:
        return even_chunk(rank, self._program.chunk)

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        with self._running(self.device):
            self._program.run(rows, [out])
            for span in self._zeros:
                out[:, span] = 0

    @_paused_collector
    def compress(self, block: Tensor, backend: Backend) -> Tensor:
        with self._running(self.device):
            if len(block) not in self._compressions:
                self._compressions[len(block)] = Compression(
                    self._trace,
                    self._readers,
                    self._weights,
                    self._offsets,
                    block,
                    self._program.samples_last,
                )
            compressed, corner = self._compressions[len(block)].run(block, backend, self.scratch)
            self._inspect(corner, block)
        return compressed
