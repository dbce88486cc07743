"""Low Rank Saddle Free Newton."""

from typing import Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lrsfn.arguments import FRACTION, POSITIVE, integer, one_of
from lrsfn.curvature import Layout
from lrsfn.curvature.distributed import GroupOption
from lrsfn.linalg.combination import Combination, constant, norm
from lrsfn.linalg.sharded import ShardedPreconditioner
from lrsfn.optim.base import CurvatureOptimizer, Parts
from lrsfn.optim.fixed_lengths import BoundedLength, FixedLength, trusted_radius
from lrsfn.optim.parts import Direction, Length, Move, Options, Point, Step
from lrsfn.optim.searches import Armijo, TrustRegion
from lrsfn.optim.sketched import SketchedDirection, check_rank
from lrsfn_kernels.backends.interface import Backend

# An adaptive rank is measured again at every this many refreshes.
RANK_RECHECK = 10
WARMUP_LR = 1e-3
_SEARCHES: dict[str, type[Length]] = {"armijo": Armijo, "trust_region": TrustRegion}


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
            direction = self.preconditioner.descent(pushed, norm(pushed, self.backend))
            if not step.options["step_control"] or self._descends(step, point, direction):
                self._pending = self.velocity, pushed
                return direction
        self._pending = self.velocity, point.gradient
        return self.preconditioner.descent(point.gradient, point.gradient_norm)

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
        automatic = step.options["damping"] == "auto"
        # The complement moves by g/γ and its curvature is about |λ_r| or less. Below a share of
        # |λ_1|, eigenvalues are rounding.
        rounding = 100 * torch.finfo(self.layout.dtype).eps
        rule = (1e-25, 1.0, rounding) if automatic else (float(step.options["damping"]), 0.0, 0.0)
        operator = step.objective.hessian()
        operator.expect(2 * rank, compact=True)
        self.refresh(step, operator, rank, constant(rule, self.layout.device), tolerance)
        if automatic:
            radius = trusted_radius(step)
            self.preconditioner.limit_flat_step(point.gradient, point.gradient_norm, radius)
        self.refreshes += 1


class LRSFN(CurvatureOptimizer):
    """w ← w − lr (U|Λ|Uᵀ + γI)⁻¹ g, with the Hessian's `rank` dominant eigenpairs in U and Λ.

    A refresh costs 2 · rank Hessian products. With a number for `damping`, and `refresh_every=1,
    momentum=0, safeguard=False`, this is the paper's algorithm exactly.
    """

    allowed = {
        "rank": integer(1),
        "damping": POSITIVE | one_of("auto"),
        "refresh_every": integer(1),
        "momentum": FRACTION,
        "safeguard": one_of(True, False),
        "step_control": one_of(None, *_SEARCHES),
        "rank_tolerance": FRACTION | one_of(None),
        "warmup_steps": integer(0),
    }
    _shard_basis = False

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
        *,
        step_control: Literal["armijo", "trust_region"] | None = None,
        rank_tolerance: float | None = None,
        warmup_steps: int = 0,
        process_group: GroupOption = None,
        shard_basis: bool = False,
    ) -> None:
        one_of(True, False).check("shard_basis", shard_basis)
        if shard_basis and not process_group:
            raise ValueError(
                "shard_basis=True needs the ranks to divide the basis among; pass "
                "process_group=torch.distributed.group.WORLD as well"
            )
        super().__init__(locals())
        self._shard_basis = shard_basis
        check_rank(rank, sum(p.numel() for p, _ in self._trained()))

    def consolidate_state_dict(self, to: int = 0) -> None:
        """With `shard_basis`, call this on every rank before `state_dict()` on the rank `to`."""
        held = self._parts and getattr(self._parts.direction, "preconditioner", None)
        if isinstance(held, ShardedPreconditioner):
            held.consolidate(to)

    def _build(self, params: list[Tensor], options: Options) -> Parts:
        parts = super()._build(params, options)
        direction, group = parts.direction, self._replicas.group
        if self._shard_basis and group is not None:
            assert isinstance(direction, SaddleFreeDirection)
            backend, device = direction.backend, direction.layout.device
            direction.preconditioner = ShardedPreconditioner(
                backend, options["seed"], device, group
            )
        return parts

    def _part_types(self, options: Options) -> tuple[type[Direction], type[Length]]:
        if options["step_control"] is not None:
            return SaddleFreeDirection, _SEARCHES[options["step_control"]]
        return SaddleFreeDirection, BoundedLength if options["safeguard"] else FixedLength
