"""Pieces that the one-program kernels share, for a float64 matrix padded to SIZE x SIZE."""

import triton
import triton.language as tl
from triton.language import tensor

from lrsfn_kernels.backends.triton_backend.tiles import locate


@triton.jit
def load_square(matrix: tensor, rank: tensor, SIZE: tl.constexpr) -> tensor:
    addresses, inside = locate(matrix, rank, tl.arange(0, SIZE), rank, tl.arange(0, SIZE), rank)
    return tl.load(addresses, inside, other=0.0)


@triton.jit
def load_symmetric(matrix: tensor, rank: tensor, SIZE: tl.constexpr) -> tensor:
    """The symmetric matrix of a lower triangle."""
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    later, earlier = tl.maximum(rows, columns), tl.minimum(rows, columns)
    return tl.load(matrix + later * rank + earlier, later < rank, other=0.0)


@triton.jit
def store_rows(matrix: tensor, values: tensor, places: tensor, rank: tensor) -> None:
    """Row i of `values` goes to row `places[i]` of the (rank, rank) matrix."""
    addresses, inside = locate(matrix, rank, places, rank, tl.arange(0, values.shape[1]), rank)
    tl.store(addresses, values, inside)


@triton.jit
def is_finite(values: tensor) -> tensor:
    return tl.max(tl.where(tl.abs(values) < float("inf"), 0, 1)) == 0
