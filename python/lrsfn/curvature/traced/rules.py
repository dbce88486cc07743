"""Which nodes stand for each of torch's operations.

A rule takes the operation's result, for its shape, and its arguments, in which tangents are nodes
and other tensors are constants. It returns None to leave the operation to a general `Call`. A
product is linear, so a constant that is added to a tangent is zero.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lrsfn.curvature.traced import views
from lrsfn.curvature.traced.convolution import Convolution
from lrsfn.curvature.traced.elementwise import ONE, Factor, combine, total
from lrsfn.curvature.traced.matmul import MatMul
from lrsfn.curvature.traced.nodes import Constant, Node, Untraceable

aten = torch.ops.aten
RULES: dict[Any, Callable[..., Any]] = {}
# The rules for these work out the result's shape themselves, and are given None for it.
SKIPPED = {aten.mm.default, aten.convolution.default, aten.convolution_backward.default}


def rule(*operations: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(operations, function))
        return function

    return register


@rule(aten.alias.default, aten.clone.default, aten.detach.default, aten._to_copy.default)
def _same(result: Tensor, node: Node, **options: Any) -> Node:
    return views.cast(node, result.dtype)


@rule(aten.copy.default)
def _copy(result: Tensor, target: Any, source: Any, non_blocking: bool = False) -> Node | None:
    if not isinstance(source, Node):
        return None
    return views.expand(views.cast(source, result.dtype), result.shape)


@rule(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default)
@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten._reshape_alias.default)
def _reshape(result: Tensor, node: Node, *sizes: Any) -> Node:
    return views.reshape(node, result.shape)


@rule(aten.expand.default)
def _expand(result: Tensor, node: Node, *sizes: Any, **options: Any) -> Node:
    return views.expand(node, result.shape)


@rule(aten.permute.default)
def _permute(result: Tensor, node: Node, order: Sequence[int]) -> Node:
    return views.permute(node, [axis % len(order) for axis in order])


@rule(aten.t.default, aten.transpose.int)
def _transpose(result: Tensor, node: Node, first: int = 0, second: int = -1) -> Node:
    order = list(range(len(node.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return views.permute(node, order)


@rule(aten.slice.Tensor)
def _slice(
    result: Tensor, node: Node, axis: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Node:
    first = slice(start, end).indices(node.shape[axis])[0]
    return views.narrow(node, axis % result.ndim, first, result.shape[axis], step)


@rule(aten.select.int)
def _select(result: Tensor, node: Node, axis: int, index: int) -> Node:
    line = views.narrow(node, axis % len(node.shape), index % node.shape[axis], 1)
    return views.reshape(line, result.shape)


@rule(aten.slice_backward.default)
def _pad_slice(
    result: Tensor, node: Node, sizes: Any, axis: int, start: int, end: int, step: int
) -> Node | None:
    if step != 1:
        return None
    if node.shape == result.shape:
        return node
    first = slice(start, end).indices(sizes[axis])[0]
    return views.Concatenate([node], axis % result.ndim, [first], sizes[axis])


@rule(aten.select_backward.default)
def _pad_selection(result: Tensor, node: Node, sizes: Any, axis: int, index: int) -> Node:
    axis %= result.ndim
    line = views.reshape(node, (*sizes[:axis], 1, *sizes[axis + 1 :]))
    return views.Concatenate([line], axis, [index % sizes[axis]], sizes[axis])


@rule(aten.cat.default, aten.stack.default)
def _concatenate(result: Tensor, parts: Sequence[Any], axis: int = 0) -> Node | None:
    axis %= result.ndim
    nodes, starts, start = [], [], 0
    for part in parts:
        size = part.size if isinstance(part, Node) else part.tensor.numel()
        shape = list(result.shape)
        shape[axis] = size * shape[axis] // max(result.numel(), 1)
        if size and isinstance(part, Node):
            nodes.append(views.cast(views.reshape(part, shape), result.dtype))
            starts.append(start)
        start += shape[axis]
    return views.Concatenate(nodes, axis, starts, start) if nodes else None


def _combination(result: Tensor, *terms: tuple[Any, Factor]) -> Node:
    tangents = [(views.cast(n, result.dtype), f) for n, f in terms if isinstance(n, Node)]
    return combine(tangents, result.shape)


def _factor(value: Any, like: Tensor, power: int = 1) -> Factor:
    if isinstance(value, Node):
        raise Untraceable("the product is not linear in its direction")
    if isinstance(value, Constant) and value.tensor.device != like.device:
        value = value.tensor.item()
    if not isinstance(value, Constant):
        return Factor(value if power == 1 else 1 / value if value else math.inf)

    def coefficient(tensor: Tensor) -> Constant:
        if 0 in tensor.stride():
            tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        tensor = tensor.to(torch.promote_types(tensor.dtype, like.dtype))
        return Constant((tensor if power == 1 else tensor.reciprocal()).to(like.dtype))

    return Factor(1.0, value.form((like.dtype, power), coefficient))


@rule(aten.add.Tensor, aten.add.Scalar)
def _add(result: Tensor, left: Any, right: Any, alpha: float = 1) -> Node:
    return _combination(result, (left, ONE), (right, Factor(alpha)))


@rule(aten.sub.Tensor, aten.sub.Scalar)
def _subtract(result: Tensor, left: Any, right: Any, alpha: float = 1) -> Node:
    return _add(result, left, right, -alpha)


@rule(aten.mul.Tensor, aten.mul.Scalar, aten.neg.default)
def _multiply(result: Tensor, left: Any, right: Any = -1) -> Node:
    node, factor = (left, right) if isinstance(left, Node) else (right, left)
    return _combination(result, (node, _factor(factor, result)))


@rule(aten.div.Tensor, aten.div.Scalar)
def _divide(result: Tensor, left: Any, right: Any) -> Node:
    return _combination(result, (left, _factor(right, result, -1)))


@rule(aten.native_dropout_backward.default)
def _dropout(result: Tensor, node: Node, mask: Constant, scale: float) -> Node:
    return _combination(result, (node, _factor(mask, result).times(Factor(scale))))


def _activation(operation: Any) -> None:
    """Masks such as ReLU's are not among these: a mask stops an infinity, and a zero does not."""

    @rule(operation)
    def slope(result: Tensor, node: Any, point: Any, *more: Any, **options: Any) -> Node | None:
        if not isinstance(point, Constant) or any(isinstance(v, Node | Constant) for v in more):
            return None

        def make(tensor: Tensor) -> Constant:
            return Constant(operation(torch.ones_like(tensor), tensor, *more, **options))

        key = operation, *more, *options.values()
        return _multiply(result, node, point.form(key, make))


