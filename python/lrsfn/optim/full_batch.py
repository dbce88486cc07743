"""The optimizer for deterministic losses."""

import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lrsfn.arguments import integer, one_of
from lrsfn.curvature import Layout
from lrsfn.curvature.distributed import GroupOption
from lrsfn.linalg.combination import Combination, constant
from lrsfn.linalg.secant import SecantModel
from lrsfn.linalg.wrappers import KeptProducts, ScaledOperator
from lrsfn.optim.base import CurvatureOptimizer
from lrsfn.optim.fixed_lengths import trusted_radius
from lrsfn.optim.parts import Direction, Length, Move, Options, Point, Step
from lrsfn.optim.refresh_schedule import RefreshSchedule
from lrsfn.optim.searches import Wolfe
from lrsfn.optim.sketched import SketchedDirection
from lrsfn.optim.status import Halt, Status
from lrsfn_kernels.backends.interface import MAX_RANK, Backend

# The default history holds about this many numbers, within these numbers of rows.
HISTORY_ELEMENTS, SHORTEST_HISTORY, LONGEST_HISTORY = 3_000_000, 32, 320
# Iterations with no new lowest loss or gradient, after which a run has stalled.
PATIENCE = 50
_STALLS = (Status.CONVERGED, Status.LINE_SEARCH_FAILED, Status.NON_FINITE_STEP)


