"""Convolutions, as the three ways to get one of input x, weight w and output y from the others.

Activations and weights are kept channels-last. Where a weight is large beside its activations,
its products are written as matrix products with the unfolded input, which the weight rules know.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lrsfn.curvature import costs
from lrsfn.curvature.traced.calls import each_direction
from lrsfn.curvature.traced.matmul import MatMul
from lrsfn.curvature.traced.nodes import Constant, Node, Shape, in_order, inverse
from lrsfn.curvature.traced.views import permute, reshape, transpose


def channels_last_order(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def to_rows(node: Node, columns: int) -> Node:
    """(n, channels, *space) as a matrix, channels-last."""
    moved = permute(node, channels_last_order(len(node.shape)))
    return reshape(moved, (node.size // columns, columns))


def from_rows(node: Node, shape: Shape) -> Node:
    order = channels_last_order(len(shape))
    return permute(reshape(node, [shape[axis] for axis in order]), inverse(order))


def _channels_last(tensor: Tensor) -> Tensor:
    # torch has no channels-last kernels in one dimension.
    return in_order(tensor, channels_last_order(tensor.ndim)) if tensor.ndim > 3 else tensor


@dataclass(frozen=True)
class Convolution:
    x: Shape
    w: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool
    output_padding: Shape
    groups: int

    @functools.cached_property
    def y(self) -> Shape:
        sides = zip(self.x[2:], self._reach, self.stride, self.padding, strict=True)
        if not self.transposed:
            return (self.x[0], self.w[0], *[(n + 2 * p - k) // s + 1 for n, k, s, p in sides])
        space = [(n - 1) * s - 2 * p + k for n, k, s, p in sides]
        space = [n + extra for n, extra in zip(space, self.output_padding, strict=True)]
        return (self.x[0], self.w[1] * self.groups, *space)

    @property
    def _reach(self) -> list[int]:
        return [d * (k - 1) + 1 for k, d in zip(self.w[2:], self.dilation, strict=True)]

    def node(self, wanted: str, given: str, tangent: Node, constant: Constant) -> Node:
        """The `wanted` one of "x", "w" and "y", from a `tangent` of the `given` and the third."""
        if self.groups == 1 and not self.transposed and 0 not in self.x + self.y:
            out, taps, inner = self.w[0], math.prod(self.w[2:]), math.prod(self.w[1:])
            positions = math.prod(self.y) // out
            heavy = taps == 1 or positions < min(out, inner)
            if "w" not in (wanted, given):
                if self._is_pointwise:
                    matrix = constant.tensor.reshape(out, inner)
                    return self._times(wanted, tangent, matrix)
                if math.prod(self.x[2:]) <= taps:
                    return self._dense(wanted, tangent, constant)
            elif "y" in (wanted, given):
                if heavy or costs.unfolding_pays(positions, inner, out):
                    return self._unfolded(wanted, given, tangent, constant)
            elif (
                taps > 1
                and set(self.stride) == {1}
                and costs.unfolding_pays(positions, taps * out, self.w[1])
                and not costs.compact_pays(inner, out, positions, positions)
                and not costs.compact_pays(out, inner, positions, positions)
            ):
                return self._spread(wanted, tangent, constant)
            elif heavy:
                return self._unfolded(wanted, given, tangent, constant)
        return Convolve(self, wanted, given, tangent, constant)

    def _spread(self, wanted: str, tangent: Node, delta: Constant) -> Node:
        """Unfolds the constant δ onto the input's pixels, so that no tangent has to be unfolded."""

        def spread(y: Tensor) -> Tensor:
            taps = list(itertools.product(*map(range, self.w[2:])))
            padded = y.new_zeros(1, self.x[0], *self.padded, self.w[0] * len(taps))
            windows = self.windows(padded)
            for index, tap in enumerate(taps):
                where: Any = (..., *tap, slice(index, None, len(taps)))
                windows[where] = y.movedim(1, -1)
            return self.crop(padded).reshape(-1, padded.shape[-1])

        matrix = delta.form((self, "spread"), spread)
        product = MatMul(to_rows(tangent, self.w[1]), matrix if wanted == "x" else matrix.T, True)
        product.crossing = delta.layer
        return from_rows(product, getattr(self, wanted))

    def _unfolded(self, wanted: str, given: str, tangent: Node, constant: Constant) -> Node:
        out, inner = self.w[0], math.prod(self.w[1:])
        if "y" in (wanted, given):
            patches = constant.form(self, lambda x: self.unfold(x[None])[0])
            if wanted == "y":
                return from_rows(MatMul(transpose(to_rows(tangent, inner)), patches, True), self.y)
            return from_rows(MatMul(transpose(to_rows(tangent, out)), patches, False), self.w)
        delta = constant.form("rows", lambda y: y.movedim(1, -1).reshape(-1, out))
        if wanted == "x":
            product = MatMul(to_rows(tangent, inner), delta, True)
        else:
            product = MatMul(self._patches(tangent), delta.T, True)
        product.crossing = constant.layer
        if wanted == "w" or self._is_pointwise:
            return from_rows(product, getattr(self, wanted))
        return Fold(self, product)

    @property
    def _is_pointwise(self) -> bool:
        return set(self.w[2:] + self.stride) == {1} and not any(self.padding)

    def _patches(self, x: Node) -> Node:
        return to_rows(x, self.x[1]) if self._is_pointwise else Unfold(self, x)

    def _dense(self, wanted: str, tangent: Node, weight: Constant) -> Node:
        """On a map no larger than the kernel, most taps see only padding."""

        def dense(w: Tensor) -> Tensor:
            pixels, taps = math.prod(self.x[2:]), math.prod(self.w[2:])
            units = torch.eye(pixels, dtype=w.dtype, device=w.device)
            hits = self.unfold(units.view(1, pixels, 1, *self.x[2:]))[0]
            matrix = (w.reshape(-1, taps) @ hits.T).view(*self.w[:2], pixels, -1)
            return matrix.permute(3, 0, 2, 1).reshape(-1, pixels * self.w[1])

        return self._times(wanted, tangent, weight.form(self, dense))

    def _times(self, wanted: str, tangent: Node, matrix: Tensor) -> Node:
        matrix = matrix.T if wanted == "y" else matrix
        product = MatMul(to_rows(tangent, len(matrix)), matrix, False)
        return from_rows(product, getattr(self, wanted))

    @property
    def padded(self) -> list[int]:
        return [n + 2 * p for n, p in zip(self.x[2:], self.padding, strict=True)]

    def crop(self, padded: Tensor) -> Tensor:
        for axis, (length, start) in enumerate(zip(self.x[2:], self.padding, strict=True)):
            padded = padded.narrow(axis + 2, start, length)
        return padded

    def windows(self, padded: Tensor) -> Tensor:
        """A view (k, n, *positions, *taps, channels) of a padded (k, n, *space, channels)."""
        for axis, (reach, stride) in enumerate(zip(self._reach, self.stride, strict=True)):
            padded = padded.unfold(axis + 2, reach, stride)[..., :: self.dilation[axis]]
        return padded.movedim(len(self.x), -1)

    def unfold(self, x: Tensor) -> Tensor:
        """(k, n, channels, *space) -> (k, n · positions, taps · channels)."""
        widths = [0, 0] + [p for p in self.padding[::-1] for _ in range(2)]
        windows = self.windows(F.pad(x.movedim(2, -1), widths).contiguous())
        return windows.reshape(len(x), -1, math.prod(self.w[2:]) * x.shape[2])

    def native(self, wanted: str, groups: int, x: Tensor, w: Tensor, y: Tensor) -> Tensor:
        """The wanted one is read only for its shape and layout."""
        settings = self.stride, self.padding, self.dilation, self.transposed, self.output_padding
        if wanted == "y":
            return torch.ops.aten.convolution.default(x, w, None, *settings, groups)
        mask = [wanted == "x", wanted == "w", False]
        backward = torch.ops.aten.convolution_backward.default
        return backward(y, x, w, None, *settings, groups, mask)[wanted == "w"]


