"""The dominant eigenpairs of a symmetric operator."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lrsfn.arguments import POSITIVE, integer, one_of
from lrsfn.curvature import DenseOperator, HessianOperator, Operator
from lrsfn.linalg import block_lanczos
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
    power_iterations: int = 0,
    tolerance: float | None = None,
    residuals: bool = False,
    seed: int | None = None,
    backend: str = "auto",
) -> Eigenpairs:
    """The `rank` eigenpairs of largest magnitude of a Hessian or a dense symmetric matrix.

    With k = rank + oversampling random rows Ω and q power iterations, Q spans Ω H^(q+1) and the
    pairs come from Q H Qᵀ. That costs (q + 2) k products, and `rank` more for the residuals.
    A rank above d is clamped.

    With a `tolerance`, block Lanczos runs instead, until each ‖Hu − λu‖ ≤ tolerance |λ|. That takes
    a few products per pair and a basis of 4 rank + 48 rows. Like any Krylov method it may find
    too few copies of an eigenvalue that is repeated exactly (more than 4 times).
    """
    operator = _as_operator(matrix)
    integer(1).check("rank", rank)
    rank = min(rank, operator.dimension)
    integer(1, MAX_RANK).check("rank", rank)
    integer(0).check("oversampling", oversampling)
    integer(0).check("power_iterations", power_iterations)
    (integer() | one_of(None)).check("seed", seed)
    (POSITIVE | one_of(None)).check("tolerance", tolerance)
    device = operator.device
    kernels = get_backend(backend, device)
    key = probe_key(torch.initial_seed() if seed is None else seed, 0, device)

    expected = (power_iterations + 2) * (rank + oversampling)
    if tolerance is not None:
        expected = block_lanczos.basis_rows(rank)
    # Any other operator's owner may be relying on its coordinates.
    operator.expect(expected, compact=isinstance(matrix, HessianOperator))
    width = min(rank + oversampling, operator.size, MAX_RANK)
    if tolerance is not None:
        integer(1, block_lanczos.MAX_CONVERGED_RANK).check("with a tolerance, rank", rank)
        width = min(block_lanczos.basis_rows(rank), operator.size)
    block = empty_block(width, operator.size, operator.dtype, device)
    unused_damping = small_tensor([1.0, 0.0, 0.0], device)
    if width == operator.size:
        spectrum, products = decompose_whole(operator, block, kernels, unused_damping), width
    elif tolerance is not None:
        spectrum, products = block_lanczos.converge(
            operator, block, rank, tolerance, kernels, key, unused_damping
        )
        block = block[: len(spectrum.rotation)]
    else:
        sample_range(operator, block, kernels, key)
        for _ in range(power_iterations):
            condition(block, kernels)
            operator.multiply(block, block)
        spectrum = decompose(operator, block, kernels, unused_damping)
        products = (power_iterations + 2) * width
    if not spectrum.eigenvalues.isfinite().all():
        raise ValueError("the matrix's products are not finite; check the loss and the weights")

    kernels.transform(block, spectrum.rotation, torch.ones_like(spectrum.eigenvalues))
    rows, values = block[:rank], spectrum.eigenvalues[:rank].to(operator.dtype)
    norms = None
    if residuals:
        norms = _residual_norms(operator, rows, values)
        products += len(rows)
        norms = torch.nn.functional.pad(norms, (0, rank - len(rows)))
    found = spectrum.rotation[:rank].any(1)
    vectors = _fill_null_space(operator.coordinates.lift(rows), found, rank, kernels, key)
    values = torch.nn.functional.pad(values, (0, rank - len(rows)))
    return Eigenpairs(values, vectors.T, norms, products)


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
