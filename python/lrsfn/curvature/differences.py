"""Hessian products from gradients alone, for a loss that torch cannot differentiate twice."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lrsfn.curvature.coordinates import Coordinates
from lrsfn.curvature.layout import Layout
from lrsfn.curvature.operators import Hessian, Path


class Differenced:
    """A closure that asks for finite differences."""

    def __init__(self, closure: Callable[[], Any]) -> None:
        self.closure = closure

    def __call__(self) -> Any:
        return self.closure()


def finite_differences(closure: Callable[[], Any]) -> Callable[[], Any]:
    """`closure`, with Hessian products taken as (∇L(w + εv) − ∇L(w − εv)) / 2ε.

    Each product calls the closure twice, so it must use the same batch every time. On a smooth
    loss, about two thirds of the digits are right; a ReLU kink within ε adds noise.
    """
    return Differenced(closure)


class DifferenceHessian(Hessian):
    """`gradient` evaluates the flat gradient at whatever the parameters then hold."""

    def __init__(self, gradient: Callable[[], Tensor], layout: Layout) -> None:
        path = Path("finite differences", "the closure is wrapped in finite_differences")
        super().__init__(Coordinates(layout.size), layout, [path])
        rounding = max(torch.finfo(p.dtype).eps for p in layout.params)
        if rounding > torch.finfo(torch.float32).eps:
            raise TypeError("finite differences need float32 or float64 parameters; convert them")
        self._gradient, self._layout = gradient, layout
        self._centre = layout.flatten(layout.params)
        self._moving = layout.flatten([torch.full_like(p, p.requires_grad) for p in layout.params])
        # The cube root balances rounding against truncation.
        self._distance = rounding ** (1 / 3) * (1 + (self._centre * self._moving).norm())

    def chunk_rows(self, rank: int) -> int:
        return 1

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        current = self._layout.flatten(self._layout.params)
        try:
            for row, product in zip(rows, out, strict=True):
                direction = row * self._moving
                length = direction.norm()
                direction *= torch.where(length > 0, self._distance / length, 0.0)
                change = self._gradient_at(direction) - self._gradient_at(-direction)
                torch.mul(change, length / (2 * self._distance), out=product)
        finally:
            self._place(current)

    def _inspect(self, corner: Tensor, block: Tensor) -> None:
        """Differences are asymmetric by their own error, which is no fault of the model's."""

    def _gradient_at(self, offset: Tensor) -> Tensor:
        self._place(self._centre + offset)
        return self._gradient()

    def _place(self, flat: Tensor) -> None:
        for p, values in zip(self._layout.params, self._layout.split(flat), strict=True):
            p.data.copy_(values)
        torch.clear_autocast_cache()
