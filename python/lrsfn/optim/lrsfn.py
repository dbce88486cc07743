"""Low Rank Saddle Free Newton."""

from typing import Literal

from torch import Tensor
from torch.optim.optimizer import ParamsT

from lrsfn.arguments import FRACTION, POSITIVE, integer, one_of
from lrsfn.curvature import Layout
from lrsfn.linalg.combination import Combination, constant
from lrsfn.optim.base import CurvatureOptimizer
from lrsfn.optim.fixed_lengths import BoundedLength, FixedLength
from lrsfn.optim.parts import Direction, Length, Move, Options, Point, Step
from lrsfn.optim.sketched import SketchedDirection, automatic_damping
from lrsfn_kernels.backends.interface import Backend


class SaddleFreeDirection(SketchedDirection):
    """−M⁻¹ m, where m is the gradient with heavy-ball momentum."""

    saved = (*SketchedDirection.saved, "velocity")

    def __init__(self, layout: Layout, backend: Backend, options: Options) -> None:
        super().__init__(layout, backend, options)
        self.velocity: Tensor | None = None

    def propose(self, step: Step, point: Point) -> Combination:
        if self.needs_curvature(step.options):
            rule = self._damping_rule(step, point)
            self.refresh(step, step.objective.hessian(), step.options["rank"], rule)
        self._pushed, norm = point.gradient, point.gradient_norm
        if step.options["momentum"]:
            if self.velocity is None:
                self.velocity = self.zeros()
            self._pushed = point.gradient.add(self.velocity, alpha=step.options["momentum"])
            norm = step.dot(self._pushed, self._pushed).sqrt()
        return self.preconditioner.descent(self._pushed, norm)

    def accept(self, step: Step, point: Point, move: Move) -> None:
        super().accept(step, point, move)
        if self.velocity is not None:
            step.guard.commit(self.velocity, self._pushed)
        del self._pushed

    def _damping_rule(self, step: Step, point: Point) -> Tensor:
        if step.options["damping"] != "auto":
            return constant((float(step.options["damping"]), 0.0, 0.0), self.layout.device)
        return automatic_damping(step, point)


class LRSFN(CurvatureOptimizer):
    """w ← w − lr (U|Λ|Uᵀ + γI)⁻¹ g, with the Hessian's `rank` dominant eigenpairs in U and Λ."""

    allowed = {
        "rank": integer(1),
        "damping": POSITIVE | one_of("auto"),
        "refresh_every": integer(1),
        "momentum": FRACTION,
        "safeguard": one_of(True, False),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        rank: int = 20,
        damping: float | Literal["auto"] = "auto",
        refresh_every: int = 10,
        momentum: float = 0.0,
        safeguard: bool = True,
        weight_decay: float = 0.0,
        seed: int | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            rank=rank,
            damping=damping,
            refresh_every=refresh_every,
            momentum=momentum,
            safeguard=safeguard,
            weight_decay=weight_decay,
            seed=seed,
            backend=backend,
        )

    def _part_types(self, options: Options) -> tuple[type[Direction], type[Length]]:
        return SaddleFreeDirection, BoundedLength if options["safeguard"] else FixedLength
