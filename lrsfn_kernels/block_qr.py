"""Block QR through the Gram matrix, in place, on any backend."""

import math

import torch
from torch import Tensor

from lrsfn_kernels.backends.interface import NULL_DIRECTION, Backend, arithmetic_dtype

_KEEP_ALL = -1.0
# Squared lengths that a Gram matrix tells from its own rounding, by the type of its products.
_GRAM_RESOLUTION = {torch.float32: 1e-6, torch.float64: 1e-14}
# The length, in units in the last place, below which a combination of unit rows counts as zero.
_RANK_TOLERANCE = {torch.bfloat16: 1.0, torch.float32: 4.0}


def _powers_of_two_below(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Each float64 value without its mantissa, kept within the normal range of `dtype`."""
    tiny = torch.finfo(dtype).tiny
    return (values.clamp(tiny, 1 / tiny).view(torch.int64) & (0x7FF << 52)).view(torch.float64)


def _is_orthonormal(gram: Tensor, tolerance: float) -> bool:
    """Whether a round can be skipped. Asking a device would mean waiting, so there it cannot."""
    if gram.device.type != "cpu":
        return False
    return gram.dist(gram.diagonal().sign().diag(), torch.inf).item() <= tolerance


def condition(block: Tensor, backend: Backend, reveal_rank: bool = False) -> Tensor:
    """Make the rows of `block` nearly orthonormal in place, and return their Gram matrix.

    A sketch needs no more, as `Backend.spectrum` folds the Gram matrix in. With `reveal_rank`,
    directions at the level of rounding become zero rows, and a CPU block that is not finite is
    refused untouched.
    """
    arithmetic = arithmetic_dtype(block.dtype)
    wide = block.dtype == torch.float32 and backend.has_fast_float64(block.device)
    ones = block.new_ones(len(block), dtype=torch.float64)
    scales = ones if wide else _powers_of_two_below(1 / backend.row_peaks(block), arithmetic)
    gram = backend.gram(block, scales, wide)
    if reveal_rank and block.device.type == "cpu" and not math.isfinite(gram.trace()):
        raise ValueError("block holds NaN or infinity; pass finite values")

    # Each row is accurate relative to its own length, so rank is judged on unit rows.
    to_unit = gram.diagonal().rsqrt().nan_to_num_(posinf=0.0)
    gram = gram * to_unit * to_unit[:, None]
    if wide:
        scales = _powers_of_two_below(to_unit, arithmetic)
        to_unit = to_unit / scales

    if wide or block.dtype == torch.bfloat16:
        # The Gram matrix is finer than the block, so one round sees all there is.
        ulp = torch.finfo(block.dtype).eps
        cutoff = (_RANK_TOLERANCE[block.dtype] * ulp) ** 2 if reveal_rank else _KEEP_ALL
        whitener = backend.whiten(gram, (ulp / 2) ** 2, cutoff)
        return backend.transform(block, whitener * to_unit, scales)

    resolution = _GRAM_RESOLUTION[arithmetic]
    gram = backend.transform(block, backend.whiten(gram, resolution, _KEEP_ALL) * to_unit, scales)
    if not reveal_rank and _is_orthonormal(gram, 0.5 / len(block)):
        return gram
    cutoff = resolution if reveal_rank else _KEEP_ALL
    return backend.transform(block, backend.whiten(gram, resolution, cutoff), ones)


def orthonormalize_rows(block: Tensor, backend: Backend) -> None:
    """Orthonormal rows that span the numerical range of `block`, then zero rows, in place."""
    gram = condition(block, backend, reveal_rank=True)
    if not _is_orthonormal(gram, 4 * torch.finfo(block.dtype).eps):
        whitener = backend.whiten(gram, NULL_DIRECTION, NULL_DIRECTION)
        backend.transform(block, whitener, gram.new_ones(len(gram)))
