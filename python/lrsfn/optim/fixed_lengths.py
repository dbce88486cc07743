"""Step lengths that need no second look at the loss, and so never wait for the device."""

from torch import Tensor

from lrsfn.linalg.combination import Combination, norm
from lrsfn.optim.parts import Length, Move, Point, Step
from lrsfn.optim.status import Status

# The longest safeguarded step, as a share of the weights' norm, or of 1 if that is more.
TRUSTED_SHARE = 0.15


def trusted_radius(step: Step) -> Tensor:
    return TRUSTED_SHARE * norm(step.weights.flat(), step.weights.backend).clamp_min_(1.0)


class FixedLength(Length):
    """w ← w + lr · direction, fused with forming the direction."""

    def move(self, step: Step, point: Point, direction: Combination) -> Move:
        reach = direction.reach(self.backend) * max(step.weights.lr, 1.0)
        step.guard.require_finite(step.weights.overflow_check(reach), Status.NON_FINITE_STEP)
        step.weights.advance(direction, step.guard.enabled)
        return Move(step.weights.lr)


class BoundedLength(Length):
    """lr, shortened so that a step is not long beside the weights."""

    def move(self, step: Step, point: Point, direction: Combination) -> Move:
        lr, vector = step.weights.lr, direction.dense(self.backend)
        length = norm(vector, self.backend) * lr
        share = (trusted_radius(step) / length).clamp_max_(1.0)
        step.guard.require_finite(
            step.weights.overflow_check(share * length), Status.NON_FINITE_STEP
        )
        step.weights.advance(Combination(vector[None][:0], share[None], vector), step.guard.enabled)
        return Move(share * lr)