class Unfold(Node):
    def __init__(self, convolution: Convolution, x: Node) -> None:
        shape = math.prod(convolution.y) // convolution.w[0], math.prod(convolution.w[1:])
        super().__init__([x], shape, x.dtype)
        self._convolution = convolution

    def run(self, x: Tensor) -> Tensor:
        return self._convolution.unfold(x)


class Fold(Node):
    """The transpose of `Unfold`."""

    def __init__(self, convolution: Convolution, patches: Node) -> None:
        super().__init__([patches], convolution.x, patches.dtype)
        self._convolution = c = convolution
        sides = zip(c.x[2:], c.y[2:], c.w[2:], c.stride, c.padding, c.dilation, strict=True)
        live = [
            [tap for tap in range(k) if any(0 <= at * s + tap * d - p < n for at in range(m))]
            for n, m, k, s, p, d in sides
        ]
        self._taps: list[Any] = [(..., *tap, slice(None)) for tap in itertools.product(*live)]

    def run(self, patches: Tensor) -> Tensor:
        c = self._convolution
        padded = patches.new_zeros(len(patches), c.x[0], *c.padded, c.x[1])
        windows = c.windows(padded)
        patches = patches.reshape(windows.shape)
        for tap in self._taps:
            windows[tap].add_(patches[tap])
        return c.crop(padded).movedim(-1, 2)


