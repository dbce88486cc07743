"""Dominant eigenpairs to a tolerance, by block Lanczos with thick restarts.

Power iteration discards each block when it makes the next. Keeping them all reaches a given
accuracy in several times fewer products, for a basis a few times the rank.
"""

import torch
from torch import Tensor

from lrsfn.curvature import Operator
from lrsfn_kernels.backends.interface import MAX_RANK, Backend, Spectrum
from lrsfn_kernels.block_qr import orthonormalize_rows

# Wider blocks share more of each product's cost, but need more products.
WIDTH = 4
MAX_CONVERGED_RANK = MAX_RANK // 2
_MAX_RESTARTS = 100


def basis_rows(rank: int) -> int:
    return min(4 * rank + 12 * WIDTH, MAX_RANK)


def converge(
    operator: Operator,
    block: Tensor,
    rank: int,
    tolerance: float,
    backend: Backend,
    key: Tensor,
    rule: Tensor,
) -> tuple[Spectrum, int]:
    """Grow a basis in the first rows of `block` until `rank` pairs have ‖Hu − λu‖ ≤ tolerance |λ|.

    Returns its spectrum, and the products spent.
    """
    compressed = block.new_zeros(len(block), len(block), dtype=torch.float64)
    rounding = 4 * torch.finfo(block.dtype).eps
    block[:WIDTH] = 0
    _extend(block[:0], block[:WIDTH], backend, key, 0)
    # H maps the newest rows into the rows from `near` on, and what follows them.
    near, size, products = 0, WIDTH, 0
    while products < _MAX_RESTARTS * len(block):
        newest, fresh = slice(size - WIDTH, size), block[size : size + WIDTH]
        operator.multiply(block[newest], fresh)
        products += WIDTH
        compressed[newest, near:size] = _subtract(block[near:size], fresh, backend)
        remainder = backend.project(fresh, fresh)
        if not remainder.isfinite().all():
            raise ValueError("the matrix's products are not finite; check the loss and the weights")
        near = newest.start
        if size >= rank:
            values, vectors = torch.linalg.eigh(compressed[:size, :size])
            order = values.abs().argsort(descending=True)
            values, vectors = values[order], vectors.T[order]
            tails = vectors[:rank, newest]
            residuals = (tails @ remainder * tails).sum(1).abs().sqrt()
            if (residuals <= tolerance * values[:rank].abs() + rounding * values[0].abs()).all():
                ones, square = torch.ones_like(values), compressed[:size, :size].contiguous()
                # Each restart has cost the basis a little of its orthogonality.
                gram = backend.gram(block[:size], ones, False) if products > size else ones.diag()
                return backend.spectrum(gram, square, rule, False), products
        _extend(block[:size], fresh, backend, key, products)
        if size + 2 * WIDTH > len(block):
            backend.transform(block[:size], vectors.contiguous(), torch.ones_like(values))
            near, size = 0, (rank + size) // 2
            block[size : size + WIDTH] = fresh
            compressed.zero_().diagonal()[:size] = values[:size]
        size += WIDTH
    raise RuntimeError(
        f"the eigenpairs did not reach tolerance={tolerance} in {products} products; raise it"
    )


def _subtract(basis: Tensor, rows: Tensor, backend: Backend) -> Tensor:
    overlaps = backend.project(basis, rows)
    rows.addmm_(overlaps.to(rows.dtype), basis, alpha=-1)
    return overlaps


def _extend(basis: Tensor, rows: Tensor, backend: Backend, key: Tensor, first_probe: int) -> None:
    """Make `rows` orthonormal to `basis`. Where the Krylov space has run out, probes take over."""
    for attempt in range(4):
        orthonormalize_rows(rows, backend)
        spanned = int((backend.row_peaks(rows) > 0).sum())
        if spanned < WIDTH:
            backend.fill_probes(rows[spanned:], key, 4 * first_probe + attempt * WIDTH)
        lost = _subtract(basis, rows, backend).square().sum() if len(basis) else 0
        if spanned == WIDTH and lost < 0.5:
            break
    orthonormalize_rows(rows, backend)
