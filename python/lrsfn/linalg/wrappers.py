"""Operators that adapt another."""

from collections.abc import Callable

from torch import Tensor

from lrsfn.curvature import Operator
from lrsfn_kernels.backends.interface import Backend

RowMap = Callable[[Tensor], Tensor]


class CongruentOperator(Operator):
    """Tᵀ H T: the Hessian in z, where w = T z. H must be in flat coordinates."""

    def __init__(self, operator: Operator, forward: RowMap, transposed: RowMap) -> None:
        super().__init__(operator.coordinates, operator.dtype, operator.device)
        self._operator, self._forward, self._transposed = operator, forward, transposed

    def expect(self, products: int, compact: bool = False) -> None:
        self._operator.expect(products)

    def chunk_rows(self, rank: int) -> int:
        return self._operator.chunk_rows(rank)

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        self._operator.multiply(self._forward(rows), out)
        out.copy_(self._transposed(out))


class KeptProducts(Operator):
    """Keeps the H Q of a sketch's second pass, which is otherwise reduced and thrown away."""

    def __init__(self, operator: Operator) -> None:
        super().__init__(operator.coordinates, operator.dtype, operator.device)
        self._operator = operator

    def expect(self, products: int, compact: bool = False) -> None:
        self._operator.expect(products)

    def chunk_rows(self, rank: int) -> int:
        return self._operator.chunk_rows(rank)

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        self._operator.multiply(rows, out)

    def compress(self, block: Tensor, backend: Backend) -> Tensor:
        self.products = block.new_empty(block.shape)
        self.multiply(block, self.products)
        return backend.project(block, self.products)