class Convolve(Node):
    def __init__(
        self, convolution: Convolution, wanted: str, given: str, tangent: Node, constant: Constant
    ) -> None:
        super().__init__([tangent], getattr(convolution, wanted), tangent.dtype)
        self._convolution, self._wanted, self._given = convolution, wanted, given
        (self._third,) = set("xwy") - {wanted, given}
        self._constant = constant.form("channels last", _channels_last)
        slid = convolution.x if convolution.transposed else convolution.y
        self.work = math.prod(convolution.w) * slid[0] * math.prod(slid[2:])
        self.weights = self._constant.numel() if self._third == "w" else 0
        self.crossing = constant.layer if self._third == "y" else None

    def run(self, value: Tensor) -> Tensor:
        count, groups = len(value), self._convolution.groups
        if self._third == "w":
            if value.ndim > 4:
                value = in_order(value, (0, 1, *range(3, value.ndim), 2))
            return self._apply(value.flatten(0, 1), self._constant, groups, 0, count)
        if count == 1 or value.is_cpu and self.work >= costs.LOOPED_CONVOLUTION:
            return each_direction(self._one, [value], loop=True)[0]
        # Each direction becomes a further set of groups, along the channels.
        axis = int(self._given != "w")
        tangent = value.movedim(0, axis).flatten(axis, axis + 1)
        constant = torch.cat([self._constant] * count, 1)
        return self._apply(tangent, constant, count * groups, 1 - axis, count)

    def _one(self, tangent: Tensor) -> list[Tensor]:
        return [self._apply(tangent, self._constant, self._convolution.groups, 0, 1)[0]]

    def _apply(
        self, tangent: Tensor, constant: Tensor, groups: int, axis: int, count: int
    ) -> Tensor:
        """One call, whose result holds `count` directions along `axis`."""
        shape = [size * count if at == axis else size for at, size in enumerate(self.shape)]
        order = channels_last_order(len(shape)) if len(shape) > 3 else (0, 1, 2)
        blank = torch.empty_permuted(shape, order, dtype=tangent.dtype, device=tangent.device)
        roles = {self._given: _channels_last(tangent), self._third: _channels_last(constant)}
        result = self._convolution.native(self._wanted, groups, **roles, **{self._wanted: blank})
        return result.unflatten(axis, (count, self.shape[axis])).movedim(axis, 0)
