"""Products of a tangent with a constant matrix."""

import functools

import torch
from torch import Tensor

from lrsfn.curvature import costs
from lrsfn.curvature.traced.elementwise import Factor, combine
from lrsfn.curvature.traced.nodes import Constant, Node


class MatMul(Node):
    """`operand @ matrix`, or `matrix @ operand` if `left`. The result is row-major."""

    def __init__(self, operand: Node, matrix: Tensor, left: bool) -> None:
        rows, columns = operand.shape
        shape = (len(matrix), columns) if left else (rows, matrix.shape[1])
        super().__init__([operand], shape, operand.dtype)
        self.matrix, self.left, self._dense = matrix, left, _dense(matrix)
        self.work, self.weights = self.size * (rows if left else columns), matrix.numel()

    def elementwise(self) -> Node:
        """The same as a `Combine`, which can fold into its neighbours. For outer products only."""
        return combine([(self.operands[0], Factor(1.0, Constant(self.matrix)))], self.shape)

    def run(self, value: Tensor) -> Tensor:
        count, rows, inner = value.shape
        matrix = self._dense
        if self.left:
            if count > 1 and value.stride(1) == 1 and inner < len(matrix):
                # The constant is the larger factor: read it once, for all directions side by side.
                wide = _product(matrix, value.mT.reshape(count * inner, rows).T)
                return wide.view(len(matrix), count, inner).transpose(0, 1)
            if not _suits_onednn(matrix, len(matrix), rows, inner):
                return torch.bmm(matrix.expand(count, -1, -1), value)
            results = [_product(matrix, one) for one in value]
            return torch.stack(results) if count > 1 else results[0][None]
        # Stacking directions copies any operand but a row-major one, which a wide matrix repays.
        if value.is_contiguous() or matrix.shape[1] >= 128:
            return _product(value.reshape(count * rows, inner), matrix).view(count, *self.shape)
        return torch.bmm(value, matrix.expand(count, -1, -1))


def matmul(operand: Node, matrix: Tensor, left: bool = False) -> Node:
    return MatMul(operand, matrix.to(operand.dtype), left)


def _dense(matrix: Tensor) -> Tensor:
    return matrix if matrix.T.is_contiguous() else matrix.contiguous()


@functools.cache
def _has_onednn() -> bool:
    capability = torch.backends.cpu.get_cpu_capability()
    return torch.backends.mkldnn.is_available() and capability == "AVX512"


def _suits_onednn(like: Tensor, rows: int, inner: int, columns: int) -> bool:
    large = rows * inner * columns >= costs.SMALLEST_ONEDNN and min(inner, columns) >= 16
    return large and like.is_cpu and like.dtype == torch.float32 and _has_onednn()


def _product(left: Tensor, right: Tensor) -> Tensor:
    if _suits_onednn(left, len(left), *right.shape):
        return torch.ops.mkldnn._linear_pointwise(left, _dense(right).T, None, "none", [], "")
    return torch.mm(left, right)
