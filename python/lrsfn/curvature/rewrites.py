"""Hooks that replace the graph behind a node's gradients, if torch's is wrong, absent or slow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

Gradients = tuple[Any, ...]
Hook = Callable[[Gradients, Gradients], Any]

# How torch's loss nodes save reduction="mean".
_MEAN = 1


def plain_hardsigmoid(inputs: Gradients, outputs: Gradients, x: Tensor) -> Gradients:
    return (outputs[0] * (x.abs() < 3) / 6,)


def plain_multi_margin(
    inputs: Gradients,
    outputs: Gradients,
    x: Tensor,
    target: Tensor,
    p: int,
    margin: float,
    weight: Tensor | None,
    reduction: int,
) -> Gradients:
    scores, target = torch.atleast_2d(x), target.view(-1, 1)
    excess = (margin - scores.gather(1, target) + scores).relu().scatter(1, target, 0.0)
    count = scores.numel() if reduction == _MEAN else scores.shape[1]
    share = outputs[0].reshape(-1, 1) / count * (1 if weight is None else weight[target])
    slopes = share * (2 * excess if p == 2 else excess > 0)
    return (slopes.scatter(1, target, -slopes.sum(1, keepdim=True)).view_as(x),)


def plain_multilabel_margin(
    inputs: Gradients,
    outputs: Gradients,
    x: Tensor,
    target: Tensor,
    reduction: int,
    is_target: Tensor,
) -> Gradients:
    """The loss is piecewise linear, so its slopes at a unit gradient are constants."""
    backward = torch.ops.aten.multilabel_margin_loss_backward
    unit = backward(torch.ones_like(outputs[0]), x.detach(), target, reduction, is_target)
    return ((outputs[0].reshape(-1, 1) * unit).view_as(x),)


def plain_weight_norm(inputs: Gradients, outputs: Gradients, v: Tensor, g: Tensor, dim: int) -> Any:
    """torch's fused weight_norm treats the saved norms as constants in its second derivative."""
    others = [axis for axis in range(v.ndim) if axis != dim % v.ndim]

    def total(tensor: Tensor) -> Tensor:
        return tensor.sum(others, keepdim=True) if others else tensor

    inverse = total(v * v).rsqrt()
    along = total(outputs[0] * v) * inverse
    slopes = g.view_as(inverse) * inverse * (outputs[0] - v * (along * inverse)), along.view_as(g)
    return tuple(None if old is None else new for old, new in zip(inputs, slopes, strict=True))


def plain_det(node: Any) -> Hook:
    """Both of torch's derivatives are wrong at a singular matrix."""
    slopes = _det_slopes(node._saved_A)
    return lambda inputs, outputs: (
        None if outputs[0] is None else (outputs[0][..., None, None] * slopes,)
    )


def _det_slopes(a: Tensor) -> Tensor:
    """The cofactors, to first order. In the bases of the SVD they are products of its values."""
    fixed = a.detach()
    # The SVD raises on an entry that is not finite, so that spoils its values instead.
    u, values, vh = torch.linalg.svd(fixed.nan_to_num(0.0, 0.0, 0.0))
    values = values + (0 * fixed).real.sum((-2, -1))[..., None]
    diagonal = torch.eye(a.shape[-1], dtype=torch.bool, device=a.device)
    logs = torch.where(diagonal, 0.0, values.log()[..., None, :])
    all_but_one = logs.sum(-1, keepdim=True).exp()
    # A logarithm may be -inf, so it is left out of a sum and never subtracted.
    padded = torch.nn.functional.pad(logs, (1, 1))
    before, after = padded.cumsum(-1), padded.flip(-1).cumsum(-1).flip(-1)
    all_but_two = (before[..., :-2] + after[..., 2:]).exp().masked_fill(diagonal, 0.0)
    change = (u.mH @ (a - fixed) @ vh.mH).conj()
    stretches = (change * diagonal).sum(-2, keepdim=True)
    on_diagonal = all_but_one + (all_but_two * stretches).sum(-1, keepdim=True)
    cofactors = on_diagonal * diagonal - all_but_two * change.mT
    return torch.linalg.det(u @ vh).sgn().conj()[..., None, None] * (u @ cofactors @ vh)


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


def _with_saved(rewrite: Callable[..., Any], *names: str) -> Callable[[Any], Hook]:
    def hook_for(node: Any) -> Hook:
        # Inside the hook would be too late: a checkpointed tensor unpacks once in each pass.
        saved = [getattr(node, f"_saved_{name}") for name in names]
        return lambda inputs, outputs: (
            None if outputs[0] is None else rewrite(inputs, outputs, *saved)
        )

    return hook_for


# From the name of a node's type to what makes its hook.
REWRITES = {
    "ConvolutionBackward0": _with_saved(plain_convolution),
    "HardsigmoidBackward0": _with_saved(plain_hardsigmoid, "self"),
    "LinalgDetBackward0": plain_det,
    "MultiMarginLossBackward0": _with_saved(
        plain_multi_margin, "self", "target", "p", "margin", "weight", "reduction"
    ),
    "MultilabelMarginLossBackward0": _with_saved(
        plain_multilabel_margin, "self", "target", "reduction", "is_target"
    ),
    "WeightNormInterfaceBackward0": _with_saved(plain_weight_norm, "v", "g", "dim"),
}
# A product passes through the loss's own nodes too, and these have a wrong first derivative.
IN_PRODUCTS_TOO = {"LinalgDetBackward0"}
