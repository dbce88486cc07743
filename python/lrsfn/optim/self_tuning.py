"""`LRSFN`'s direction when it chooses its own damping.

A sketch knows only its own batch, and only at one point: the next batch has other stiff
directions, and kinks or normalisation make a finite step quite unlike the Hessian's model of it.
So the step's length comes from the next batch's gradient, whose slope along the recent path says
whether that has gone too far or not far enough.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lrsfn.curvature import Layout, Operator
from lrsfn.linalg.combination import Combination, constant, norm
from lrsfn.optim.parts import Move, Options, Point, Step
from lrsfn.optim.saddle_free import SaddleFreeDirection
from lrsfn.optim.status import Status
from lrsfn_kernels.backends.interface import Backend
from lrsfn_kernels.blocks import small_tensor

# A step is a share of the weights' extent: FIRST_SHARE, and then up to LONGEST / √(t + delay).
FIRST_SHARE, LONGEST = 1e-4, 0.2
# Long early steps would wreck a large or pretrained model, so they need the sketch's backing.
DELAY, BACKED_DELAY = 400, 10
# The share's logarithm moves by up to this over √t at each step.
ADAPTATION = 1.5
# The share settles where 1 + OVERSHOOT · lr slopes are uphill for each that is downhill.
OVERSHOOT = 5.0
# A step is taken once at once, and between these many times more while the path remembers it.
LEAST_ECHO, MOST_ECHO = 0.5, 4.0
# A path whose slope is this many steps' gain has little noise in it.
SMOOTH_STEEPNESS = 5.0
# Running means, and the path, remember about t / FORGETTING steps.
FORGETTING = 4
# t stops here, so that a long run can still follow a loss that changes.
HORIZON = 10_000
# No weight's gradients count as smaller than this share of the typical ones.
SMALLEST_SCALE = 1e-5
# So many weights tell how large the ordinary ones are.
SAMPLED_WEIGHTS = 128


class Gauges(NamedTuple):
    """The rule's numbers. They stay on the device, so that a GPU is never waited for."""

    clock: Tensor  # t
    share: Tensor  # η, over the weights' root mean square
    damping: Tensor  # γ
    backed: Tensor  # the share that the last sketch found safe
    power: Tensor  # the mean of (S g)² over steps and weights
    gain: Tensor  # the mean decrease that a step promises, to first order
    sway: Tensor  # the mean magnitude of the slope along the path


