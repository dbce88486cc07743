"""Symmetric operators that act on the rows of a block."""

import torch
from torch import Tensor

from lrsfn.curvature.coordinates import Coordinates
from lrsfn_kernels.backends.interface import Backend, arithmetic_dtype
from lrsfn_kernels.blocks import empty_block


class Operator:
    """A symmetric matrix of `size` rows, standing for one of `dimension` rows."""

    def __init__(self, coordinates: Coordinates, dtype: torch.dtype, device: torch.device) -> None:
        self.coordinates, self.dtype, self.device = coordinates, dtype, device
        self.size, self.dimension = coordinates.size, coordinates.dimension

    def chunk_rows(self, rank: int) -> int:
        """How many of `rank` rows are worth multiplying at once."""
        return rank

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        """out[i] = H rows[i], for (k, size) tensors. `out` may be `rows` itself."""
        raise NotImplementedError

    def compress(self, block: Tensor, backend: Backend) -> Tensor:
        """Q H Qᵀ for Q = `block`, in float64. Only the lower triangle is meant to be read."""
        rank = len(block)
        chunk = self.chunk_rows(rank)
        if block.numel() > _SMALL_BLOCK:
            chunk = min(chunk, max(rank // 4, 1))
        scratch = empty_block(chunk, self.size, self.dtype, self.device)
        compressed = block.new_zeros(rank, rank, dtype=torch.float64)
        for start in range(0, rank, chunk):
            rows = block[start : start + chunk]
            stop, products = start + len(rows), scratch[: len(rows)]
            self.multiply(rows, products)
            compressed[start:stop, :stop] = backend.project(block[:stop], products)
        return compressed


# Scratch is held to a quarter of the block, unless the block is too small to matter.
_SMALL_BLOCK = 1 << 22


class DenseOperator(Operator):
    """A symmetric matrix held as a tensor."""

    def __init__(self, matrix: Tensor) -> None:
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.is_floating_point():
            raise ValueError(
                f"the matrix is {matrix.dtype} of shape {tuple(matrix.shape)}; "
                "it must be square, real and floating-point"
            )
        super().__init__(Coordinates(len(matrix)), arithmetic_dtype(matrix.dtype), matrix.device)
        self.matrix = matrix.detach().to(self.dtype)

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        with torch.autocast(self.device.type, enabled=False):
            out.copy_(rows.to(self.dtype) @ self.matrix)
