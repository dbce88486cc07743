"""What the methods that solve with a new Hessian at every step have in common."""

from torch import Tensor

from lrsfn.arguments import one_of
from lrsfn.linalg.combination import Combination
from lrsfn.optim.fixed_lengths import FixedLength
from lrsfn.optim.parts import Direction, Length, Options, Point, Step
from lrsfn.optim.searches import Armijo


class SolvedDirection(Direction):
    """−B g for some B that stands for H⁻¹.

    A search gets −S B S g instead, where S² holds the groups' relative learning rates. That is
    downhill whenever B is positive definite, and −S² B g need not be.
    """

    # What the last solve found and used, for the step's record.
    eigenvalues: Tensor | None = None
    damping = 0.0

    def needs_curvature(self, options: Options) -> bool:
        return True

    def solve(self, step: Step, point: Point) -> Combination:
        raise NotImplementedError

    def propose(self, step: Step, point: Point) -> Combination:
        relative_lr = step.weights.relative_lr() if step.options["search"] else None
        scale = None if relative_lr is None else relative_lr.sqrt()
        if scale is not None:
            point = Point(point.loss, point.gradient * scale, self.backend)
        direction = self.solve(step, point)
        direction.scale = scale
        return direction

    def spectrum(self) -> tuple[Tensor, float | Tensor]:
        if self.eigenvalues is None:
            return super().spectrum()[0], self.damping
        return self.eigenvalues.to(self.layout.dtype), self.damping


def oriented(step: Step, point: Point, vector: Tensor) -> Combination:
    """For a B that may be indefinite: a search goes whichever way along the line is downhill."""
    uphill = step.options["search"] and step.dot(vector, point.gradient) > 0
    return Combination.of(-vector if uphill else vector)


class Backtracking(Armijo):
    scales_direction = False


LENGTHS: dict[str | None, type[Length]] = {None: FixedLength, "armijo": Backtracking}
SEARCH = one_of(*LENGTHS)
