"""The paper's direction, with momentum, a warm start and an adaptive rank."""

import torch
from torch import Tensor

from lrsfn.curvature import Layout, Operator
from lrsfn.linalg.combination import Combination, constant, norm
from lrsfn.optim.fixed_lengths import trusted_radius
from lrsfn.optim.parts import Move, Options, Point, Step
from lrsfn.optim.sketched import SketchedDirection
from lrsfn_kernels.backends.interface import Backend

# An adaptive rank is measured again at every this many refreshes.
RANK_RECHECK = 10
WARMUP_LR = 1e-3


class SaddleFreeDirection(SketchedDirection):
    """−M⁻¹ m, where m is the gradient with heavy-ball momentum."""

    saved = (*SketchedDirection.saved, "velocity", "refreshes", "warmed", "squares")

    def __init__(self, layout: Layout, backend: Backend, options: Options) -> None:
        super().__init__(layout, backend, options)
        self.velocity: Tensor | None = None
        self.squares: Tensor | None = None  # the warm start's sum of squared gradients
        self.refreshes = self.warmed = 0
        # A state and its next value, held back until the step has passed its checks.
        self._pending: tuple[Tensor | None, Tensor] | None = None

    def needs_curvature(self, options: Options) -> bool:
        return self.warmed >= options["warmup_steps"] and super().needs_curvature(options)

    def repeats_its_work(self, options: Options) -> bool:
        fixed = options["refresh_every"] == 1 and options["rank_tolerance"] is None
        return fixed and self.refreshes > 0

    def propose(self, step: Step, point: Point) -> Combination:
        if self.warmed < step.options["warmup_steps"]:
            return self._warm_start(step, point)
        if self.needs_curvature(step.options):
            self._refresh(step, point)
        if step.options["momentum"]:
            if self.velocity is None:
                self.velocity = self.zeros()
            pushed = point.gradient.add(self.velocity, alpha=step.options["momentum"])
            # A search refuses a direction that climbs, so there the momentum is dropped.
            direction = self._descent(step, point, pushed, norm(pushed, self.backend))
            if not step.options["step_control"] or self._descends(step, point, direction):
                self._pending = self.velocity, pushed
                return direction
        self._pending = self.velocity, point.gradient
        return self._descent(step, point, point.gradient, point.gradient_norm)

    def accept(self, step: Step, point: Point, move: Move) -> None:
        assert self._pending is not None
        (state, new), self._pending = self._pending, None
        if state is not None:
            if state is self.velocity:
                # What was cut from this step must not come back through the momentum.
                new = new * (move.size / (step.weights.lr or 1.0))
            step.guard.commit(state, new)
        if self.warmed < step.options["warmup_steps"]:
            self.warmed += 1
        else:
            super().accept(step, point, move)
            self.squares = None

    def _descent(self, step: Step, point: Point, pushed: Tensor, length: Tensor) -> Combination:
        return self.preconditioner.descent(pushed, length)

    def _descends(self, step: Step, point: Point, direction: Combination) -> bool:
        return self.backend.dot(direction.dense(self.backend), point.gradient) < 0

    def _warm_start(self, step: Step, point: Point) -> Combination:
        """The gradient over its root mean square so far: each weight moves about WARMUP_LR."""
        if self.squares is None:
            self.squares = self.zeros()
        squares = self.squares.addcmul(point.gradient, point.gradient)
        self._pending = self.squares, squares
        size = (squares / (self.warmed + 1)).sqrt_().clamp_min_(torch.finfo(squares.dtype).tiny)
        return Combination.of(point.gradient.div(size).mul_(-WARMUP_LR / (step.weights.lr or 1.0)))

    def _refresh(self, step: Step, point: Point) -> None:
        rank, tolerance = step.options["rank"], step.options["rank_tolerance"]
        if tolerance is not None and self.refreshes % RANK_RECHECK and self.preconditioner.spectrum:
            rank, tolerance = len(self.preconditioner.basis), None
        operator = step.objective.hessian()
        operator.expect(2 * rank, compact=True)
        self._sketch(step, point, operator, rank, tolerance)
        self.refreshes += 1

    def _sketch(
        self, step: Step, point: Point, operator: Operator, rank: int, tolerance: float | None
    ) -> None:
        automatic = step.options["damping"] == "auto"
        # The complement moves by g/γ and its curvature is about |λ_r| or less. Below a share of
        # |λ_1|, eigenvalues are rounding.
        rounding = 100 * torch.finfo(self.layout.dtype).eps
        rule = (1e-25, 1.0, rounding) if automatic else (float(step.options["damping"]), 0.0, 0.0)
        self.refresh(step, operator, rank, constant(rule, self.layout.device), tolerance)
        if automatic:
            radius = trusted_radius(step)
            self.preconditioner.limit_flat_step(point.gradient, point.gradient_norm, radius)
