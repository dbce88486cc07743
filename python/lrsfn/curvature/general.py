"""Hessian products by differentiating the gradient."""

import torch
from torch import Tensor

from lrsfn.curvature.coordinates import Coordinates
from lrsfn.curvature.layout import Layout
from lrsfn.curvature.operators import Operator


class GraphHessian(Operator):
    def __init__(self, loss: Tensor, layout: Layout) -> None:
        super().__init__(Coordinates(layout.size), layout.dtype, layout.device)
        self._layout = layout
        self._live = [i for i, p in enumerate(layout.params) if p.requires_grad]
        self._params = [layout.params[i] for i in self._live]
        slopes = torch.autograd.grad(loss, self._params, create_graph=True, allow_unused=True)
        pairs = zip(self._live, slopes, strict=True)
        self._slopes = {i: g for i, g in pairs if g is not None and g.requires_grad}

    def chunk_rows(self, rank: int) -> int:
        return min(rank, 8)

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        for row, target in zip(rows, out, strict=True):
            pieces = self._layout.split(row)
            products = torch.autograd.grad(
                list(self._slopes.values()),
                self._params,
                [pieces[i].to(g.dtype) for i, g in self._slopes.items()],
                retain_graph=True,
                allow_unused=True,
            )
            found = dict(zip(self._live, products, strict=True))
            target.copy_(self._layout.flatten([found.get(i) for i in range(len(pieces))]))
