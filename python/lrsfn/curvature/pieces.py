"""The Hessian of a batch that is too large for one graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lrsfn.curvature.coordinates import Coordinates
from lrsfn.curvature.layout import Layout
from lrsfn.curvature.operators import Hessian, Path
from lrsfn.curvature.scratch import scratch_rows
from lrsfn_kernels.backends.interface import Backend
from lrsfn_kernels.blocks import empty_block


class PiecewiseHessian(Hessian):
    """A sum of flat operators, each built when it is needed and dropped before the next."""

    def __init__(self, builders: Sequence[Callable[[], Hessian]], layout: Layout) -> None:
        path = Path("pieces", f"the loss is the sum of {len(builders)} closures")
        super().__init__(Coordinates(layout.size), layout, [path])
        self._builders = builders

    def _build(self, build: Callable[[], Hessian]) -> Hessian:
        piece = build()
        piece.over_ranks = self.over_ranks
        return piece

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        # `out` may be `rows`, which every piece needs, so the sum takes a block of its own.
        total = empty_block(len(rows), self.size, self.dtype, self.device).zero_()
        group = scratch_rows(total, self.size) if len(rows) else 1
        scratch = empty_block(group, self.size, self.dtype, self.device)
        for build in self._builders:
            piece = self._build(build)
            for source, target in zip(rows.split(group), total.split(group), strict=True):
                products = scratch[: len(source)]
                piece.multiply(source, products)
                target += products
            del piece
        out.copy_(total)

    def compress(self, block: Tensor, backend: Backend) -> Tensor:
        compressed = block.new_zeros(len(block), len(block), dtype=torch.float64)
        for build in self._builders:
            compressed += self._build(build).compress(block, backend)
        return compressed
