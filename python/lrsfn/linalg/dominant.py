"""Eigenpairs that are shown to be the dominant ones.

Small residuals show only that pairs are eigenpairs. A Krylov space holds no more copies of a
repeated eigenvalue than its block has rows, and may converge before a larger one has surfaced.
"""

import math

import torch
from torch import Tensor

from lrsfn.curvature import Operator
from lrsfn.linalg.block_lanczos import NOT_FINITE, basis_rows, converge, subtract
from lrsfn.linalg.dense import dense_matrix, eigh_by_magnitude
from lrsfn_kernels.backends.interface import Backend

# With as much again for an eigenvalue left out, this keeps eigenvalues within 1%.
DEFAULT_TOLERANCE = 0.005
# The chance that a random vector is too nearly orthogonal to an eigenvector to reveal it.
_MISS = 1e-3
# What a search so many times deeper still does not find was noise in the products.
_MOST_DEEPENINGS = 3
# Beyond any that `converge` draws.
_LAST_PROBE = 1 << 24


def first_width(rank: int) -> int:
    """Wider blocks share more of each product's cost, but need more products."""
    return max(4, rank // 16)


def dominant_pairs(
    operator: Operator, rank: int, tolerance: float, backend: Backend, key: Tensor
) -> tuple[Tensor, Tensor, int]:
    """Up to `rank` eigenvalues, their eigenvectors as rows, and the products spent."""
    width, margin = first_width(rank), max(tolerance, DEFAULT_TOLERANCE)
    spent = least = deepenings = 0
    while basis_rows(rank, width, operator.size) < operator.size:
        values, rows, products = converge(operator, rank, width, least, tolerance, backend, key)
        sizes = values.abs()
        bound = float((1 + margin) * sizes[-1] + 8 * torch.finfo(rows.dtype).eps * sizes[0])
        complete, more = _rest_is_below(bound, operator, rows, backend, key)
        spent += products + more
        if not complete:
            noise = _noise(operator, rows[0], backend, key)
            complete, more = _rest_is_below(bound + noise, operator, rows, backend, key)
            spent += more + 3
        copies = ((values - values[:, None]).abs() <= 4 * margin * sizes).sum(1).max()
        if not complete and width <= copies and width < rank:
            width = min(4 * width, rank)
        elif not complete and deepenings < _MOST_DEEPENINGS:
            least, deepenings = 2 * products + more * width, deepenings + 1
        else:
            return values, rows, spent
        del rows
    values, rows = _whole(operator)
    return values[:rank], rows[:rank], spent + operator.size


def _whole(operator: Operator) -> tuple[Tensor, Tensor]:
    matrix = dense_matrix(operator).double()
    if not matrix.isfinite().all():
        raise ValueError(NOT_FINITE)
    identity = torch.eye(len(matrix), dtype=operator.dtype, device=operator.device)
    operator.check_symmetry(matrix, identity)
    values, rows = eigh_by_magnitude((matrix + matrix.T) / 2)
    return values, rows.to(operator.dtype).contiguous()


def _rest_is_below(
    bound: float, operator: Operator, found: Tensor, backend: Backend, key: Tensor
) -> tuple[bool, int]:
    """Whether H has no eigenvalue beyond ±`bound` outside the `found` rows, and the products spent.

    Lanczos vectors are polynomials pⱼ(H) of the start, and have unit length. So once Σ pⱼ(bound)²
    is large, the start holds far less of any such eigenvector than a random vector would. A Ritz
    value beyond the bound shows as a change of sign in pⱼ.
    """
    previous, newest, following = found.new_zeros(3, 1, operator.size)
    backend.fill_probes(following, key, _LAST_PROBE)
    # Each holds the values at +bound and at −bound, with signs that make them positive.
    signs = torch.tensor([1.0, -1.0], dtype=torch.float64, device="cpu")
    earlier, polynomial, squares = 0 * signs, signs.abs(), 0 * signs
    products, diagonal, coupling = 0, 0.0, 0.0
    while True:
        for _ in range(2):
            subtract(found, following, backend)
        length = float(following.double().norm())
        if not math.isfinite(length):
            raise ValueError(NOT_FINITE)
        if products:
            scaled = (bound - signs * diagonal) * polynomial - coupling * earlier
            if scaled.min() < 0:
                return False, products
            earlier, polynomial, coupling = polynomial, scaled / length, length
            squares += polynomial.square()
            if not length or squares.min() > operator.size / _MISS**2:
                return True, products
        previous, newest, following = newest, following.div_(length), previous
        operator.multiply(newest, following)
        products += 1
        following.sub_(previous, alpha=coupling)
        diagonal = float(subtract(newest, following, backend))


def _noise(operator: Operator, top: Tensor, backend: Backend, key: Tensor) -> float:
    """How far products are from linear. Half precision and finite differences are, a little."""
    rows = top.new_empty(3, len(top))
    backend.fill_probes(rows[:1], key, _LAST_PROBE)
    rows[0] /= rows[0].norm()
    rows[1], rows[2] = top, top + rows[0]
    operator.multiply(rows, rows)
    return 2 * float((rows[2] - rows[1] - rows[0]).double().norm())
