"""Hooks that replace the graph behind a node's gradients, where torch's is wrong or slow."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

Gradients = tuple[Any, ...]


def plain_weight_norm(inputs: Gradients, outputs: Gradients, v: Tensor, g: Tensor, dim: int) -> Any:
    """torch's fused weight_norm treats the saved norms as constants in its second derivative."""
    others = [axis for axis in range(v.ndim) if axis != dim % v.ndim]

    def total(tensor: Tensor) -> Tensor:
        return tensor.sum(others, keepdim=True) if others else tensor

    inverse = total(v * v).rsqrt()
    along = total(outputs[0] * v) * inverse
    slopes = g.view_as(inverse) * inverse * (outputs[0] - v * (along * inverse)), along.view_as(g)
    return tuple(None if old is None else new for old, new in zip(inputs, slopes, strict=True))


def plain_convolution(inputs: Gradients, outputs: Gradients) -> Gradients | None:
    """torch's second derivative swaps batch and channels, and loops over groups."""
    nodes = [slope.grad_fn for slope in inputs if slope is not None]
    if not nodes or type(nodes[0]).__name__ != "ConvolutionBackwardBackward0":
        return None
    names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    settings = [getattr(nodes[0], f"_saved_{name}") for name in names]
    known = [None if slope is None else slope.detach() for slope in inputs[:2]]
    delta = outputs[0]
    slopes = _ConvolutionSlopes.apply(
        delta, nodes[0]._saved_input, nodes[0]._saved_weight, settings, known
    )
    return *slopes, None if inputs[2] is None else delta.sum([0, *range(2, delta.ndim)])


class _ConvolutionSlopes(Function):
    """The gradients of a convolution's input and weight, which are `known` already."""

    @staticmethod
    def forward(ctx: Any, delta: Tensor, x: Tensor, w: Tensor, settings: Any, known: Any) -> Any:
        ctx.save_for_backward(delta, x, w)
        ctx.set_materialize_grads(False)
        ctx.settings = settings
        return tuple(known)

    @staticmethod
    def backward(ctx: Any, x_dot: Tensor | None, w_dot: Tensor | None) -> Any:
        delta, x, w = ctx.saved_tensors
        forward, backward = torch.ops.aten.convolution, torch.ops.aten.convolution_backward
        parts, to_x, to_w = [], None, None
        if x_dot is not None:
            parts.append(forward(x_dot, w, None, *ctx.settings))
            if ctx.needs_input_grad[2]:
                to_w = backward(delta, x_dot, w, None, *ctx.settings, [False, True, False])[1]
        if w_dot is not None:
            parts.append(forward(x, w_dot, None, *ctx.settings))
            if ctx.needs_input_grad[1]:
                to_x = backward(delta, x, w_dot, None, *ctx.settings, [True, False, False])[0]
        return sum(parts[1:], parts[0]) if parts else None, to_x, to_w, None, None
