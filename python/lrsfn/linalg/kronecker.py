"""A metric with one factor for the rows of each weight matrix and one for its columns.

A layer's Hessian is close to a Kronecker product, and its stiff directions number in the hundreds:
far more than a sketch or a secant history holds. The metric is P = T Tᵀ, where T maps a matrix X to
c · L X Rᵀ. It is fitted to pairs (s, y), y ≈ H s, so that Tᵀy and T⁻¹s both look like white noise.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lrsfn.curvature import Layout
from lrsfn_kernels.blocks import no_autocast, small_tensor

# A longer side gets a diagonal factor, as does one whose matrix has too few vectors to fit it.
LONGEST_DENSE, MOST_ELONGATED = 512, 16
# All vectors form one column, whose factor is dense up to this length: in a small model it is all
# there is. Its off-diagonal entries are fitted at this share of the rate.
LONGEST_COLUMN, COLUMN_COUPLING = 256, 0.25
# A fit's weight on the new y. More lowers a wide network's loss sooner, but it then fits its
# training points alone. The weight on s is less, as steps follow the metric and feed back into it.
CHANGE_RATE, STEP_RATE = 0.22, 0.07
# No diagonal factor or tensor is taken to be flatter than this, beside the others.
FLATTEST = 1e-12

# With the Hessian in z, for w = T z: T takes a step from z to w, and Tᵀ a gradient from w to z.
Map = Literal["T", "Tᵀ", "T⁻¹", "T⁻ᵀ", "P"]


def _mean_square(values: Tensor, *axes: int) -> Tensor:
    """With no temporary as large as `values`."""
    count = math.prod(values.shape[axis] for axis in axes)
    return torch.linalg.vector_norm(values, dim=axes, keepdim=True).square_().div_(count)


def _peak_at_one(rows: Tensor) -> Tensor:
    """Scales in place, so that every square is within the range of float32."""
    return rows.div_(rows.amax(-1, keepdim=True).maximum(rows.amin(-1, keepdim=True).neg_()))


class _Side:
    """The factors on axis −2 or −1 of a stack of matrices: upper triangular, or else diagonal."""

    def __init__(self, shape: tuple[int, int, int], axis: int, like: Tensor) -> None:
        self.axis, self.size, vectors = axis, shape[axis], shape[-3 - axis]
        longest = min(LONGEST_DENSE, MOST_ELONGATED * vectors) if vectors > 1 else LONGEST_COLUMN
        self.dense = self.size <= longest
        if self.dense:
            self.identity = torch.eye(self.size, dtype=like.dtype, device=like.device)
        else:
            self.identity = like.new_ones((self.size, 1) if axis == -2 else (1, self.size))

    def hold(self, root: Tensor) -> None:
        if self.dense:
            self.root, self.square = root, torch.bmm(root, root.mT)
            self.inverse = torch.linalg.solve_triangular(root, self.identity, upper=True)
        else:
            self.root, self.square, self.inverse = root, root * root, root.reciprocal()
        # The mean of the curvatures that each factor stands for.
        self.stiffness = self.inverse.square().sum((1, 2), keepdim=True).div_(self.size)

    def apply(self, name: Map, stack: Tensor) -> Tensor:
        """`stack` may be overwritten."""
        factor = self.square if name == "P" else self.inverse if "⁻" in name else self.root
        if not self.dense:
            return stack.mul_(factor)
        if name != "P" and name.endswith("ᵀ") == (self.axis == -2):
            factor = factor.mT
        multiply = torch.bmm if stack.ndim == 3 else torch.matmul
        return multiply(factor, stack) if self.axis == -2 else multiply(stack, factor)

    def fit(self, samples: Tensor, rates: Tensor) -> None:
        """From whitened y and s, (2, k, count, rows, columns), each with a mean square of 1."""
        root = self.root * self.stiffness.sqrt()
        if not self.dense:
            spread = _mean_square(samples, -3 - self.axis).mean(1)
            of_changes, of_steps = self.identity.lerp(spread, rates)
            of_changes.addcmul_(root, root, value=FLATTEST)
            return self.hold(root.mul_(of_steps.div_(of_changes).sqrt_()))
        vectors = (samples if self.axis == -2 else samples.mT).movedim(1, 3).flatten(3)
        spread = (vectors @ vectors.mT).div_(vectors.shape[3])
        if samples.shape[-1] == 1:
            # A few vectors show a few directions, but the scale of every coordinate.
            spread.mul_(COLUMN_COUPLING).diagonal(0, -2, -1).div_(COLUMN_COUPLING)
        spread = self.identity.lerp(spread, rates)
        of_changes, of_steps = spread
        # This keeps P positive definite after rounding, at any scale of its rows.
        curvatures = self.inverse.square().sum(1, keepdim=True).div_(self.stiffness)
        ridge = curvatures.mul_(torch.finfo(root.dtype).eps * self.size).add_(FLATTEST)
        of_changes.baddbmm_(root.mT * ridge, root)
        # Reversing the order turns a lower Cholesky factor into an upper one.
        of_steps.copy_(of_steps.flip(1, 2))
        of_changes, of_steps = torch.linalg.cholesky_ex(spread).L
        root = torch.linalg.solve_triangular(of_changes.mT, root, upper=True, left=False)
        return self.hold(torch.bmm(root, of_steps.flip(1, 2)))


class _Group:
    """Parameters of one shape as a stack of matrices, or all the vectors as one column."""

    def __init__(self, shape: tuple[int, int, int], like: Tensor) -> None:
        self.shape, self._like = shape, like
        self.sides = [_Side(shape, axis, like) for axis in ((-2, -1) if shape[2] > 1 else (-2,))]

    def reset(self) -> None:
        for side in self.sides:
            side.hold(side.identity.repeat(self.shape[0], 1, 1))
        self.hold(self._like.new_ones(self.shape[0], 1, 1))

    def hold(self, gain: Tensor) -> None:
        self.gain = gain  # c², for each matrix
        is_diagonal = len(self.sides) == 1 and not self.sides[0].dense
        self.diagonal = (self.sides[0].square * gain).view(-1) if is_diagonal else None  # of P

    def apply_(self, name: Map, stack: Tensor) -> None:
        product = stack
        for side in self.sides:
            product = side.apply(name, product)
        gain = self.gain if name == "P" else self.gain.rsqrt() if "⁻" in name else self.gain.sqrt()
        torch.mul(product, gain, out=stack)

    def fit(self, samples: Tensor, rates: Tensor) -> Tensor:
        """Fit the factors, and return the mean curvature that each matrix should now have."""
        power = _mean_square(samples, 3, 4).mean(1, keepdim=True)
        of_changes, of_steps = self._like.new_ones(()).lerp(power[:, 0], rates)
        wanted = self.stiffness() / self.gain * of_changes / of_steps
        samples *= power.clamp_min_(torch.finfo(power.dtype).tiny).rsqrt_()
        for side in self.sides:
            side.fit(samples, rates)
        return wanted * self.stiffness()

    def stiffness(self) -> Tensor:
        return functools.reduce(torch.mul, (side.stiffness for side in self.sides))


class _Staging(NamedTuple):
    """Vectors with their parameters in the groups' order."""

    flat: Tensor
    stacks: list[Tensor]  # a view for each group
    pieces: list[Tensor]  # a view for each parameter, in the layout's order


