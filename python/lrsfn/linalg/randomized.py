"""The dominant eigenpairs of a symmetric operator."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lrsfn.arguments import POSITIVE, integer, one_of
from lrsfn.curvature import DenseOperator, HessianOperator, Operator
from lrsfn.linalg.block_lanczos import NOT_FINITE, basis_rows
from lrsfn.linalg.dominant import DEFAULT_TOLERANCE, dominant_pairs, first_width
from lrsfn.linalg.sketch import decompose, decompose_whole, sample_range
from lrsfn_kernels.backends.interface import MAX_RANK, Backend
from lrsfn_kernels.block_qr import condition, orthonormalize_rows
from lrsfn_kernels.blocks import empty_block, probe_key, small_tensor
from lrsfn_kernels.dispatch import get_backend


@dataclass(frozen=True)
class Eigenpairs:
    eigenvalues: Tensor  # (rank,), by falling magnitude
    eigenvectors: Tensor  # (d, rank), orthonormal
    residual_norms: Tensor | None  # (rank,), each ‖Hu − λu‖, if asked for
    hessian_products: int

    def __iter__(self) -> Iterator[Tensor]:
        """Unpacks as `torch.linalg.eigh`'s result does."""
        return iter((self.eigenvalues, self.eigenvectors))


@torch.no_grad()
def randomized_eigh(
    matrix: HessianOperator | Operator | Tensor,
    rank: int,
    *,
    oversampling: int = 10,
    power_iterations: int | None = None,
    tolerance: float | None = None,
    residuals: bool = False,
    seed: int | None = None,
    backend: str = "auto",
) -> Eigenpairs:
    """The `rank` eigenpairs of largest magnitude of a Hessian or a dense symmetric matrix.

    By default each eigenvalue is right to 1%, or to the rounding of the largest. Block Lanczos runs
    until each ‖Hu − λu‖ ≤ tolerance |λ|, and a random vector then shows that no larger eigenvalue
    was left out. That takes a few products per pair, up to 100 more, and a basis of about
    4 rank + 48 rows. A rank above d is clamped.

    Given `power_iterations` q and no `tolerance`, this is the optimizers' plain sketch, which is
    rough where the spectrum is flat. For k = rank + oversampling random rows Ω, Q spans Ω H^(q+1)
    and the pairs come from Q H Qᵀ, in (q + 2) k products.

    The `residuals` cost `rank` products more.
    """
    operator = _as_operator(matrix)
    integer(1).check("rank", rank)
    rank = min(rank, operator.dimension)
    integer(1, MAX_RANK).check("rank", rank)
    integer(0).check("oversampling", oversampling)
    (integer(0) | one_of(None)).check("power_iterations", power_iterations)
    (integer() | one_of(None)).check("seed", seed)
    (POSITIVE | one_of(None)).check("tolerance", tolerance)
    device = operator.device
    kernels = get_backend(backend, device)
    key = probe_key(torch.initial_seed() if seed is None else seed, 0, device)

    # Any other operator's owner may be relying on its coordinates.
    compact = isinstance(matrix, HessianOperator)
    if power_iterations is not None and tolerance is None:
        operator.expect((power_iterations + 2) * (rank + oversampling), compact)
        width = min(rank + oversampling, operator.size, MAX_RANK)
        values, rows, products = _sketch(operator, width, power_iterations, kernels, key)
    else:
        operator.expect(basis_rows(rank, first_width(rank), operator.size), compact)
        tolerance = tolerance or DEFAULT_TOLERANCE
        values, rows, products = dominant_pairs(operator, rank, tolerance, kernels, key)
    rows, values = rows[:rank], values[:rank].to(operator.dtype)
    norms = None
    if residuals:
        norms = _residual_norms(operator, rows, values)
        products += len(rows)
        norms = torch.nn.functional.pad(norms, (0, rank - len(rows)))
    found = kernels.row_peaks(rows) > 0
    vectors = _fill_null_space(operator.coordinates.lift(rows), found, rank, kernels, key)
    values = torch.nn.functional.pad(values, (0, rank - len(rows)))
    return Eigenpairs(values, vectors.T, norms, products)


def _sketch(
    operator: Operator, width: int, power_iterations: int, backend: Backend, key: Tensor
) -> tuple[Tensor, Tensor, int]:
    """Eigenvalues, eigenvectors as rows (zero where the range ran out), and the products spent."""
    block = empty_block(width, operator.size, operator.dtype, operator.device)
    unused_damping = small_tensor([1.0, 0.0, 0.0], operator.device)
    if width == operator.size:
        spectrum, products = decompose_whole(operator, block, backend, unused_damping), width
    else:
        sample_range(operator, block, backend, key)
        for _ in range(power_iterations):
            condition(block, backend)
            operator.multiply(block, block)
        spectrum = decompose(operator, block, backend, unused_damping)
        products = (power_iterations + 2) * width
    if not spectrum.eigenvalues.isfinite().all():
        raise ValueError(NOT_FINITE)
    backend.transform(block, spectrum.rotation, torch.ones_like(spectrum.eigenvalues))
    return spectrum.eigenvalues, block, products


def _as_operator(matrix: HessianOperator | Operator | Tensor) -> Operator:
    if isinstance(matrix, Operator):
        return matrix
    if isinstance(matrix, HessianOperator):
        return matrix.operator
    if not isinstance(matrix, Tensor):
        raise TypeError(f"matrix is a {type(matrix).__name__}; pass a HessianOperator or a tensor")
    operator = DenseOperator(matrix)
    # Two products find an asymmetry far sooner than comparing with the transpose would.
    probe = torch.arange(len(matrix), dtype=operator.dtype, device=matrix.device).square().sin()
    left, right = probe @ operator.matrix, operator.matrix @ probe
    if (left - right).norm() > torch.finfo(matrix.dtype).eps ** 0.5 * left.norm():
        raise ValueError("matrix is not symmetric; pass (matrix + matrix.T) / 2 if that is meant")
    return operator


def _residual_norms(operator: Operator, rows: Tensor, values: Tensor) -> Tensor:
    chunk, norms = operator.chunk_rows(len(rows)), []
    for vectors, scales in zip(rows.split(chunk), values.split(chunk), strict=True):
        products = vectors.new_empty(vectors.shape)
        operator.multiply(vectors, products)
        norms.append(products.addcmul_(vectors, scales[:, None], value=-1).norm(dim=1))
    return torch.cat(norms)


def _fill_null_space(
    rows: Tensor, found: Tensor, rank: int, backend: Backend, key: Tensor
) -> Tensor:
    """If the range ran out before `rank`, any vectors orthogonal to it have eigenvalue zero."""
    missing = torch.nn.functional.pad(~found, (0, rank - len(rows)), value=True)
    if not missing.any():
        return rows
    rows = torch.nn.functional.pad(rows, (0, 0, 0, rank - len(rows)))
    extra = rows[missing]
    backend.fill_probes(extra, key, MAX_RANK)
    for _ in range(2):
        extra -= (backend.project(rows, extra) @ rows.double()).to(rows.dtype)
        orthonormalize_rows(extra, backend)
    rows[missing] = extra
    return rows
