"""Step lengths that need no second look at the loss, and so never wait for the device."""

import torch
from torch import Tensor

from lrsfn.curvature import Layout
from lrsfn.linalg.combination import Combination
from lrsfn.optim.parts import Length, Move, Options, Point, Step
from lrsfn.optim.status import Status
from lrsfn_kernels.backends.interface import Backend
from lrsfn_kernels.blocks import small_tensor

# The longest safeguarded step, as a share of the weights' norm, or of 1 if that is more.
TRUSTED_SHARE = 0.15


def trusted_radius(step: Step) -> Tensor:
    weights = step.weights.flat()
    return step.dot(weights, weights).sqrt().clamp_min_(1.0) * TRUSTED_SHARE


class FixedLength(Length):
    """w ← w + lr · direction, fused with forming the direction."""

    def move(self, step: Step, point: Point, direction: Combination) -> Move:
        reach = direction.reach(self.backend) * max(step.weights.lr, 1.0)
        step.guard.require_finite(step.weights.overflow_check(reach), Status.NON_FINITE_STEP)
        step.weights.advance(direction, step.guard.enabled)
        return Move(step.weights.lr)


class BoundedLength(Length):
    """lr, shortened so that a step is neither long beside the weights nor out to win more than
    the whole loss. Both bounds hold at any scale of the loss."""

    saved = ("lowest_loss",)

    def __init__(self, layout: Layout, backend: Backend, options: Options) -> None:
        super().__init__(layout, backend, options)
        self.lowest_loss = small_tensor(torch.inf, layout.device)

    def move(self, step: Step, point: Point, direction: Combination) -> Move:
        lr, vector = step.weights.lr, direction.dense(self.backend)
        length = step.dot(vector, vector).sqrt() * lr
        # With momentum the direction solves for the velocity, whose slope may be the greater.
        slopes = (step.dot(vector, pushed).abs() for pushed in (point.gradient, direction.vector))
        gain = torch.maximum(*slopes) * lr
        lowest = self.lowest_loss.minimum(point.loss)
        # Newton's step on a quadratic whose minimum is zero has a slope of twice the loss.
        affordable = torch.where((lowest >= 0) & (point.loss > 0), 2 * point.loss, torch.inf)
        share = (trusted_radius(step) / length).fmin(affordable / gain).clamp_max_(1.0)
        step.guard.require_finite(
            step.weights.overflow_check(share * length), Status.NON_FINITE_STEP
        )
        step.weights.advance(Combination(vector[None][:0], share[None], vector), step.guard.enabled)
        step.guard.commit(self.lowest_loss, lowest)
        return Move(share * lr)
