"""Sub-sampled, inexact Newton by conjugate gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from torch.optim.optimizer import ParamsT

from lrsfn.arguments import FRACTION, NON_NEGATIVE, integer, one_of
from lrsfn.curvature import Layout, Operator
from lrsfn.curvature.distributed import GroupOption
from lrsfn.linalg.combination import Combination, constant
from lrsfn.linalg.conjugate_gradients import Solution, conjugate_gradients
from lrsfn.linalg.layerwise import LayerwisePreconditioner
from lrsfn.optim.base import CurvatureOptimizer
from lrsfn.optim.fixed_lengths import trusted_radius
from lrsfn.optim.parts import Direction, Length, Move, Options, Point, Step
from lrsfn.optim.searches import MAX_TRIALS, Line, Search, failure
from lrsfn.optim.sketched import SketchedDirection, refresh_layers
from lrsfn.optim.solved import LENGTHS, SolvedDirection
from lrsfn.optim.status import Status
from lrsfn_kernels.backends.interface import MAX_RANK, Backend
from lrsfn_kernels.blocks import small_tensor

_LOOSEST_FORCING = 0.5
# The preconditioner brings the sketched eigenvalues down to max(|λ_r|, |λ_1| / 10⁴).
_RULE = (1e-25, 1.0, 1e-4)
# CG soon gets through the few stiff directions of a narrower matrix.
_NARROWEST_LAYER = 64


@dataclass(kw_only=True)
class ModelStep(Combination):
    """A step with the quadratic model behind it. A trust region revises the radius."""

    solution: Solution
    radius: float


class ConjugateDirection(SolvedDirection, SketchedDirection):
    saved = (*SketchedDirection.saved, "layers", "radius", "largest_gradient")

    def __init__(self, layout: Layout, backend: Backend, options: Options) -> None:
        super().__init__(layout, backend, options)
        self.layers = LayerwisePreconditioner(layout, backend, options["seed"], _NARROWEST_LAYER)
        self.radius: float | None = None
        self.largest_gradient = 0.0

    def solve(self, step: Step, point: Point) -> Combination:
        options, operator = step.options, step.objective.hessian()
        precondition = self._preconditioner(step, operator)
        radius = math.inf
        if options["search"] == "trust_region":
            radius = self.radius or trusted_radius(step).item()
        self.damping = float(options["damping"])
        solution = conjugate_gradients(
            operator,
            point.gradient,
            self.backend,
            tolerance=self._forcing(options["forcing"], point.on_host[1]),
            limit=options["cg_steps"],
            damping=self.damping,
            radius=radius,
            precondition=precondition,
        )
        step.hessian_products += solution.products
        device, vector = self.layout.device, solution.step
        if math.isnan(solution.curvature):
            step.guard.require_finite(small_tensor(math.nan, device), Status.NON_FINITE_CURVATURE)
        parts = vector[None][:0], constant((1.0,), device), vector
        self._proposal = ModelStep(*parts, solution=solution, radius=radius)
        return self._proposal

    def accept(self, step: Step, point: Point, move: Move) -> None:
        super().accept(step, point, move)
        self.radius = self._proposal.radius if self._proposal.radius < math.inf else None
        if (norm := point.on_host[1]) < math.inf:
            self.largest_gradient = max(self.largest_gradient, norm)
        del self._proposal

    def recover(self, step: Step, status: Status) -> bool:
        """A radius that has collapsed on this loss would stall the next one too."""
        if status in (Status.CONVERGED, Status.STEP_REJECTED):
            self.radius = None
        return False

    def _forcing(self, forcing: float | str, norm: float) -> float:
        """Measured against the largest gradient so far, so that the loss's scale drops out."""
        if not isinstance(forcing, str):
            return float(forcing)
        fall = norm / self.largest_gradient if self.largest_gradient else 1.0
        return min(_LOOSEST_FORCING, fall if forcing == "quadratic" else math.sqrt(fall))

    def _preconditioner(self, step: Step, operator: Operator) -> Callable[[Tensor], Tensor] | None:
        options = step.options
        if options["rank"]:
            if SketchedDirection.needs_curvature(self, options):
                self.refresh(step, operator, options["rank"], constant(_RULE, self.layout.device))
            return self._solve_sketch
        if not (options["layer_rank"] and self.layers.widths):
            return None
        if self.age >= options["refresh_every"] or all(f is None for f in self.layers.factors):
            operator.expect_series(options["cg_steps"])
            refresh_layers(step, self.layers, operator, options["layer_rank"], self.layout.dtype)
            self.age = 0
        return self.layers.solve

    def _solve_sketch(self, residual: Tensor) -> Tensor:
        """γM⁻¹, the identity outside the sketch, so that a radius outlasts a refresh."""
        assert self.preconditioner.spectrum is not None
        descent = self.preconditioner.descent(residual)
        descent.coefficients = descent.coefficients * -self.preconditioner.spectrum.damping
        return descent.dense(self.backend)


class Steihaug(Search):
    """Compares the loss's fall with the model's. A rejected step is cut back along itself, which
    costs no more Hessian products, and the radius shrinks with it."""

    scales_direction = False

    def move(self, step: Step, point: Point, direction: Combination) -> Move:
        assert isinstance(direction, ModelStep)
        self._proposal = direction
        try:
            return super().move(step, point, direction)
        finally:
            del self._proposal

    def search(self, step: Step, line: Line) -> Move:
        proposal, size = self._proposal, min(step.weights.lr, 1.0)
        _, curvature, length, _ = proposal.solution
        for _ in range(MAX_TRIALS):
            loss = line.loss_at(size)
            agreement = (loss - line.loss) / (size * line.slope + size**2 * curvature / 2)
            if agreement < 0.25:
                proposal.radius = size * length / 4
            elif agreement > 0.75:
                proposal.radius = max(proposal.radius, 2 * size * length)
            if line.decreases(size, loss):
                return Move(size)
            if not line.has_moved():
                break
            size /= 4
        raise failure(line, min(step.weights.lr, 1.0), Status.STEP_REJECTED)


_LENGTHS = LENGTHS | {"trust_region": Steihaug}


class NewtonCG(CurvatureOptimizer):
    """Solves (H + γI) p = −g inexactly, in at most `cg_steps` Hessian products and O(d) memory.

    `forcing` is the relative residual to stop at: a number, or a sequence that falls with the root
    of the gradient's norm ("superlinear") or with the norm ("quadratic").

    Each wide weight matrix is preconditioned along its `layer_rank` stiffest inputs, for two more
    products every `refresh_every` steps. A positive `rank` sketches H instead, for 2 · rank.
    """

    allowed = {
        "cg_steps": integer(1),
        "forcing": FRACTION | one_of("superlinear", "quadratic"),
        "damping": NON_NEGATIVE,
        "search": one_of(*_LENGTHS),
        "layer_rank": integer(0, MAX_RANK),
        "rank": integer(0),
        "refresh_every": integer(1),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        cg_steps: int = 50,
        forcing: float | Literal["superlinear", "quadratic"] = "superlinear",
        damping: float = 0.0,
        search: Literal["armijo", "trust_region"] | None = "trust_region",
        layer_rank: int = 16,
        rank: int = 0,
        refresh_every: int = 10,
        weight_decay: float = 0.0,
        seed: int | None = None,
        backend: str = "auto",
        process_group: GroupOption = None,
    ) -> None:
        super().__init__(locals())

    def _part_types(self, options: Options) -> tuple[type[Direction], type[Length]]:
        return ConjugateDirection, _LENGTHS[options["search"]]
