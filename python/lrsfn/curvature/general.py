"""Hessian products by plain autograd: reverse over reverse, in a loop or under vmap."""

import warnings

import torch
from torch import Tensor

from lrsfn.curvature import costs
from lrsfn.curvature.coordinates import Coordinates
from lrsfn.curvature.graph import GradientGraph
from lrsfn.curvature.operators import Hessian, Path


class AutogradHessian(Hessian):
    """Serves any graph that torch can differentiate twice. `reason` says why it was not traced."""

    def __init__(self, graph: GradientGraph, reason: str) -> None:
        layout = graph.layout
        super().__init__(Coordinates(layout.size), layout, [Path("autograd", reason)])
        self._graph = graph
        self._chunk = costs.autograd_chunk(self.device, graph.elements, graph.widest)

    def chunk_rows(self, rank: int) -> int:
        return min(rank, self._chunk)

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        with self._graph.multiplying(), torch.no_grad():
            chunk = self._chunk
            for start in range(0, len(rows), chunk):
                source, target = rows[start : start + chunk], out[start : start + chunk]
                if len(source) <= 2 or self._chunk == 1 or not self._batched(source, target):
                    for row, product in zip(source, target, strict=True):
                        self._store(self._product(row), product, row)

    def _product(self, row: Tensor) -> dict[int, Tensor]:
        layout = self._graph.layout
        pieces = [v.to(p.dtype) for v, p in zip(layout.split(row), layout.params, strict=True)]
        # The second derivative of abs, for one, is a zero that has no memory at all.
        products = enumerate(self._graph.product(pieces))
        return {i: t for i, t in products if t is not None and not t._is_zerotensor()}

    def _batched(self, rows: Tensor, out: Tensor) -> bool:
        """False, now and for later rows, if some operation of the graph does not support vmap."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                products = torch.func.vmap(self._product)(rows)
        except (RuntimeError, ValueError):
            self._chunk = 1
            return False
        self._store(products, out, rows)
        return True

    def _store(self, products: dict[int, Tensor], out: Tensor, rows: Tensor) -> None:
        # A product may be a view of `rows`, which `out` may overwrite.
        memory = rows.untyped_storage().data_ptr()
        for index, product in products.items():
            if product.is_sparse:
                products[index] = product.to_dense()
            elif product.untyped_storage().data_ptr() == memory:
                products[index] = product.clone()
        for index, target in enumerate(self._graph.layout.split(out)):
            if index in products:
                target.copy_(products[index])
            else:
                target.zero_()
