"""Step lengths that look at the loss again. They suit deterministic losses."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lrsfn.curvature import Layout
from lrsfn.linalg.combination import Combination
from lrsfn.optim.parts import Length, Move, Options, Point, Step
from lrsfn.optim.status import Halt, Status
from lrsfn_kernels.backends.interface import Backend

MAX_TRIALS = 40
SUFFICIENT_DECREASE = 1e-4


class Line:
    """The loss along a direction from the current weights."""

    def __init__(self, step: Step, point: Point, direction: Tensor, origin: Tensor) -> None:
        self._step, self.direction, self._origin = step, direction, origin
        self.loss, self.slope = point.loss.item(), self.slope_at(point)
        # Changes in the loss below this are rounding.
        self.resolution = 8 * torch.finfo(point.loss.dtype).eps * abs(self.loss)
        if not math.isfinite(self.slope):
            raise Halt(Status.NON_FINITE_STEP)
        if self.slope >= 0:
            still = self.slope == 0 or point.gradient_norm == 0
            raise Halt(Status.CONVERGED if still else Status.LINE_SEARCH_FAILED)

    def loss_at(self, size: float) -> float:
        self._step.weights.move_to(self._origin, self.direction, size)
        loss = self._step.objective.again(gradient=False).loss.item()
        return loss if math.isfinite(loss) else math.inf

    def point_at(self, size: float) -> Point:
        self._step.weights.move_to(self._origin, self.direction, size)
        return self._step.point(self._step.objective.again(gradient=True))

    def slope_at(self, point: Point) -> float:
        return self._step.weights.backend.dot(self.direction, point.gradient)

    def decreases(self, size: float, loss: float) -> bool:
        return loss < self.loss and loss <= self.loss + SUFFICIENT_DECREASE * size * self.slope

    def has_moved(self) -> bool:
        """Whether the last trial was long enough to change any weight."""
        return not torch.equal(self._step.weights.flat(), self._origin)


class Search(Length):
    """Tries step sizes, and leaves the weights bit for bit as they were unless one is accepted."""

    searches = True
    # Whether the search applies the groups' relative learning rates, or the direction has.
    scales_direction = True

    def move(self, step: Step, point: Point, direction: Combination) -> Move:
        if step.weights.lr == 0:
            raise Halt(Status.SKIPPED)
        vector = direction.dense(self.backend)
        if self.scales_direction and (relative := step.weights.relative_lr()) is not None:
            vector = vector * relative
        with step.weights.tentatively() as origin:
            return self.search(step, Line(step, point, vector, origin))

    def search(self, step: Step, line: Line) -> Move:
        raise NotImplementedError


def failure(line: Line, first_size: float, status: Status) -> Halt:
    """No decrease is convergence if even the first trial promised none that the loss could show."""
    return Halt(Status.CONVERGED if -line.slope * first_size <= line.resolution else status)


class Armijo(Search):
    """Backtracks from lr, to the minimum of a parabola, until the loss has fallen enough."""

    def search(self, step: Step, line: Line) -> Move:
        size = step.weights.lr
        for _ in range(MAX_TRIALS):
            loss = line.loss_at(size)
            if line.decreases(size, loss):
                return Move(size)
            if not line.has_moved():
                break
            promised = -line.slope * size
            size *= max(0.1, min(0.5, promised / 2 / (loss - line.loss + promised)))
        raise failure(line, step.weights.lr, Status.LINE_SEARCH_FAILED)


class TrustRegion(Search):
    """For a direction −M⁻¹g: minimises gᵀp + pᵀMp/2 within a radius in M's own norm.

    That minimiser is a multiple of the direction. The radius follows how well the model predicted.
    """

    saved = ("radius",)

    def __init__(self, layout: Layout, backend: Backend, options: Options) -> None:
        super().__init__(layout, backend, options)
        self.radius = math.inf

    def search(self, step: Step, line: Line) -> Move:
        norm, longest, radius = math.sqrt(-line.slope), min(step.weights.lr, 1.0), self.radius
        for _ in range(MAX_TRIALS):
            size = min(longest, radius / norm)
            agreement = (line.loss_at(size) - line.loss) / (line.slope * size * (1 - size / 2))
            if agreement < 0.25:
                radius = size * norm / 4
            elif agreement > 0.75:
                radius = max(radius, 2 * size * norm)
            if agreement > SUFFICIENT_DECREASE:
                self.radius = radius
                return Move(size)
            if not line.has_moved():
                break
        self.radius = math.inf
        raise failure(line, longest, Status.STEP_REJECTED)


class _Trial(NamedTuple):
    size: float
    loss: float
    slope: float


class Wolfe(Search):
    """The strong Wolfe conditions, from a first trial that follows the recent best sizes.

    Where the loss is too flat for its rounding to show a decrease, the slope alone decides.
    """

    saved = ("first_size", "noise")
    scales_direction = False
    FLATTER, MOST_NOISE = 0.9, 0.01
    # A self-scaled direction overshoots, and aiming a little short saves most second trials.
    AIM, ADAPTATION = 0.7, 0.3

    def __init__(self, layout: Layout, backend: Backend, options: Options) -> None:
        super().__init__(layout, backend, options)
        self.first_size = 1.0
        self.noise = 0.0  # the loss's rounding error, relative to its size, as far as seen

    def search(self, step: Step, line: Line) -> Move:
        size = first_size = min(self.first_size, step.weights.lr)
        low, high, flat = _Trial(0.0, line.loss, line.slope), None, None
        ceiling = line.loss + max(line.resolution, self.noise * abs(line.loss))
        for _ in range(MAX_TRIALS):
            point = line.point_at(size)
            trial = _Trial(size, point.on_host[0], line.slope_at(point))
            if not math.isfinite(trial.slope + sum(point.on_host)):
                trial = _Trial(size, math.inf, math.inf)
            if abs(trial.slope) <= -self.FLATTER * line.slope:
                if trial.loss <= ceiling:
                    self._aim(size * line.slope / (line.slope - trial.slope))
                    return Move(size, point, (line.slope, trial.slope))
                flat = trial
            if trial.loss <= ceiling and trial.slope < 0:
                low = trial
            else:
                high = trial
            if high is None:
                size *= _stretch(line.slope, trial.slope)
            elif high.size - low.size > 1e-2 * high.size and line.has_moved():
                size = low.size + (high.size - low.size) * _interpolate(low, high)
            else:
                break

        # The slopes promise a decrease and no trial shows it, so the loss is noisier than was
        # thought: a small sum of squares is a difference of large numbers.
        if flat is not None and flat.loss - line.loss < self.MOST_NOISE * abs(line.loss):
            self.noise = min(4 * (flat.loss - line.loss) / abs(line.loss), self.MOST_NOISE)
            return Move(flat.size, line.point_at(flat.size), (line.slope, flat.slope))
        # At a kink, or on a loss with no lower bound, no slope is flatter; a decrease will do.
        if line.decreases(low.size, low.loss):
            return Move(low.size, line.point_at(low.size), (line.slope, low.slope))
        self.first_size = 1.0
        if flat is not None or (high is not None and 0 <= high.slope < math.inf):
            raise Halt(Status.CONVERGED)
        raise failure(line, first_size, Status.LINE_SEARCH_FAILED)

    def _aim(self, ideal: float) -> None:
        aimed = self.first_size ** (1 - self.ADAPTATION) * (self.AIM * ideal) ** self.ADAPTATION
        self.first_size = min(1.0, aimed)


def _stretch(start_slope: float, slope: float) -> float:
    """The factor that would bring the slope to zero if it went on changing as it has."""
    return min(10.0, max(2.0, start_slope / (start_slope - slope))) if slope > start_slope else 10.0


def _interpolate(low: _Trial, high: _Trial) -> float:
    """Where the cubic through two trials is least, as a share of the way from `low` to `high`."""
    bend = low.slope + high.slope - 3 * (high.loss - low.loss) / (high.size - low.size)
    square = bend * bend - low.slope * high.slope
    if not 0 < square < math.inf:
        return 0.1 if high.loss == math.inf else 0.3
    root = math.sqrt(square)
    width = high.slope - low.slope + 2 * root
    return min(0.9, max(0.05, 1 - (high.slope + root - bend) / width)) if width > 0 else 0.3
