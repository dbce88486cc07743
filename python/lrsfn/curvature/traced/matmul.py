"""Products of a tangent with a constant matrix."""

import math

import torch
from torch import Tensor

from lrsfn.curvature.traced import onednn
from lrsfn.curvature.traced.elementwise import Factor, combine
from lrsfn.curvature.traced.nodes import Constant, Node


class MatMul(Node):
    """`operand @ matrix`, or `matrix @ operand` if `left`.

    Either way, each direction is (free, inner) and meets a constant (inner, new). Wherever the
    strides allow, all directions are stacked into one product.
    """

    def __init__(self, operand: Node, matrix: Tensor, left: bool) -> None:
        rows, columns = operand.shape
        shape = (len(matrix), columns) if left else (rows, matrix.shape[1])
        super().__init__([operand], shape, operand.dtype)
        self.matrix, self.left = matrix, left
        self._constant = _dense(matrix.T if left else matrix)
        if self._constant.shape[1] < 8:
            # BLAS treats a few contiguous columns as fast matrix-vector products.
            self._constant = self._constant.T.contiguous().T
        # Each program's copy of this node shares it.
        self._layouts = Constant(self._constant)
        self.sides = columns if left else rows, *self._constant.shape
        self.work, self.weights = math.prod(self.sides), matrix.numel()

    def elementwise(self) -> Node:
        """The same as a `Combine`, which can fold into its neighbours. For outer products only."""
        return combine([(self.operands[0], Factor(1.0, Constant(self.matrix)))], self.shape)

    def run(self, value: Tensor) -> Tensor:
        """The result is row-major, as autograd's is, unless it is far cheaper to transpose."""
        free, inner, new = self.sides
        value = value.mT if self.left else value
        count, by_rows = len(value), value.stride(2) == 1
        thin = by_rows and min(free, new) < 32 <= inner
        if not self.left and (by_rows or 2 * new > inner and new >= 64):
            result = self._rows(value, by_rows and value.stride(1) > value.stride(0))
        elif onednn.suits(value, new, inner, free) and not thin and (self.left or 2 * new <= inner):
            transposed = self._transposed
            each = [_product(transposed, one.T) for one in value]
            result = (torch.stack(each) if count > 1 else each[0][None]).mT
        elif thin or self.left and new >= 64 and onednn.suits(value, new, inner, count * free):
            # One direction alone would make too small a product.
            stacked = value.flatten(0, 1).T if by_rows else _side_by_side(value)
            result = self._columns(stacked, count)
        elif self.left:
            result = torch.bmm(self._constant.T.expand(count, -1, -1), value.mT).mT
        else:
            result = torch.bmm(value, self._constant.expand(count, -1, -1))
        return result.mT if self.left else result

    def run_samples_last(self, value: Tensor) -> Tensor:
        """For activations stored (width, directions, samples), where the longest side is samples.

        In this layout every product of a narrow network is one row-major matrix product.
        """
        free, inner, new = self.sides
        value = value.mT if self.left else value
        if free > max(inner, new):
            result = self._columns(_side_by_side(value), len(value))
        else:
            result = self._rows(value, True)
        return result.mT if self.left else result

    def _rows(self, value: Tensor, interleaved: bool) -> Tensor:
        value = value.transpose(0, 1) if interleaved else value
        first, second, inner = value.shape
        result = _product(value.reshape(first * second, inner), self._constant)
        result = result.view(first, second, self.sides[2])
        return result.transpose(0, 1) if interleaved else result

    def _columns(self, stacked: Tensor, count: int) -> Tensor:
        free, _, new = self.sides
        return _product(self._transposed, stacked).view(new, count, free).permute(1, 2, 0)

    @property
    def _transposed(self) -> Tensor:
        return self._layouts.laid_out((1, 0)).T


def matmul(operand: Node, matrix: Tensor, left: bool = False) -> Node:
    return MatMul(operand, matrix.to(operand.dtype), left)


def _side_by_side(value: Tensor) -> Tensor:
    return value.permute(2, 0, 1).flatten(1)


def _dense(matrix: Tensor) -> Tensor:
    return matrix if matrix.T.is_contiguous() else matrix.contiguous()


def _product(left: Tensor, right: Tensor) -> Tensor:
    if onednn.suits(left, len(left), *right.shape):
        return torch.ops.mkldnn._linear_pointwise(left, _dense(right).T, None, "none", [], "")
    return torch.mm(left, right)
