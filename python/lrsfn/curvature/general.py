"""Hessian products by plain autograd: reverse over reverse, in a loop or under vmap."""

import warnings

import torch
from torch import Tensor

from lrsfn.curvature import costs
from lrsfn.curvature.batching_check import BatchingCheck
from lrsfn.curvature.coordinates import Coordinates
from lrsfn.curvature.graph import GradientGraph
from lrsfn.curvature.operators import Hessian, Path
from lrsfn.curvature.redirect import Shared

_own_warning_filters = Shared(warnings.catch_warnings)


class AutogradHessian(Hessian):
    """Serves any graph that torch can differentiate twice. `reason` says why it was not traced."""

    def __init__(self, graph: GradientGraph, reason: str) -> None:
        layout = graph.layout
        super().__init__(Coordinates(layout.size), layout, [Path("autograd", reason)])
        self._graph, self._check = graph, BatchingCheck(graph)
        self._chunk = costs.autograd_chunk(self.device, graph.elements, graph.widest)
        if self._check.rules_out_vmap():
            self._chunk = 1

    def chunk_rows(self, rank: int) -> int:
        return min(rank, self._chunk)

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        with self._graph.multiplying(), torch.no_grad():
            chunk, split = self._chunk, self._graph.layout.split
            for start in range(0, len(rows), chunk):
                span = slice(start, min(start + chunk, len(rows)))
                looped = span.stop - start <= 2 or self._chunk == 1
                if looped or not self._batched(rows[span], out[span]):
                    for index in range(start, span.stop):
                        self._store(self._product(split(rows[index])), out[index], rows)

    def _product(self, pieces: list[Tensor]) -> dict[int, Tensor]:
        # The engine converts each direction to its parameter's dtype.
        products = enumerate(self._graph.product(pieces))
        # The second derivative of abs, for one, is a zero that has no memory at all.
        return {i: t for i, t in products if t is not None and not t._is_zerotensor()}

    def _batched(self, rows: Tensor, out: Tensor) -> bool:
        """False, now and for later rows, if vmap fails on the graph or disagrees with a loop."""
        try:
            with _own_warning_filters:
                warnings.filterwarnings("ignore", "There is a performance drop")
                products = torch.func.vmap(self._product)(self._graph.layout.split(rows))
        except (RuntimeError, ValueError):
            self._chunk = 1
            return False
        if self._check.is_due() and not self._check.passes(
            rows, self._flat(products, rows), self._single
        ):
            self._chunk = 1
            return False
        self._check.count_use()
        self._store(products, out, rows)
        return True

    def _single(self, row: Tensor) -> Tensor:
        return self._flat(self._product(self._graph.layout.split(row)), row)

    def _flat(self, products: dict[int, Tensor], rows: Tensor) -> Tensor:
        flat = rows.new_empty(rows.shape)
        self._store(products, flat, rows)
        return flat

    def _store(self, products: dict[int, Tensor], out: Tensor, rows: Tensor) -> None:
        # A product may be a view of `rows`, which `out` may overwrite.
        memory = rows.untyped_storage().data_ptr()
        in_place, sources = out.untyped_storage().data_ptr() == memory, []
        targets = self._graph.layout.split(out)
        for product in products.values():
            if product.is_sparse:
                product = product.to_dense()
            elif in_place and product.untyped_storage().data_ptr() == memory:
                product = product.clone()
            sources.append(product)
        if len(sources) < len(targets):
            torch._foreach_zero_([t for index, t in enumerate(targets) if index not in products])
            targets = [targets[index] for index in products]
        if sources:
            torch._foreach_copy_(targets, sources)
