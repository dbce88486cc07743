"""The Lanczos recurrence on one vector."""

import math

import torch
from torch import Tensor

from lrsfn.curvature import Operator
from lrsfn.linalg.combination import constant
from lrsfn.linalg.vectors import product
from lrsfn_kernels.backends.interface import Backend
from lrsfn_kernels.blocks import small_tensor


def lanczos(
    operator: Operator, start: Tensor, steps: int, backend: Backend, basis: Tensor | None = None
) -> Tensor:
    """The tridiagonal T = Q H Qᵀ of the Krylov space of `start`, for one product per row.

    T is float64, and has fewer than `steps` rows if the space closes or a product is not finite.
    The rows of a `basis` receive Q, each reorthogonalised against all before it. Without one, three
    vectors are held, and only T's extreme eigenvalues can be trusted.
    """
    steps = min(steps, operator.size)
    operator.expect_series(steps)
    rows = start.new_empty(2, len(start)) if basis is None else basis
    subtract, rounding = constant((1.0, -1.0), start.device)[None], torch.finfo(start.dtype).eps
    residual, length = start.clone(), math.sqrt(backend.dot(start, start)) or 1.0
    diagonal: list[float] = []
    couplings: list[float] = []
    for index in range(steps):
        newest = torch.div(residual, length, out=rows[index % len(rows)])
        diagonal.append(backend.dot(product(operator, newest, residual), newest))
        if index + 1 == steps or not math.isfinite(diagonal[-1]):
            break
        residual.sub_(newest, alpha=diagonal[-1])
        if index:
            residual.sub_(rows[(index - 1) % len(rows)], alpha=length)
        if basis is not None:
            done = basis[: index + 1]
            overlaps = torch.nn.functional.pad(backend.project(done, residual[None])[0], (0, 1))
            backend.update([residual], subtract, done, overlaps, newest, None, None)
        length = math.sqrt(backend.dot(residual, residual))
        if not 8 * rounding * max(map(abs, diagonal + couplings)) < length < math.inf:
            break
        couplings.append(length)
    beside = small_tensor(couplings, start.device).diag(1)
    return small_tensor(diagonal, start.device).diag() + beside + beside.T


def extreme_eigenvalues(operator: Operator, steps: int, backend: Backend, key: Tensor) -> Tensor:
    """Ritz values by falling magnitude from a random start, one for each product spent."""
    start = torch.empty(1, operator.size, dtype=operator.dtype, device=operator.device)
    backend.fill_probes(start, key, 0)
    return backend.eigh(lanczos(operator, start[0], steps, backend))[0]
