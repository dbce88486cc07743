"""Dominant eigenpairs to a tolerance, by block Lanczos with thick restarts.

Power iteration discards each block when it makes the next. Keeping them all reaches a given
accuracy in several times fewer products, for a basis a few times the rank.
"""

import torch
from torch import Tensor

from lrsfn.curvature import Operator
from lrsfn.linalg.dense import eigh_by_magnitude
from lrsfn_kernels.backends.interface import MAX_RANK, Backend
from lrsfn_kernels.block_qr import orthonormalize_rows
from lrsfn_kernels.blocks import empty_block

NOT_FINITE = "the matrix's products are not finite; check the loss and the weights"
_MAX_RESTARTS = 100
# Beyond so many numbers, a basis saves memory by restarting sooner.
_ROOMY_BASIS = 1 << 28
_ROTATED_COLUMNS = 4096


def basis_rows(rank: int, width: int, size: int) -> int:
    roomy = min(4 * rank + 12 * width, max(MAX_RANK, 2 * rank + 4 * width))
    return max(min(roomy, _ROOMY_BASIS // size), 3 * rank // 2 + 6 * width)


def converge(
    operator: Operator,
    rank: int,
    width: int,
    least: int,
    tolerance: float,
    backend: Backend,
    key: Tensor,
) -> tuple[Tensor, Tensor, int]:
    """Grow a basis by `width` rows at a time, until `rank` pairs have ‖Hu − λu‖ ≤ tolerance |λ|.

    Returns their eigenvalues, their eigenvectors as rows, and the products spent: `least` or more.
    """
    capacity = basis_rows(rank, width, operator.size)
    block = empty_block(capacity, operator.size, operator.dtype, operator.device)
    compressed = block.new_zeros(capacity, capacity, dtype=torch.float64)
    rounding = 4 * torch.finfo(block.dtype).eps
    block[:width] = 0
    _extend(block[:0], block[:width], backend, key, 0)
    # H maps the newest rows into the rows from `near` on, and what follows them.
    near, size, products, next_look = 0, width, 0, rank
    while products < least + _MAX_RESTARTS * capacity:
        newest, fresh = slice(size - width, size), block[size : size + width]
        operator.multiply(block[newest], fresh)
        products += width
        compressed[newest, near:size] = subtract(block[near:size], fresh, backend)
        remainder = _gram(fresh, backend)
        if not remainder.isfinite().all():
            raise ValueError(NOT_FINITE)
        if products <= 2 * width:
            operator.check_symmetry(compressed[newest, newest], block[newest])
        near, full = newest.start, size + 2 * width > capacity
        if (size >= next_look and products >= least) or full:
            # On a large basis a look costs more than a few products.
            next_look = size + size // 16
            values, vectors = eigh_by_magnitude(compressed[:size, :size])
            tails, sizes = vectors[:rank, newest], values[:rank].abs()
            residuals = (tails @ remainder * tails).sum(1).abs().sqrt()
            # A residual r moves the other eigenvalues by r² / |λ|, which the least must not notice.
            allowed = torch.minimum(tolerance * sizes, (tolerance * sizes * sizes[-1]).sqrt() / 2)
            if products >= least and (residuals <= allowed + rounding * sizes[0]).all():
                _rotate(block[:size], vectors, rank, backend)
                return values[:rank], _polished(block[:rank], backend), products
        _extend(block[:size], fresh, backend, key, products)
        if full:
            kept = (rank + size) // 2
            _rotate(block[:size], vectors, kept, backend)
            near, size, next_look = 0, kept, kept
            block[size : size + width] = fresh
            compressed.zero_().diagonal()[:size] = values[:size]
        size += width
    raise RuntimeError(
        f"the eigenpairs did not reach tolerance={tolerance} in {products} products; raise it"
    )


def subtract(basis: Tensor, rows: Tensor, backend: Backend) -> Tensor:
    """Take the orthonormal `basis` out of `rows`, and return how much of it each had."""
    overlaps = backend.project(basis, rows)
    rows.addmm_(overlaps.to(rows.dtype), basis, alpha=-1)
    return overlaps


def _gram(rows: Tensor, backend: Backend) -> Tensor:
    """Right even where the squares would leave the range of the rows' type."""
    exponents = backend.row_peaks(rows).frexp().exponent.clamp(-120, 120)
    scales = torch.exp2(-exponents.double())
    return backend.gram(rows, scales, False) / (scales * scales[:, None])


def _rotate(basis: Tensor, rotation: Tensor, count: int, backend: Backend) -> None:
    """The first `count` rows of `basis` become those of rotation @ basis."""
    if len(basis) <= MAX_RANK:
        backend.transform(basis, rotation.contiguous(), rotation.new_ones(len(basis)))
        return
    for columns in basis.split(_ROTATED_COLUMNS, 1):
        columns[:count] = rotation[:count] @ columns.double()


def _polished(rows: Tensor, backend: Backend) -> Tensor:
    """Each restart costs a little orthogonality, which one Newton step restores."""
    ones = rows.new_ones(len(rows), dtype=torch.float64)
    backend.transform(rows, (3 * ones.diag() - backend.gram(rows, ones, False)) / 2, ones)
    return rows


def _extend(basis: Tensor, rows: Tensor, backend: Backend, key: Tensor, first_probe: int) -> None:
    """Make `rows` orthonormal to `basis`. Where the Krylov space has run out, probes take over."""
    for attempt in range(4):
        orthonormalize_rows(rows, backend)
        spanned = int((backend.row_peaks(rows) > 0).sum())
        if spanned < len(rows):
            backend.fill_probes(rows[spanned:], key, 4 * first_probe + attempt * len(rows))
        lost = subtract(basis, rows, backend).square().sum() if len(basis) else 0
        if spanned == len(rows) and lost < 0.5:
            break
    orthonormalize_rows(rows, backend)
