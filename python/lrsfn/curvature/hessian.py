"""The Hessian of a loss, as an object that multiplies."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lrsfn.curvature.evaluation import Loss, hessian_of
from lrsfn.curvature.layout import Layout


class HessianOperator:
    """H = ∇²L at the current parameters, for the loss that one call of `closure` returns.

    `H @ V` takes V of shape (d,) or (d, k) and costs k Hessian products. A flat vector is the
    parameters in order, each as `reshape(-1)` gives it.
    """

    def __init__(self, closure: Loss, params: Iterable[Tensor]) -> None:
        layout = Layout(params)
        self.operator = hessian_of(closure, layout)
        self.shape = torch.Size((layout.size, layout.size))
        self.dtype, self.device = layout.dtype, layout.device

    def __matmul__(self, vectors: Tensor) -> Tensor:
        size = self.shape[0]
        if vectors.ndim not in (1, 2) or len(vectors) != size or vectors.is_complex():
            raise ValueError(
                f"cannot multiply the Hessian by {vectors.dtype} of shape {tuple(vectors.shape)}; "
                f"give a real tensor of shape ({size},) or ({size}, k)"
            )
        rows = torch.atleast_2d(vectors.detach().t()).to(self.device, self.dtype).contiguous()
        self.operator.expect(len(rows), compact=True)
        coordinates = self.operator.coordinates
        rows = coordinates.restrict(rows)
        products = torch.empty_like(rows)
        self.operator.multiply(rows, products)
        products = coordinates.lift(products)
        return products[0] if vectors.ndim == 1 else products.T
