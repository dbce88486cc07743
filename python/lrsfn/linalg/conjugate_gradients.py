"""Truncated conjugate gradients for a Newton system that may be indefinite."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lrsfn.curvature import Operator
from lrsfn.linalg.vectors import product
from lrsfn_kernels.backends.interface import Backend


class Solution(NamedTuple):
    step: Tensor  # p
    curvature: float  # pᵀ(H + γI)p; NaN if a product was not finite
    length: float  # √(pᵀMp)
    products: int


def conjugate_gradients(
    operator: Operator,
    gradient: Tensor,
    backend: Backend,
    *,
    tolerance: float,
    limit: int,
    damping: float = 0.0,
    radius: float = math.inf,
    precondition: Callable[[Tensor], Tensor] | None = None,
) -> Solution:
    """Descend gᵀp + pᵀ(H + γI)p/2 from zero, holding five vectors. `precondition` applies M⁻¹.

    It stops after `limit` products, at a residual of `tolerance` times g's in M⁻¹'s norm, on the
    boundary √(pᵀMp) = `radius`, or at negative curvature. There it follows the direction to the
    boundary, or with no boundary as far as the curvature's magnitude says.
    """
    operator.expect_series(limit)
    # With a unit right-hand side, the squares stay in range at any scale of the loss.
    norm = math.sqrt(backend.dot(gradient, gradient)) or 1.0
    residual, radius = gradient / -norm, radius / norm
    step, direction, image = (torch.zeros_like(gradient) for _ in range(3))
    # pᵀMp, pᵀMd and dᵀMd follow from recurrences, as M itself is not at hand.
    step_square = overlap = direction_square = 0.0
    curvature, size, products = 0.0, 0.0, 0
    first = previous = math.inf
    while products < limit:
        steepest = residual if precondition is None else precondition(residual)
        remaining = backend.dot(residual, steepest)
        first = first if products else remaining
        if not remaining > tolerance**2 * first:
            break
        carried, previous = remaining / previous, remaining
        torch.add(steepest, direction, alpha=carried, out=direction)
        overlap = carried * (overlap + size * direction_square)
        direction_square = remaining + carried**2 * direction_square

        product(operator, direction, image)
        products += 1
        if damping:
            image.add_(direction, alpha=damping)
        bend = backend.dot(direction, image)
        if not math.isfinite(bend):
            return Solution(step.zero_(), math.nan, 0.0, products)
        size = remaining / abs(bend) if bend else (0.0 if products > 1 else 1.0)
        last = bend <= 0
        if radius < math.inf:
            room = max(radius**2 - step_square, 0.0)
            reach = (math.sqrt(overlap**2 + direction_square * room) - overlap) / direction_square
            if last := last or size >= reach:
                size = reach
        # Beyond the dtype's range the direction is flat, and the step so far is the answer.
        if not size < torch.finfo(step.dtype).max:
            break
        step.add_(direction, alpha=size)
        step_square += size * (2 * overlap + size * direction_square)
        curvature += size * size * bend
        if last:
            break
        residual.sub_(image, alpha=size)
    return Solution(step.mul_(norm), curvature * norm**2, math.sqrt(step_square) * norm, products)