class KroneckerMetric:
    """Parameters of one shape share each call, so many small ones cost no more than a few."""

    def __init__(self, layout: Layout) -> None:
        self._sizes = layout.sizes
        self._like = torch.empty(0, dtype=layout.dtype, device=layout.device)
        members: dict[tuple[int, int] | None, list[int]] = {}
        for index, p in enumerate(layout.params):
            is_matrix = p.ndim > 1 and 1 < len(p) < p.numel()
            members.setdefault((len(p), p.numel() // len(p)) if is_matrix else None, []).append(
                index
            )
        self._order = [index for found in members.values() for index in found]
        in_vectors = sum(self._sizes[index] for index in members.get(None, ()))
        self.matrix_share = 1 - in_vectors / layout.size
        self._groups = [
            _Group((len(found), *shape) if shape else (1, in_vectors, 1), self._like)
            for shape, found in members.items()
            if shape or in_vectors
        ]
        self._for_one_vector = self._stage(())
        self.reset()

    def reset(self) -> None:
        self.fits = 0
        for group in self._groups:
            group.reset()

    def _stage(self, leading: Sequence[int]) -> _Staging:
        flat = self._like.new_empty(*leading, sum(self._sizes))
        spans = flat.split_with_sizes([math.prod(group.shape) for group in self._groups], -1)
        stacks = [span.unflatten(-1, g.shape) for span, g in zip(spans, self._groups, strict=True)]
        pieces = flat.split_with_sizes([self._sizes[index] for index in self._order], -1)
        placed = dict(zip(self._order, pieces, strict=True))
        return _Staging(flat, stacks, [placed[index] for index in range(len(placed))])

    def _gather(self, vectors: Tensor, out: Tensor) -> None:
        pieces = vectors.split_with_sizes(self._sizes, -1)
        torch.cat([pieces[index] for index in self._order], -1, out=out)

    def apply(self, name: Map, vectors: Tensor) -> Tensor:
        """The named map of flat vectors (..., d). The result may be `vectors` itself."""
        if self.fits == 0:
            return vectors
        if name == "P" and len(self._groups) == 1 and self._groups[0].diagonal is not None:
            return vectors * self._groups[0].diagonal
        staging = self._for_one_vector if vectors.ndim == 1 else self._stage(vectors.shape[:-1])
        self._gather(vectors, staging.flat)
        with no_autocast(vectors.device):
            for group, stack in zip(self._groups, staging.stacks, strict=True):
                group.apply_(name, stack)
        return torch.cat(staging.pieces, -1)

    def fit(self, steps: Sequence[Tensor], changes: Sequence[Tensor]) -> None:
        """Move towards a metric that suits these pairs, whose lengths do not matter."""
        rates = small_tensor(
            [[[[CHANGE_RATE]]], [[[STEP_RATE]]]], self._like.device, self._like.dtype
        )
        flat, stacks, _ = self._stage((2, len(steps)))
        for vector, row in zip((*changes, *steps), flat.flatten(0, 1), strict=True):
            self._gather(vector, row)
        groups = list(zip(self._groups, stacks, strict=True))
        with no_autocast(flat.device):
            _peak_at_one(flat)
            for group, stack in groups:
                group.apply_("Tᵀ", stack[0])
                group.apply_("T⁻¹", stack[1])
            flat *= _mean_square(_peak_at_one(flat), -1).rsqrt_()
            wanted = [group.fit(stack, rates) for group, stack in groups]
        stiffest = torch.cat(wanted).max()
        for group, stiffness in zip(self._groups, wanted, strict=True):
            group.hold(group.stiffness() / stiffness.div_(stiffest).add_(FLATTEST))
        self.fits += 1

    def state_dict(self) -> dict[str, Any]:
        roots = [[side.root for side in group.sides] for group in self._groups]
        return {"fits": self.fits, "roots": roots, "gains": [group.gain for group in self._groups]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.fits = state["fits"]
        for group, roots, gain in zip(self._groups, state["roots"], state["gains"], strict=True):
            with no_autocast(self._like.device):
                for side, root in zip(group.sides, roots, strict=True):
                    side.hold(root.to(self._like, copy=True))
            group.hold(gain.to(self._like, copy=True))