for _name in ("gelu", "hardswish", "leaky_relu", "mish", "sigmoid", "silu", "softplus", "tanh"):
    _activation(getattr(aten, f"{_name}_backward").default)


@rule(aten.sum.default, aten.sum.dim_IntList)
def _sum(result: Tensor, node: Node, axes: Any = None, keep: bool = False, **options: Any) -> Node:
    rank = len(node.shape)
    axes = [axis % rank for axis in axes] if axes and rank else range(rank)
    return total(views.cast(node, result.dtype), axes, result.shape)


@rule(aten.mean.default, aten.mean.dim)
def _mean(result: Tensor, node: Node, *arguments: Any, **options: Any) -> Node:
    return _divide(result, _sum(result, node, *arguments), node.size / max(result.numel(), 1))


@rule(aten.native_batch_norm_backward.default)
def _batch_norm_backward(result: Any, node: Any, *arguments: Any) -> list[Node] | None:
    """As sums and coefficients, it folds with its own second derivative, which is made of those."""
    *constants, training, epsilon, mask = arguments
    if any(isinstance(constant, Node) for constant in constants):
        return None
    x, weight, *statistics = [constant and constant.tensor for constant in constants]
    if x.dtype not in (torch.float32, torch.float64):
        return None
    mean, spread = (
        statistics[2:] if training else (statistics[0], (statistics[1] + epsilon).rsqrt())
    )
    channels, axes = (1, -1, *[1] * (x.ndim - 2)), [0, *range(2, x.ndim)]
    normal = Constant((x - mean.view(channels)) * spread.view(channels))
    gain = Constant((spread if weight is None else spread * weight).view(channels))
    shift = total(node, axes, gain.tensor.shape)
    stretch = total(combine([(node, Factor(1.0, normal))], x.shape), axes, gain.tensor.shape)
    terms, share = [(node, ONE)], -x.shape[1] / x.numel()
    if training:
        terms += [(shift, Factor(share)), (stretch, Factor(share, normal))]
    slope = combine([(combine(terms, x.shape), Factor(1.0, gain))], x.shape)
    slopes = slope, views.reshape(stretch, x.shape[1:2]), views.reshape(shift, x.shape[1:2])
    return [slope for slope, wanted in zip(slopes, mask, strict=True) if wanted]


def _only_tangent(**roles: Any) -> tuple[str, Node, Constant]:
    """Of a bilinear operation's two arguments, the tangent's name, the tangent and the constant."""
    (name, node), (_, other) = sorted(roles.items(), key=lambda role: isinstance(role[1], Constant))
    if not isinstance(node, Node) or isinstance(other, Node):
        raise Untraceable("the product is not linear in its direction")
    return name, node, other


@rule(aten.mm.default)
def _matmul(result: None, left: Any, right: Any) -> Node:
    side, node, constant = _only_tangent(left=left, right=right)
    product = MatMul(node, constant.tensor, side == "right")
    product.crossing = constant.layer
    return product


def _convolution(x: Any, w: Any, settings: Sequence[Any]) -> Convolution:
    shapes = [tuple(v.shape if isinstance(v, Node) else v.tensor.shape) for v in (x, w)]
    rank = len(shapes[0]) - 2
    spread: list[Any] = [tuple(v * (rank // len(v))) if type(v) is list else v for v in settings]
    return Convolution(shapes[0], shapes[1], *spread)


@rule(aten.convolution.default)
def _convolve(result: None, x: Any, w: Any, bias: Any, *settings: Any) -> Node | None:
    if isinstance(bias, Node):
        return None
    return _convolution(x, w, settings).node("y", *_only_tangent(x=x, w=w))


@rule(aten.convolution_backward.default)
def _convolve_backward(result: None, y: Any, x: Any, w: Any, bias: Any, *rest: Any) -> Any:
    *settings, mask = rest
    convolution = _convolution(x, w, settings)
    if mask[2] and not isinstance(y, Node):
        return None
    return (
        convolution.node("x", *_only_tangent(y=y, w=w)) if mask[0] else None,
        convolution.node("w", *_only_tangent(y=y, x=x)) if mask[1] else None,
        total(y, [0, *range(2, len(y.shape))], y.shape[1:2]) if mask[2] else None,
    )