class SelfTuningDirection(SaddleFreeDirection):
    """−η S D⁻¹ S g, and an echo of the recent steps.

    S = √γ (U|Λ|Uᵀ + γI)^(−1/2) flattens the sketched curvature, and D is each weight's root mean
    square of S g.
    """

    own_state = ("gauges", "variance", "path")
    saved = (*SaddleFreeDirection.saved, *own_state)

    def __init__(self, layout: Layout, backend: Backend, options: Options) -> None:
        super().__init__(layout, backend, options)
        first = dict.fromkeys(Gauges._fields, 0.0) | {"share": FIRST_SHARE}
        self.gauges = small_tensor([*first.values()], layout.device)
        self.variance = self.zeros().fill_(torch.finfo(layout.dtype).tiny)  # D²
        self.path = self.zeros()  # the recent steps added up, before any learning rate
        self._vector, self._scratch, self._live = self.zeros(), self.zeros(), self.zeros()
        # The next gauges and the path's update, held back until the step has passed its checks.
        self._next: tuple[Gauges, Tensor, Tensor] | None = None

    def _sketch(
        self, step: Step, point: Point, operator: Operator, rank: int, tolerance: float | None
    ) -> None:
        """One that is not finite is no reason to stop: the steps go on without it."""
        unused_damping = constant((1.0, 0.0, 0.0), self.layout.device)
        products = self.preconditioner.refresh(operator, rank, unused_damping, tolerance)
        step.hessian_products += products
        self.preconditioner.blank_unless_finite(may_wait=not step.guard.deferred)
        self.age = 0

    def _descent(self, step: Step, point: Point, pushed: Tensor, length: Tensor) -> Combination:
        old, weights, dtype = Gauges(*self.gauges), step.weights, self.layout.dtype
        squares = length.square()
        step.guard.require_finite(squares.to(dtype), Status.NON_FINITE_GRADIENT)
        # D cancels the length that momentum adds, so an lr that was lowered for it is restored.
        boost = 1 / max(1 - step.options["momentum"], min(weights.lr, 1.0))
        gradient, slope = self._slope_along_path(step, point)

        # A batch with no gradient tells nothing, and changes nothing.
        counts = length.sign()
        clock = (old.clock + counts).clamp_max_(HORIZON)
        newest = counts * FORGETTING / (clock + (FORGETTING - 1))
        extent, steepness = self._extent(), (old.sway / old.gain).nan_to_num_(0.0)
        backed = old.backed if self.age else self._backed_share(point, extent)
        longest = backed.clamp(*(LONGEST * (clock + t).rsqrt() for t in (DELAY, BACKED_DELAY)))
        # As a smooth descent's gradients fall below D, a larger share keeps its steps going.
        ceiling = longest * (steepness / SMOOTH_STEEPNESS).square_().clamp_min_(1.0)
        share = old.share * _growth(slope, clock, weights.lr * boost)
        share = share.clamp_min_(torch.finfo(dtype).eps).minimum(ceiling)
        rate = share * extent / math.sqrt(self.layout.size)

        power = old.power.where(old.power > 0, squares / self.layout.size)
        floor = (power * SMALLEST_SCALE**2).clamp_min_(torch.finfo(dtype).tiny)
        damping = (power + floor).sqrt() / (rate * (1 + MOST_ECHO))
        if self.age == 1:
            self.preconditioner.drop_if_missed(point.gradient, point.gradient_norm)
        vector, squares = self._precondition(step, pushed, damping, newest, floor)
        reach = norm(vector, self.backend)
        if step.options["safeguard"]:
            rate = rate.minimum(longest * extent / reach)
        rate = rate * boost

        new = Gauges(
            clock,
            share,
            damping,
            backed,
            power=old.power.lerp(squares / self.layout.size, newest),
            gain=old.gain.lerp(rate * step.dot(gradient, vector), newest),
            sway=old.sway.lerp(slope.abs(), newest),
        )
        pull, keep = newest * _echo(steepness), 1 - newest
        self._next = new, vector, torch.stack((keep, keep * -rate))[None]
        whole = rate * (1 + pull)
        bound = pull * norm(self.path, self.backend) + whole * reach
        return Combination(self.path[None], torch.stack((pull, -whole)), vector, None, bound)

    def _slope_along_path(self, step: Step, point: Point) -> tuple[Tensor, Tensor]:
        """The gradient, weighted by how far each group really moves, and its slope."""
        if step.unused:
            # As in torch, a parameter that got no gradient stays where it is.
            pieces = self.path.split_with_sizes(self.layout.sizes)
            torch._foreach_zero_([pieces[index] for index in step.unused])
        relative_lr = step.weights.relative_lr()
        gradient = point.gradient if relative_lr is None else point.gradient * relative_lr
        return gradient, step.dot(gradient, self.path)

    def _backed_share(self, point: Point, extent: Tensor) -> Tensor:
        """The step of gradient descent at the rate 1 / |λ_1|, which is short in a trained model."""
        return (point.gradient_norm / (extent * self.spectrum()[0][0].abs())).nan_to_num_(0.0)

    def _extent(self) -> Tensor:
        """The weights' norm, or 1 if that is more. A few huge weights do not count."""
        flat = self.layout.flatten(self.layout.params, self._scratch)
        # An odd stride keeps out of step with the usual widths.
        sample = flat[:: len(flat) // SAMPLED_WEIGHTS | 1].abs().sort(descending=True).values
        large = sample.take(sample.count_nonzero() // 10)
        most = large.double() * (3 * math.sqrt(len(flat)))
        return norm(flat, self.backend).minimum(most).clamp_min_(1.0)

    def _precondition(
        self, step: Step, gradient: Tensor, damping: Tensor, newest: Tensor, floor: Tensor
    ) -> tuple[Tensor, Tensor]:
        """S D⁻¹ S gradient, once D has taken this gradient in, and ‖S gradient‖²."""
        core, scratch = self.preconditioner.root_core(damping), self._scratch
        # S would move the weights that have no gradient, such as those under a pruning mask.
        live = torch.ne(gradient, 0, out=self._live) if step.guard.deferred or core.any() else None

        def flatten(vector: Tensor) -> Tensor:
            if live is None:
                return vector
            return self.preconditioner.flatten(vector, core, self._vector).mul_(live)

        flattened = flatten(gradient)
        total = step.dot(flattened, flattened)
        squares = torch.addcmul(floor.to(scratch.dtype), flattened, flattened, out=scratch)
        if (enabled := step.guard.enabled) is not None:
            torch.where(enabled, squares, self.variance, out=squares)
        self.variance.lerp_(squares, newest.to(scratch.dtype))
        return flatten(torch.rsqrt(self.variance, out=scratch).mul_(flattened)), total

    def accept(self, step: Step, point: Point, move: Move) -> None:
        if self._next is not None:
            (gauges, vector, rates), self._next = self._next, None
            step.guard.commit(self.gauges, torch.stack(gauges))
            Combination.of(vector).add_to([self.path], rates, self.backend, step.guard.enabled)
        super().accept(step, point, move)

    def spectrum(self) -> tuple[Tensor, float | Tensor]:
        """The eigenvalues of a sketch that was not finite are NaN."""
        eigenvalues, sketch_damping = super().spectrum()
        return eigenvalues.where(torch.as_tensor(sketch_damping) > 0, torch.nan), Gauges(
            *self.gauges
        ).damping.clone()


def _growth(slope: Tensor, clock: Tensor, lr: float) -> Tensor:
    """Only the slope's sign counts, so neither the loss's scale nor one wild batch matters."""
    # If this did not fall with lr, the share would grow to undo a schedule.
    lean = OVERSHOOT * lr / (2 + OVERSHOOT * lr)
    uphill = slope.sign()
    return ((lean * uphill.abs() - uphill) * (clock + 1).rsqrt() * (ADAPTATION / 2)).exp()


def _echo(steepness: Tensor) -> Tensor:
    """In noise the slope is under one step's gain, and an echo speeds the flat directions safely.

    A steeper path is a transient, or chases a moving loss as in a GAN, and an echo would overshoot.
    """
    return (MOST_ECHO - LEAST_ECHO) / (1 + steepness**4) + LEAST_ECHO
