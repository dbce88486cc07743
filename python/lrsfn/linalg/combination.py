"""A vector held as a combination of a block's rows, so that forming it can fuse with its use."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from lrsfn_kernels.backends.interface import Backend
from lrsfn_kernels.blocks import small_tensor


@functools.cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """A small tensor that is made once, and must not be changed."""
    return small_tensor(values, device)


@functools.lru_cache
def _no_rows(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, length, dtype=dtype, device=device)


def norm(vector: Tensor, backend: Backend) -> Tensor:
    """In float64, and the same at any thread count."""
    row = vector[None]
    return backend.project(row, row)[0, 0].sqrt_()


@dataclass
class Combination:
    """scale ⊙ (coefficients[:-1] · block + coefficients[-1] · vector)"""

    block: Tensor
    coefficients: Tensor
    vector: Tensor
    scale: Tensor | None = None
    # A bound on the elements, from a maker that knows one without a pass over the block.
    bound: Tensor | None = None

    @classmethod
    def of(cls, vector: Tensor, bound: Tensor | None = None) -> "Combination":
        return cls(
            _no_rows(vector.numel(), vector.dtype, vector.device),
            constant((1.0,), vector.device),
            vector,
            None,
            bound,
        )

    def dense(self, backend: Backend, out: Tensor | None = None) -> Tensor:
        """It is `vector` itself if there is nothing to combine, or else `out` if that is given."""
        if self.scale is None and self.coefficients is constant((1.0,), self.vector.device):
            return self.vector
        out = torch.empty_like(self.vector) if out is None else out
        overwrite = constant((0.0, 1.0), out.device)[None]
        self.add_to([out], overwrite, backend)
        return out

    def reach(self, backend: Backend) -> Tensor:
        """A bound on the magnitude of every element; not finite if one of them is not."""
        if self.bound is not None:
            return self.bound
        return norm(self.dense(backend), backend)

    def add_to(
        self, targets: list[Tensor], rates: Tensor, backend: Backend, enabled: Tensor | None = None
    ) -> None:
        backend.update(
            targets, rates, self.block, self.coefficients, self.vector, self.scale, enabled
        )
