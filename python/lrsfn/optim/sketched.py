"""What the directions that use a low-rank preconditioner have in common."""

from typing import ClassVar

import torch
from torch import Tensor

from lrsfn.arguments import integer
from lrsfn.curvature import Layout, Operator
from lrsfn.linalg.layerwise import LayerwisePreconditioner
from lrsfn.linalg.preconditioner import Preconditioner
from lrsfn.optim.parts import Direction, Move, Options, Point, Step
from lrsfn.optim.status import Status
from lrsfn_kernels.backends.interface import MAX_RANK, Backend


def check_rank(rank: int, size: int) -> None:
    """A rank above the number of weights is clamped, so only a larger model meets the limit."""
    if size > MAX_RANK:
        integer(high=MAX_RANK).check("rank", rank)


def refresh_layers(
    step: Step, layers: LayerwisePreconditioner, operator: Operator, rank: int, dtype: torch.dtype
) -> None:
    """Products that are not finite stop the step, and leave the old estimate in place."""
    products = layers.sample(operator)
    step.hessian_products += len(products)
    step.guard.require_finite(products.sum(dtype=torch.float64), Status.NON_FINITE_CURVATURE)
    if (enabled := step.guard.enabled) is not None:
        products = torch.where(enabled, products, 0.0)
    layers.absorb(products, rank, dtype)


class SketchedDirection(Direction):
    saved: ClassVar[tuple[str, ...]] = ("preconditioner", "age")

    def __init__(self, layout: Layout, backend: Backend, options: Options) -> None:
        super().__init__(layout, backend, options)
        if options["rank"] != "auto":
            check_rank(options["rank"], layout.size)
        self.preconditioner = Preconditioner(backend, options["seed"], layout.device)
        self.age = 0  # moves since the last refresh

    def needs_curvature(self, options: Options) -> bool:
        return self.preconditioner.spectrum is None or self.age >= options["refresh_every"]

    def refresh(
        self,
        step: Step,
        operator: Operator,
        rank: int,
        rule: Tensor,
        tolerance: float | None = None,
    ) -> None:
        step.hessian_products += self.preconditioner.refresh(operator, rank, rule, tolerance)
        self.age = 0
        step.guard.require_finite(self.spectrum()[0][0], Status.NON_FINITE_CURVATURE)

    def accept(self, step: Step, point: Point, move: Move) -> None:
        self.age += 1

    def forget_curvature(self) -> None:
        self.preconditioner.spectrum = None

    def spectrum(self) -> tuple[Tensor, float | Tensor]:
        if (spectrum := self.preconditioner.spectrum) is None:
            return super().spectrum()
        return spectrum.eigenvalues.to(self.layout.dtype), spectrum.damping
