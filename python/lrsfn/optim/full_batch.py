"""The optimizer for deterministic losses."""

import functools
import math
from typing import Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lrsfn.arguments import integer, one_of
from lrsfn.curvature import Layout
from lrsfn.curvature.distributed import GroupOption
from lrsfn.linalg.combination import Combination, constant, norm
from lrsfn.linalg.kronecker import KroneckerMetric
from lrsfn.linalg.secant import SecantHistory
from lrsfn.linalg.wrappers import CongruentOperator, KeptProducts
from lrsfn.optim.base import CurvatureOptimizer
from lrsfn.optim.fixed_lengths import trusted_radius
from lrsfn.optim.parts import Direction, Length, Move, Options, Point, Step
from lrsfn.optim.refresh_schedule import LONGEST, RefreshSchedule
from lrsfn.optim.searches import Wolfe
from lrsfn.optim.sketched import SketchedDirection
from lrsfn.optim.status import Halt, Status
from lrsfn_kernels.backends.interface import MAX_RANK, Backend

# The default history has about this many numbers in its steps, within these numbers of pairs.
HISTORY_ELEMENTS, SHORTEST_HISTORY, LONGEST_HISTORY = 1_000_000, 16, 128
# Where weight matrices give the metric most of the work, older pairs only mislead, and
# sketches start out as rare as they can be.
LONGEST_HISTORY_FOR_MATRICES = 50
# Iterations between fits of the metric, at first and at most, and the ages of the pairs it sees.
FIRST_FIT, LONGEST_FIT, FITTED_AGES = 5, 15, range(0, 12, 4)
# The size of B₀ follows the line searches' best steps, by this power of them up to this limit.
FOLLOWING, LONGEST_FOLLOWED = 0.5, 4.0
# Iterations with no new lowest loss or gradient, after which a run has stalled.
PATIENCE = 50
_STALLS = (Status.CONVERGED, Status.LINE_SEARCH_FAILED, Status.NON_FINITE_STEP)


