"""The two passes of a randomized eigendecomposition, in one block."""

from functools import partial

import torch
from torch import Tensor

from lrsfn.curvature import Operator
from lrsfn_kernels.backends.interface import Backend, Spectrum
from lrsfn_kernels.block_qr import condition, orthonormalize_rows
from lrsfn_kernels.blocks import small_tensor

_FIRST_ADAPTIVE_ROWS = 4


def sample_range(
    operator: Operator, rows: Tensor, backend: Backend, key: Tensor, first_probe: int = 0
) -> None:
    """rows ← H Ω. Probes are made a few at a time, and used while still in the cache."""
    for chunk in rows.split(operator.chunk_rows(len(rows))):
        operator.sample(chunk, partial(backend.fill_probes, chunk, key, first_probe))
        first_probe += len(chunk)


def sample_range_to_tolerance(
    operator: Operator, block: Tensor, backend: Backend, key: Tensor, tolerance: float
) -> int:
    """Fill rows of `block` until their span Q has ‖H − QᵀQH‖ ≤ tolerance ‖H‖; return how many.

    Each new batch of products first estimates that Frobenius error and then joins the span, so
    none is wasted.
    """
    filled = min(_FIRST_ADAPTIVE_ROWS, len(block))
    sample_range(operator, block[:filled], backend, key)
    subtract = small_tensor([[1.0, -1.0]], block.device)
    while filled < len(block):
        basis, fresh = block[:filled], block[filled : filled + max(filled // 4, 4)]
        sample_range(operator, fresh, backend, key, filled)
        filled += len(fresh)
        whole = backend.project(fresh, fresh).trace()
        if not (whole.isfinite() & basis.sum().isfinite()):
            break
        orthonormalize_rows(basis, backend)
        overlaps = torch.nn.functional.pad(backend.project(basis, fresh), (0, 1))
        for row, coefficients in zip(fresh, overlaps, strict=True):
            backend.update([row], subtract, basis, coefficients, basis[0], None, None)
        if backend.project(fresh, fresh).trace() <= tolerance**2 * whole:
            break
    return filled


def decompose(operator: Operator, block: Tensor, backend: Backend, rule: Tensor) -> Spectrum:
    """Turn the sampled range in `block` into a basis Q, and solve the eigenproblem of Q H Qᵀ."""
    gram = condition(block, backend)
    return backend.spectrum(gram, operator.compress(block, backend), rule, False)


def decompose_whole(operator: Operator, block: Tensor, backend: Backend, rule: Tensor) -> Spectrum:
    """For a square `block`: the identity is a basis, so one pass finds every eigenpair."""
    block.zero_().diagonal().fill_(1)
    gram = torch.eye(len(block), dtype=torch.float64, device=block.device)
    complete = operator.size == operator.dimension
    return backend.spectrum(gram, operator.compress(block, backend), rule, complete)
