"""Hessian products from gradients alone, for a loss that torch cannot differentiate twice."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lrsfn.curvature.coordinates import Coordinates
from lrsfn.curvature.layout import Layout
from lrsfn.curvature.operators import Hessian, Path
from lrsfn.curvature.refusal import refuse
from lrsfn.curvature.sandbox import NEAR_ORIGIN, Precision, size_of_terms

_TOLERANCE = 0.01
# Steps are powers of this ratio times the one that balances rounding against truncation.
_RATIO = 4.0
_MOST_RUNGS = 8
_SINGLE = torch.finfo(torch.float32).eps

_REMEDY = (
    "they need the same batch at each call and a smooth gradient, so use float64, replace kinks "
    "(ReLU by GELU, say), and tighten the tolerance of any solver in the loss"
)
_HALF_PRECISION_REMEDY = "run the closure in float32 or float64, without autocast"


class Differenced:
    """A closure that asks for finite differences."""

    def __init__(self, closure: Callable[[], Any]) -> None:
        self.closure = closure

    def __call__(self) -> Any:
        return self.closure()


def finite_differences(closure: Callable[[], Any]) -> Callable[[], Any]:
    """`closure`, with Hessian products taken as (∇L(w + εv) − ∇L(w − εv)) / 2ε.

    Each product calls the closure at least three times, so it must use the same batch every time.
    The third call estimates the error. If that exceeds 1%, as at a ReLU's kink, other values of ε
    are tried, and the product is refused if none will do.
    """
    return Differenced(closure)


class _Trial(NamedTuple):
    """A product from one step. Sizes are for a direction of unit length."""

    product: Tensor
    size: float
    error: float  # infinite if a gradient was not finite
    step: float
    rung: int  # the power of `_RATIO` in the step


class DifferenceHessian(Hessian):
    """`gradient` evaluates the flat gradient at whatever the parameters then hold."""

    def __init__(self, gradient: Callable[[], Tensor], layout: Layout) -> None:
        path = Path("finite differences", "the closure is wrapped in finite_differences")
        super().__init__(Coordinates(layout.size), layout, [path])
        if max(torch.finfo(p.dtype).eps for p in layout.params) > _SINGLE:
            raise TypeError("finite differences need float32 or float64 parameters; convert them")
        self._gradient = gradient
        self._centre = layout.flatten(layout.params)
        self._moving = layout.flatten([torch.full_like(p, p.requires_grad) for p in layout.params])
        self._sizes = self._centre.abs() * self._moving
        # The distance that counts as large for a weight of zero.
        self._typical = (1 + self._sizes.norm()) / self._moving.sum().clamp_min(1).sqrt()
        self._rung = 0  # the last that served

    def chunk_rows(self, rank: int) -> int:
        return 1

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        current = self._layout.flatten(self._layout.params)
        try:
            for row, product in zip(rows, out, strict=True):
                direction = row * self._moving
                length = float(direction.double().norm())
                product.copy_(self._product(direction / length) * length if length else direction)
        finally:
            self._place(current)

    def _product(self, direction: Tensor) -> Tensor:
        if not math.isfinite(self._slope_size) or not direction.isfinite().all():
            return torch.full_like(direction, torch.nan)
        best = self._search(direction)
        if not (best.error == math.inf or self._is_enough(best)):
            refuse(
                "finite differences of this loss are not accurate at any step (the least estimated "
                f"error is {best.error / max(best.size, best.error / 10):.0%})",
                _REMEDY if self._rounding <= _SINGLE else _HALF_PRECISION_REMEDY,
            )
        return best.product

    def _is_enough(self, trial: _Trial) -> bool:
        """A product that vanishes has no correct digits to ask for."""
        return (
            trial.error <= _TOLERANCE * trial.size
            or self._is_rounding(trial)
            or trial.error <= _TOLERANCE * self._usual_size
        )

    def _search(self, direction: Tensor) -> _Trial:
        """The first trial that is accurate, or else the one of least error."""
        reach = direction.abs() @ self._sizes, direction.abs().sum() * self._typical / 2
        weights, scale = torch.stack(reach).tolist()
        nominal = min(self._rounding ** (1 / 3), 1 / 16) * (weights / 2 + scale)
        # A shorter step would be lost in the weights' own rounding.
        shortest = min(4 * self._rounding * weights, nominal)
        trials: dict[int, _Trial] = {}
        # Shorter steps come first, as a long one can pass over a sharp feature unawares.
        for rung in self._rung, *range(0, -_MOST_RUNGS - 1, -1), *range(1, _MOST_RUNGS + 1):
            step = nominal * _RATIO**rung
            if step < shortest:
                continue
            if rung > 1 and rung - 1 in trials and not self._is_noise(trials[rung - 1], trials[0]):
                break
            trial = trials[rung] = trials.get(rung) or self._try(direction, step, rung)
            if trial.error <= _TOLERANCE * trial.size:
                self._rung = rung
                return trial
        return min(trials.values(), key=lambda trial: trial.error)

    def _is_noise(self, trial: _Trial, first: _Trial) -> bool:
        """Noise does not grow with the step. Kinks add up, and would at last pass for curvature."""
        return trial.error * trial.step < 2 * first.error * first.step or self._is_rounding(trial)

    def _try(self, direction: Tensor, step: float, rung: int) -> _Trial:
        ahead, behind, between = (
            self._gradient_at(self._centre + share * step * direction) - self._slope
            for share in (1, -1, 0.5)
        )
        product = (ahead - behind) / (2 * step)
        # How far the third gradient lies from the parabola through the others. A cubic term puts
        # it at 3/8 of the error in their difference, and a kink or noise at about as much.
        stray = between - (3 * ahead - behind) / 8
        size, error = self._norms(product, stray / (3 / 8 * step))
        # Gradients that round to the same value agree with any parabola.
        terms = self._terms if rung < 0 else self._slope_size
        error += self._rounding * terms / (4 * step)
        return _Trial(product, size, error if math.isfinite(error) else math.inf, step, rung)

    def _is_rounding(self, trial: _Trial) -> bool:
        """Whether the error is only the last digits of the terms that the gradient sums."""
        # At a short step, the kinks of a large batch are as small as that.
        noise = trial.error * trial.step * _RATIO ** max(-trial.rung, 0)
        return self._rounding <= _SINGLE and noise <= 30 * self._rounding * self._terms

    @functools.cached_property
    def _slope(self) -> Tensor:
        return self._gradient_at(self._centre)

    @functools.cached_property
    def _slope_size(self) -> float:
        return self._norms(self._slope)[0]

    @functools.cached_property
    def _rounding(self) -> float:
        """Autocast and custom kernels can make the loss coarser than its parameters."""
        with Precision() as precision:
            self._gradient_at(self._centre)
        return max(precision.rounding, *(torch.finfo(p.dtype).eps for p in self._layout.params))

    @functools.cached_property
    def _usual_size(self) -> float:
        """‖Hv‖ for a random unit v, or zero if that cannot be measured either."""
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(self.size, generator=generator, dtype=self.dtype, device="cpu")
        direction = noise.to(self.device) * self._moving
        trial = self._search(direction / direction.norm())
        return trial.size if trial.error <= _TOLERANCE * trial.size else 0.0

    @functools.cached_property
    def _terms(self) -> float:
        points = [self._centre * (1 - (1 - share) * self._moving) for share in NEAR_ORIGIN]
        try:
            return size_of_terms(self._slope_size, *self._norms(*map(self._gradient_at, points)))
        except (ArithmeticError, AssertionError, RuntimeError):
            # The closure never promised to work so far from its weights.
            return self._slope_size

    def _norms(self, *vectors: Tensor) -> list[float]:
        return self.over_ranks(torch.stack([v.double().norm() for v in vectors])).tolist()

    def _inspect(self, corner: Tensor, block: Tensor) -> None:
        """Differences are asymmetric by their own error, which is no fault of the model's."""

    def _gradient_at(self, weights: Tensor) -> Tensor:
        self._place(weights)
        try:
            return self._gradient()
        except (torch.linalg.LinAlgError, ValueError):
            if weights is self._centre:
                raise
            # The step left the loss's domain.
            return torch.full_like(weights, torch.nan)

    def _place(self, flat: Tensor) -> None:
        for p, values in zip(self._layout.params, self._layout.split(flat), strict=True):
            p.data.copy_(values)
        torch.clear_autocast_cache()