class SecantDirection(SketchedDirection):
    """−B g, where B starts as M⁻¹ and learns from every step and from every later sketch."""

    compact = False
    saved = (
        *("preconditioner", "model", "schedule", "previous_step", "coordinates", "arrival"),
        *("started", "lowest", "idle", "lowest_at_start", "verdict"),
    )

    def __init__(self, layout: Layout, backend: Backend, options: Options) -> None:
        super().__init__(layout, backend, options)
        history = options["history_size"]
        if history == "auto":
            history = max(SHORTEST_HISTORY, min(HISTORY_ELEMENTS // layout.size, LONGEST_HISTORY))
        capacity = min(history, layout.size)
        self.model = SecantModel(capacity, layout.size, layout.dtype, layout.device, backend)
        self.schedule = RefreshSchedule()
        self.started = False
        # The loss and the gradient's norm where the last move ended, and the lowest of each.
        self.arrival, self.lowest = [math.nan] * 2, [math.inf] * 2
        self.idle, self.lowest_at_start = 0, math.inf
        self.verdict: int | None = None  # why nothing more can be done at `arrival`
        self.coordinates = self.previous_step = torch.empty(0)

    def needs_curvature(self, options: Options) -> bool:
        # A sketch falls anywhere within a step, so it calls the closure for itself.
        return False

    def propose(self, step: Step, point: Point) -> Combination:
        relative_lr = step.weights.relative_lr()
        self._scale = None if relative_lr is None else relative_lr.sqrt()
        loss_has_changed = _summary(point) != self.arrival
        if loss_has_changed:
            self.arrival, self.lowest, self.lowest_at_start = (
                _summary(point),
                _summary(point),
                math.inf,
            )
            self.idle, self.verdict, self.schedule.losses = 0, None, []
        if self.verdict is not None:
            raise Halt(Status(self.verdict))
        if self.idle >= PATIENCE or point.gradient_norm == 0:
            raise Halt(Status.CONVERGED)

        if not self.started:
            self._start(step, point)
        else:
            if loss_has_changed:
                self._make_room(1)
                self.coordinates = self._absorb(point.gradient)
            if self.schedule.is_due(step.options["refresh_every"]):
                self._learn_from_sketch(step, point)
        self._make_room(1)
        self._proposal = -self.model.solve(self.coordinates)
        return self.model.expand(self._proposal, point.gradient, self._scale)

    def accept(self, step: Step, point: Point, move: Move) -> None:
        assert move.arrival is not None
        taken, coordinates = move.size * self._proposal, self._absorb(move.arrival.gradient)
        before, after = (torch.stack((self.coordinates, coordinates)) @ taken).tolist()
        if before < min(after, 0):
            ideal_size = float(move.size) * before / (before - after)
            self.model.learn(taken, coordinates - self.coordinates, ideal_size)
        self.coordinates, self.previous_step, self.arrival = (
            coordinates,
            taken,
            _summary(move.arrival),
        )
        lowest = list(map(min, self.lowest, self.arrival))
        self.idle, self.lowest = self.idle + 1 if lowest == self.lowest else 0, lowest
        self.schedule.moved(self.arrival[0])

    def recover(self, step: Step, status: Status) -> bool:
        """Start again from a new sketch, as long as the last start led to a lower loss."""
        if status not in _STALLS or self.verdict is not None:
            return False
        self.started, self.idle = False, 0
        if self.lowest[0] < self.lowest_at_start:
            self.lowest_at_start = self.lowest[0]
            return True
        self.verdict = int(status)
        return False

    def interrupted(self) -> None:
        self.started = False

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.coordinates, self.previous_step = self.coordinates.cpu(), self.previous_step.cpu()

    def _start(self, step: Step, point: Point) -> None:
        self.model.reset(1 / _damping_rule(step, point)[0].item())
        self.coordinates = self._absorb(point.gradient)
        self.previous_step = torch.zeros_like(self.coordinates)
        self.started, self.lowest_at_start = True, self.lowest[0]
        if pairs := self._sketch(step, point):
            self.model.reset(1 / float(self.spectrum()[1]))
            for value, vector, _ in pairs:
                unit = self.model.absorb(vector)
                self.model.learn(unit, unit * (abs(value) + 1 / self.model.complement))
            self.coordinates = self._absorb(point.gradient)

    def _learn_from_sketch(self, step: Step, point: Point) -> None:
        """Each Ritz vector u gives an exact pair (u, ±Hu), flipped where curvature is negative."""
        pairs = self._sketch(step, point)
        self._make_room(2 * len(pairs))
        for value, vector, product in pairs:
            unit, change = self.model.absorb(vector), self.model.absorb(product)
            self.model.learn(unit, math.copysign(1, value) * change + unit / self.model.complement)

    def _sketch(self, step: Step, point: Point) -> list[tuple[float, Tensor, Tensor]]:
        rank = self.schedule.rank if step.options["rank"] == "auto" else step.options["rank"]
        if self.model.capacity < self.layout.size:
            rank = min(rank, self.model.capacity // 4)
        self.schedule.sketched()
        if rank == 0:
            return []
        operator = step.objective.hessian()
        if self._scale is not None:
            operator = ScaledOperator(operator, self._scale)
        keeper = KeptProducts(operator)
        self.refresh(step, keeper, rank, _damping_rule(step, point))
        spectrum = self.preconditioner.spectrum
        assert spectrum is not None
        rows = (self.preconditioner.basis.clone(), keeper.products)
        for block in rows:
            self.backend.transform(block, spectrum.rotation, torch.ones_like(spectrum.eigenvalues))
        return list(zip(spectrum.eigenvalues.tolist(), *rows, strict=True))

    def _absorb(self, gradient: Tensor) -> Tensor:
        return self.model.absorb(gradient if self._scale is None else gradient * self._scale)

    def _make_room(self, rows: int) -> None:
        if self.model.lacks(rows):
            gradient, previous = self.coordinates, self.previous_step
            kept = torch.stack((gradient, previous, self.model.solve(gradient)))
            self.coordinates, self.previous_step, _ = self.model.shrink(rows, kept)


def _damping_rule(step: Step, point: Point) -> Tensor:
    """γ = max(‖g‖ / radius, |λ_r|, |λ_1| / 10⁴). It is cautious, as the model soon outgrows it."""
    floor = (point.gradient_norm / trusted_radius(step)).clamp_min_(1e-25)
    return torch.cat((floor[None], constant((1.0, 1e-4), floor.device)))


def _summary(point: Point) -> list[float]:
    return [point.loss.item(), point.gradient_norm.item()]


class FullBatchLRSFN(CurvatureOptimizer):
    """Replaces `torch.optim.LBFGS`. One step runs up to `max_iter` line searches.

    Sketches of the Hessian start and correct a self-scaled quasi-Newton model of `history_size`
    vectors. `lr` caps each search's first trial. `rank=0` uses no second derivatives.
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
        super().__init__(
            params,
            lr=lr,
            max_iter=max_iter,
            history_size=history_size,
            rank=rank,
            refresh_every=refresh_every,
            weight_decay=weight_decay,
            seed=seed,
            backend=backend,
            process_group=process_group,
        )

    def _part_types(self, options: Options) -> tuple[type[Direction], type[Length]]:
        return SecantDirection, Wolfe
