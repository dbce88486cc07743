"""Any other linear operation of torch, applied to each direction."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lrsfn.curvature import costs
from lrsfn.curvature.traced.nodes import Constant, Node, Shape, in_order, memory_order

# These broadcast, so one call serves all directions.
BROADCASTING = {"hardtanh_backward", "masked_fill", "threshold_backward", "where"}
# These accept any strides and have a batching rule. Others are looped in their recorded layout.
BATCHING = {
    "_adaptive_avg_pool2d",
    "_adaptive_avg_pool2d_backward",
    "_log_softmax_backward_data",
    "_softmax_backward_data",
    "avg_pool2d",
    "avg_pool2d_backward",
    "bmm",
    "constant_pad_nd",
    "cumsum",
    "dot",
    "embedding_dense_backward",
    "flip",
    "gather",
    "index",
    "index_select",
    "max_pool2d_with_indices_backward",
    "mv",
    "native_batch_norm_backward",
    "native_layer_norm_backward",
    "roll",
}


def each_direction(function: Any, values: Sequence[Tensor], loop: bool) -> list[Tensor]:
    """The results of `function`, which returns a list, stacked over the directions."""
    count = len(values[0])
    if count == 1:
        return [result[None] for result in function(*[value[0] for value in values])]
    if not loop:
        return torch.func.vmap(function)(*values)
    stacks: list[Tensor] = []
    for index, row in enumerate(zip(*values, strict=True)):
        results = function(*row)
        stacks = stacks or [_empty_stack(result, count) for result in results]
        for stack, result in zip(stacks, results, strict=True):
            stack[index] = result
    return stacks


def _empty_stack(like: Tensor, count: int) -> Tensor:
    strides = torch.empty_like(like).stride()
    return like.new_empty_strided((count, *like.shape), (like.numel(), *strides))


class Call(Node):
    """`operation(*arguments)`, where arguments may be nodes, constants or lists of them.

    Its value is a list of the operation's results, without those that are None.
    """

    def __init__(
        self,
        operation: Any,
        arguments: Sequence[Any],
        keywords: dict[str, Any],
        size: int,
        strides: Sequence[Shape] = (),
    ) -> None:
        operands = [leaf for leaf in _leaves(arguments) if isinstance(leaf, Node)]
        super().__init__(operands, [size], operands[0].dtype)
        self.operation, self.name = operation, operation.overloadpacket.__name__
        self.arguments, self._keywords = arguments, keywords
        self._orders = [memory_order(stride) for stride in strides]
        self._recorded = self.operands
        self._present = [True] * len(operands)
        self._loop = max(size, operands[0].size) >= costs.LOOPED_ELEMENTS

    def rebuilt(self, operands: Sequence[Node | None]) -> Node:
        node: Any = super().rebuilt(operands)
        remaining = iter(operands)
        node._present = [present and next(remaining) is not None for present in self._present]
        return node

    def run(self, *values: Tensor) -> list[Tensor]:
        if not all(self._present):
            first, given = values[0], iter(values)
            values = tuple(
                next(given) if present else first.new_zeros(len(first), *n.shape, dtype=n.dtype)
                for n, present in zip(self._recorded, self._present, strict=True)
            )
        broadcasts, batches = self.name in BROADCASTING, self.name in BATCHING
        model = values[0] if broadcasts or (batches and values[0].ndim == 5) else None

        def call(*tangents: Tensor) -> list[Tensor]:
            result = self.operation(*_bind(self.arguments, iter(tangents), model), **self._keywords)
            return [result] if isinstance(result, Tensor) else [r for r in result if r is not None]

        if broadcasts:
            return call(*values)
        if not batches:
            values = tuple(
                in_order(value, (0, *[axis + 1 for axis in order]))
                for value, order in zip(values, self._orders, strict=True)
            )
        results = each_direction(call, values, not batches or (self._loop and values[0].is_cpu))
        # Later steps overwrite results, so none may be an operand or a broadcast in disguise.
        memory = {value.untyped_storage().data_ptr() for value in values}
        return [
            r.clone() if r.untyped_storage().data_ptr() in memory or 0 in r.stride() else r
            for r in results
        ]


def _leaves(arguments: Sequence[Any]) -> list[Any]:
    return [leaf for value in arguments for leaf in (value if type(value) is list else [value])]


def _bind(arguments: Sequence[Any], tangents: Any, model: Tensor | None) -> list[Any]:
    bound = []
    for value in arguments:
        if isinstance(value, Node):
            value = next(tangents)
        elif isinstance(value, Constant):
            value = value.tensor if model is None else value.like(model)
        elif type(value) is list:
            value = _bind(value, tangents, None)
        bound.append(value)
    return bound
