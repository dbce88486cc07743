"""Operators that adapt another."""

import torch
from torch import Tensor

from lrsfn.curvature import Operator
from lrsfn_kernels.backends.interface import Backend


class ScaledOperator(Operator):
    """D H D for D = diag(scale): the Hessian in z, where w = D z. H must be in flat coordinates."""

    def __init__(self, operator: Operator, scale: Tensor) -> None:
        super().__init__(operator.coordinates, operator.dtype, operator.device)
        self._operator, self._scale = operator, scale

    def chunk_rows(self, rank: int) -> int:
        return self._operator.chunk_rows(rank)

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        torch.mul(rows, self._scale, out=out)
        self._operator.multiply(out, out)
        out *= self._scale


class KeptProducts(Operator):
    """Keeps the H Q of a sketch's second pass, which is otherwise reduced and thrown away."""

    def __init__(self, operator: Operator) -> None:
        super().__init__(operator.coordinates, operator.dtype, operator.device)
        self._operator = operator

    def chunk_rows(self, rank: int) -> int:
        return self._operator.chunk_rows(rank)

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        self._operator.multiply(rows, out)

    def compress(self, block: Tensor, backend: Backend) -> Tensor:
        self.products = block.new_empty(block.shape)
        self.multiply(block, self.products)
        return backend.project(block, self.products)