class SecantDirection(SketchedDirection):
    """−B g, where B is a Kronecker metric corrected by the latest steps and sketches."""

    saved = (
        *("preconditioner", "metric", "history", "size", "unfitted", "schedule", "arrival"),
        *("started", "lowest", "idle", "lowest_at_start", "verdict"),
    )

    def __init__(self, layout: Layout, backend: Backend, options: Options) -> None:
        super().__init__(layout, backend, options)
        self.metric = KroneckerMetric(layout)
        mostly_matrices = self.metric.matrix_share > 0.5
        self.schedule = RefreshSchedule(spacing=LONGEST) if mostly_matrices else RefreshSchedule()
        if (pairs := options["history_size"]) == "auto":
            longest = LONGEST_HISTORY_FOR_MATRICES if mostly_matrices else LONGEST_HISTORY
            pairs = max(
                SHORTEST_HISTORY, min(HISTORY_ELEMENTS // layout.size, layout.size, longest)
            )
        self.history = SecantHistory(pairs, layout.size, layout.dtype, layout.device, backend)
        self.size, self.unfitted = 1.0, 0  # B₀ = size · P, and the steps since P was fitted
        self.started = False
        # The loss and the gradient's norm where the last move ended, and the lowest of each.
        self.arrival, self.lowest = [math.nan] * 2, [math.inf] * 2
        self.idle, self.lowest_at_start = 0, math.inf
        self.verdict: int | None = None  # why nothing more can be done at `arrival`

    def needs_curvature(self, options: Options) -> bool:
        # A sketch falls anywhere within a step, so it calls the closure for itself.
        return False

    def propose(self, step: Step, point: Point) -> Combination:
        # Everything here is in coordinates that give all groups the same learning rate.
        relative_lr = step.weights.relative_lr()
        self._scale = None if relative_lr is None else relative_lr.sqrt()
        if (summary := list(point.on_host)) != self.arrival:  # the loss has changed between steps
            self.arrival, self.lowest, self.lowest_at_start = summary, summary, math.inf
            self.idle, self.verdict, self.schedule.losses = 0, None, []
        if self.verdict is not None:
            raise Halt(Status(self.verdict))
        if self.idle >= PATIENCE or summary[1] == 0:
            raise Halt(Status.CONVERGED)

        if not self.started:
            self._start(step, point)
        elif self.unfitted >= min(FIRST_FIT + self.metric.fits, LONGEST_FIT):
            self._fit()
        elif self.schedule.is_due(step.options["refresh_every"]):
            self._learn_from_sketch(step, point)
        precondition = functools.partial(self.metric.apply, "P")
        self._proposal = self.history.descent(self._scaled(point.gradient), precondition, self.size)
        return Combination.of(self._scaled(self._proposal))

    def accept(self, step: Step, point: Point, move: Move) -> None:
        assert move.arrival is not None
        before, after = move.slopes
        if before < after:
            size, change = float(move.size), self._scaled(move.arrival.gradient - point.gradient)
            self.history.learn(self._proposal, change, size * (after - before), size)
            self.size *= min(size * before / (before - after), LONGEST_FOLLOWED) ** FOLLOWING
            self.unfitted += 1
        self.arrival = list(move.arrival.on_host)
        lowest = list(map(min, self.lowest, self.arrival))
        self.idle, self.lowest = self.idle + 1 if lowest == self.lowest else 0, lowest
        self.schedule.moved(self.arrival[0])

    def recover(self, step: Step, status: Status) -> bool:
        """Start again with no pairs, while that lowers the loss; and then once with no metric."""
        if status not in _STALLS or self.verdict is not None:
            return False
        self.started, self.idle = False, 0
        if self.lowest[0] < self.lowest_at_start:
            self.lowest_at_start = self.lowest[0]
        elif self.metric.fits:
            self.metric.reset()
        else:
            self.verdict = int(status)
        return self.verdict is None

    def interrupted(self) -> None:
        self.started = False

    def _start(self, step: Step, point: Point) -> None:
        self.history.clear()
        self.size, self.unfitted = 1 / self._damping_rule(step, point)[0].item(), 0
        self.lowest_at_start = self.lowest[0]
        self._learn_from_sketch(step, point)
        self.started = True

    def _fit(self) -> None:
        steps, changes = self.history.newest(FITTED_AGES)
        self.metric.fit(steps, changes)
        whitened = self.metric.apply("Tᵀ", changes[0])
        if 0 < (square := self.backend.dot(whitened, whitened)) < math.inf:
            self.size = abs(self.backend.dot(steps[0], changes[0])) / square
        self.unfitted = 0

    def _learn_from_sketch(self, step: Step, point: Point) -> None:
        """Sketch what the metric leaves of H. A Ritz vector u gives the pair (u, ±Hu + γu)."""
        rank = self.schedule.rank if step.options["rank"] == "auto" else step.options["rank"]
        rank, apply = min(rank, self.history.capacity // 2), self.metric.apply
        self.schedule.sketched()
        if rank == 0:
            return
        operator = KeptProducts(
            CongruentOperator(
                step.objective.hessian(),
                lambda rows: self._scaled(apply("T", rows)),
                lambda rows: apply("Tᵀ", self._scaled(rows)),
            )
        )
        self.refresh(step, operator, rank, self._damping_rule(step, point))
        assert self.preconditioner.spectrum is not None
        values, rotation, _, damping, _ = self.preconditioner.spectrum
        if not self.started:
            self.size = 1 / damping.item()
        vectors, products = self.preconditioner.basis.clone(), operator.products
        for block, signs in ((vectors, values.new_ones(())), (products, values.sign()[:, None])):
            self.backend.transform(block, signs * rotation, torch.ones_like(values))
        products.add_(vectors, alpha=1 / self.size)
        for pair in zip(apply("T", vectors), apply("T⁻ᵀ", products), strict=True):
            if 0 < (curvature := self.backend.dot(*pair)) < math.inf:
                self.history.learn(*pair, curvature)

    def _scaled(self, vectors: Tensor) -> Tensor:
        return vectors if self._scale is None else vectors * self._scale

    def _damping_rule(self, step: Step, point: Point) -> Tensor:
        """γ = max(‖P g‖ / radius, |λ_r|, |λ_1| / 10⁴). It is cautious, and soon outgrown."""
        reach = norm(self.metric.apply("P", point.gradient), self.backend)
        floor = (reach / trusted_radius(step)).clamp_min_(1e-25)
        return torch.cat((floor[None], constant((1.0, 1e-4), floor.device)))


class FullBatchLRSFN(CurvatureOptimizer):
    """Replaces `torch.optim.LBFGS`. One step runs up to `max_iter` line searches.

    Each weight matrix has a Kronecker metric, which `history_size` pairs correct: some from steps,
    some from sketches of the Hessian. `lr` caps each search's first trial. `rank=0` uses no second
    derivatives.
    """

    allowed = {
        "max_iter": integer(1),
        "history_size": integer(8, MAX_RANK) | one_of("auto"),
        "rank": integer(0) | one_of("auto"),
        "refresh_every": integer(1) | one_of("auto"),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        max_iter: int = 20,
        *,
        history_size: int | Literal["auto"] = "auto",
        rank: int | Literal["auto"] = "auto",
        refresh_every: int | Literal["auto"] = "auto",
        weight_decay: float = 0.0,
        seed: int | None = None,
        backend: str = "auto",
        process_group: GroupOption = None,
    ) -> None:
        super().__init__(locals())

    def _part_types(self, options: Options) -> tuple[type[Direction], type[Length]]:
        return SecantDirection, Wolfe
