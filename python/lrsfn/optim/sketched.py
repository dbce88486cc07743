"""What the directions that use the low-rank preconditioner have in common."""

import torch
from torch import Tensor

from lrsfn.arguments import integer
from lrsfn.curvature import Layout, Operator
from lrsfn.linalg.combination import constant
from lrsfn.linalg.preconditioner import Preconditioner
from lrsfn.optim.fixed_lengths import trusted_radius
from lrsfn.optim.parts import Direction, Move, Options, Point, Step
from lrsfn.optim.status import Status
from lrsfn_kernels.backends.interface import MAX_RANK, Backend


def automatic_damping(step: Step, point: Point) -> Tensor:
    """The rule γ = max(‖g‖ / radius, |λ_r|, |λ_1| / 10⁴), in the form that a sketch takes.

    Outside the sketch a step is g/γ, and the curvature there is about |λ_r| or less. The other two
    terms take over when the Hessian's rank is below r.
    """
    floor = (point.gradient_norm / trusted_radius(step)).clamp_min_(1e-25)
    return torch.cat((floor[None], constant((1.0, 1e-4), floor.device)))


class SketchedDirection(Direction):
    saved: tuple[str, ...] = ("preconditioner", "age")  # type: ignore[misc]

    def __init__(self, layout: Layout, backend: Backend, options: Options) -> None:
        super().__init__(layout, backend, options)
        if options["rank"] != "auto":
            integer(0, MAX_RANK).check("rank", min(options["rank"], layout.size))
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
