"""Symmetric operators that act on the rows of a block."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lrsfn.curvature import costs
from lrsfn.curvature.coordinates import Coordinates
from lrsfn.curvature.layout import Layout
from lrsfn.curvature.refusal import refuse
from lrsfn.curvature.replay import is_capturing
from lrsfn.curvature.sandbox import Jitter
from lrsfn.curvature.scratch import Scratch, scratch_rows
from lrsfn_kernels.backends.interface import Backend, arithmetic_dtype
from lrsfn_kernels.blocks import no_autocast

# The parameter sets off the CPU whose Hessian has had its one check for asymmetry.
_inspected: weakref.WeakSet[Layout] = weakref.WeakSet()
_RESCALE = 700


class Operator:
    """A symmetric matrix of `size` rows, standing for one of `dimension` rows."""

    def __init__(self, coordinates: Coordinates, dtype: torch.dtype, device: torch.device) -> None:
        self.coordinates, self.dtype, self.device = coordinates, dtype, device
        self.scratch = Scratch(dtype, device)

    @property
    def size(self) -> int:
        return self.coordinates.size

    @property
    def dimension(self) -> int:
        return self.coordinates.dimension

    def expect(self, products: int, compact: bool = False) -> None:
        """Prepare for so many products. With `compact`, this may change the coordinates."""

    def expect_series(self, products: int, compact: bool = False) -> None:
        """The same, for products that each depend on the last."""
        self.expect(costs.batched_equivalent(products, self.device, self.dtype), compact)

    def chunk_rows(self, rank: int) -> int:
        """How many of `rank` rows are worth multiplying at once."""
        return rank

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        """out[i] = H rows[i], for (k, size) tensors. `out` may be `rows` itself."""
        raise NotImplementedError

    def sample(self, rows: Tensor, draw: Callable[[], None]) -> None:
        """rows ← H Ω, where each call of `draw` writes the same Ω to `rows`."""
        draw()
        self.multiply(rows, rows)

    def compress(self, block: Tensor, backend: Backend) -> Tensor:
        """Q H Qᵀ for Q = `block`, in float64. Only the lower triangle is meant to be read."""
        rank = len(block)
        # Each group reads the block once more, so groups are as large as memory allows.
        group = scratch_rows(block, self.size)
        (scratch,) = self.scratch.blocks([(group, self.size)], keep=block.numel())
        compressed = block.new_zeros(rank, rank, dtype=torch.float64)
        for start in range(0, rank, group):
            rows = block[start : start + group]
            stop, products = start + len(rows), scratch[: len(rows)]
            self.multiply(rows, products)
            compressed[start:stop, :stop] = backend.project(block[:stop], products)
        self._inspect(compressed[:group, :group], block)
        return compressed

    def check_symmetry(self, square: Tensor, rows: Tensor) -> None:
        """For a caller that forms `square` = rows H rowsᵀ without `compress`."""
        self._inspect(square, rows)

    def _inspect(self, corner: Tensor, block: Tensor) -> None:
        """Sees the leading square of a compression, in which both triangles are computed."""


class Path(NamedTuple):
    """How a parameter's part of the products is computed, and why."""

    kind: str
    reason: str


class Hessian(Operator):
    """The operator of a differentiated loss. `paths` has an entry per parameter, or one for all."""

    def __init__(self, coordinates: Coordinates, layout: Layout, paths: list[Path]) -> None:
        super().__init__(coordinates, layout.dtype, layout.device)
        self.scratch, self._layout = layout.scratch, layout
        # Ranks whose products are averaged must decide alike how often to call the closure.
        self.over_ranks: Callable[[Tensor], Tensor] = torch.positive
        self.paths = paths * len(layout.params) if len(paths) == 1 else paths

    def _inspect(self, corner: Tensor, block: Tensor) -> None:
        """A wrong second derivative is seldom symmetric. Looking stalls a GPU, so there once."""
        if self.device.type != "cpu":
            if self._layout in _inspected or is_capturing():
                return
            _inspected.add(self._layout)
        skew = corner - corner.T
        if not skew.norm() > 0.05 * corner.norm():
            return
        # Rounding is asymmetric too, and is all there is to a vanishing Hessian. Unlike a wrong
        # formula, it changes with the operands' last digits, and underflow with their scale.
        rows = block[list(divmod(int(skew.abs().argmax()), len(skew)))].to(self.dtype)
        plain, shaken = torch.empty_like(rows), _RESCALE * rows
        self.expect(2 * len(rows))
        self.multiply(rows, plain)
        with Jitter():
            self.multiply(shaken, shaken)
        first, second = plain.double() @ rows.double().T, shaken.double() @ rows.double().T
        noise = (first - second / _RESCALE).norm()
        if (first - first.T).norm() > 30 * noise + 0.02 * first.norm():
            refuse(
                f"the Hessian is {float(skew.norm() / corner.norm()):.0%} asymmetric, so an "
                "operation in the loss has a wrong second derivative "
                "(torch.autograd.gradgradcheck finds it)"
            )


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
        with no_autocast(self.device):
            out.copy_(rows.to(self.dtype) @ self.matrix)
