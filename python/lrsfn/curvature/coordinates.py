"""The coordinates that an operator works in: one orthonormal map per parameter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lrsfn_kernels.blocks import empty_block, no_autocast


class Part:
    """Maps (k, size) coordinates to and from (k, dimension) flat ones, writing to `out`."""

    size: int
    dimension: int

    def restrict(self, flat: Tensor, out: Tensor) -> None:
        out.copy_(flat)

    def lift(self, compact: Tensor, out: Tensor) -> None:
        out.copy_(compact)


@dataclass
class Plain(Part):
    length: int

    def __post_init__(self) -> None:
        self.size = self.dimension = self.length


@dataclass
class Reordered(Part):
    """A convolution's weight with its input channels last."""

    shape: list[int]

    def __post_init__(self) -> None:
        self.size = self.dimension = math.prod(self.shape)

    def restrict(self, flat: Tensor, out: Tensor) -> None:
        moved = flat.unflatten(1, self.shape).movedim(2, -1)
        out.view(moved.shape).copy_(moved)

    def lift(self, compact: Tensor, out: Tensor) -> None:
        moved = out.unflatten(1, self.shape).movedim(2, -1)
        moved.copy_(compact.reshape(moved.shape))


@dataclass
class Rows(Part):
    """Some distinct rows of a table."""

    shape: list[int]
    rows: Tensor

    def __post_init__(self) -> None:
        self.size, self.dimension = len(self.rows) * self.shape[1], math.prod(self.shape)

    @classmethod
    def covering(cls, shape: list[int], indices: Tensor) -> "Rows":
        """One row per index, padded with unused rows: counting repeats would wait for a GPU."""
        unused = torch.ones(shape[0], dtype=torch.uint8, device=indices.device)
        unused.index_fill_(0, indices.long(), 0)
        return cls(shape, unused.argsort(stable=True)[: len(indices)].clone())

    def positions(self) -> Tensor:
        """Where each kept row of the table is among the `rows`."""
        places = torch.arange(len(self.rows), device=self.rows.device)
        return places.new_zeros(self.shape[0]).index_copy_(0, self.rows, places)

    def restrict(self, flat: Tensor, out: Tensor) -> None:
        out.copy_(flat.unflatten(1, self.shape).index_select(1, self.rows).flatten(1))

    def lift(self, compact: Tensor, out: Tensor) -> None:
        values = compact.unflatten(1, (-1, self.shape[1])).to(out.dtype)
        out.zero_().unflatten(1, self.shape).index_copy_(1, self.rows, values)


@dataclass
class Factored(Part):
    """Matrices V = [Aᵀ, Qδ B] Hᵀ, as the entries of A and then of B.

    V is the weight as (out, taps · in), or its transpose if `axis` is 0. Qδ spans the rows of δ.
    H = I − reflectors · scaled is orthogonal, and its first columns Qx span the rows of x. B has
    only the other columns, so the two terms cannot overlap.
    """

    shape: list[int]
    axis: int
    reflectors: Tensor
    scaled: Tensor
    x_basis: Tensor
    delta_basis: Tensor

    def __post_init__(self) -> None:
        (columns, x_span), (rows, delta_span) = self.x_basis.shape, self.delta_basis.shape
        self.shapes = (x_span, rows), (delta_span, columns - x_span)
        self.size, self.dimension = sum(map(math.prod, self.shapes)), rows * columns

    @classmethod
    def spanning(
        cls, shape: list[int], axis: int, x: Tensor, delta: Tensor, dtype: torch.dtype
    ) -> "Factored":
        factors = *_householder(x), _householder(delta)[2]
        return cls(shape, axis, *[factor.to(dtype) for factor in factors])

    def _factors(self, like: Tensor) -> list[Tensor]:
        dtype = torch.float64 if _truncates(like) else self.scaled.dtype
        return [t.to(dtype) for t in (self.reflectors, self.scaled, self.x_basis, self.delta_basis)]

    def _reorder(self, thin: Tensor, axis: int, to_flat: bool) -> Tensor:
        """Columns from (taps, in) order to the weight's own or back, if they run along `axis` 1."""
        if axis == 0 or len(self.shape) == 2:
            return thin
        inputs, taps = self.shape[1], math.prod(self.shape[2:])
        return thin.unflatten(-1, (taps, inputs) if to_flat else (inputs, taps)).mT.flatten(-2)

    def restrict(self, flat: Tensor, out: Tensor) -> None:
        reflectors, scaled, x_basis, delta_basis = self._factors(flat)
        matrix = flat.unflatten(1, (self.shape[0], -1)).to(scaled.dtype)
        matrix = matrix if self.axis else matrix.mT
        a = _left(self._reorder(x_basis.T, self.axis, True), matrix.mT)
        b = _left(self._reorder(delta_basis.T, 1 - self.axis, True), matrix)
        a, b = self._reorder(a, 1 - self.axis, False), self._reorder(b, self.axis, False)
        b = (b - b @ reflectors @ scaled)[..., len(scaled) :]
        out.copy_(torch.cat([a.flatten(1), b.flatten(1)], 1))

    def lift(self, compact: Tensor, out: Tensor) -> None:
        reflectors, scaled, x_basis, delta_basis = self._factors(compact)
        count, sizes = len(compact), [math.prod(shape) for shape in self.shapes]
        pieces = zip(compact.to(scaled.dtype).split(sizes, 1), self.shapes, strict=True)
        a, b = [piece.reshape(count, *shape) for piece, shape in pieces]
        b = torch.nn.functional.pad(b, (len(scaled), 0))
        b = b - b @ scaled.T @ reflectors.T
        rows = torch.cat([a, delta_basis.T.expand(count, -1, -1)], 1)
        columns = torch.cat([x_basis.T.expand(count, -1, -1), b], 1)
        left, right = (rows, columns) if self.axis else (columns, rows)
        right, target = self._reorder(right, 1, True), out.unflatten(1, (self.shape[0], -1))
        # Rows of `out` are far apart, so a batched product would go through a temporary.
        for first, second, matrix in zip(left.mT, right, target, strict=True):
            if matrix.dtype == second.dtype:
                torch.mm(first, second, out=matrix)
            else:
                matrix.copy_(first @ second)


def _left(matrix: Tensor, batch: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(len(batch), -1, -1), batch)


def _householder(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Y and Z with I − YZ orthogonal, and its first columns, which span `rows` at any rank."""
    packed, tau = torch.geqrf(rows.T)
    unit = torch.eye(*packed.shape, dtype=rows.dtype, device=rows.device)
    reflectors = packed.tril(-1) + unit
    coupling = tau[:, None] * (reflectors.T @ reflectors)
    triangle = torch.linalg.solve_triangular(coupling, tau.diag(), upper=True, unitriangular=True)
    scaled = triangle @ reflectors.T
    return reflectors, scaled, unit - reflectors @ scaled[:, : len(rows)]


def _truncates(like: Tensor) -> bool:
    """Whether float32 products are set to round their inputs, which a step cannot tolerate here."""
    backend: Any = torch.backends.mkldnn if like.is_cpu else torch.backends.cuda
    return backend.matmul.fp32_precision not in ("none", "ieee")


_PARTS: dict[Any, Any] = {kind.__name__: kind for kind in (Plain, Reordered, Rows, Factored)}


class Coordinates:
    """An isometry from an operator's `size` coordinates into the `dimension` flat ones.

    It holds no graph, so it may outlive the operator. A number stands for the identity.
    """

    def __init__(self, parts: int | Sequence[Part]) -> None:
        self._parts: list[Part] = []
        for part in [Plain(parts)] if isinstance(parts, int) else parts:
            if isinstance(part, Plain) and self._parts and isinstance(self._parts[-1], Plain):
                part = Plain(self._parts.pop().size + part.size)
            self._parts.append(part)
        self.size = sum(part.size for part in self._parts)
        self.dimension = sum(part.dimension for part in self._parts)
        self.is_identity = all(isinstance(part, Plain) for part in self._parts)

    def restrict(self, flat: Tensor) -> Tensor:
        """(..., dimension) -> (..., size). The identity returns `flat` itself."""
        if self.is_identity:
            return flat
        compact = flat.new_empty(*flat.shape[:-1], self.size)
        with torch.no_grad(), no_autocast(flat.device):
            for part, wide, narrow in self._pieces(flat.reshape(-1, self.dimension), compact):
                part.restrict(wide, narrow)
        return compact

    def lift(self, compact: Tensor, out: Tensor | None = None) -> Tensor:
        """(..., size) -> (..., dimension). The identity returns `compact` itself, if no `out`."""
        if self.is_identity:
            return compact if out is None else out.copy_(compact)
        if out is None:
            rows = empty_block(
                compact[..., 0].numel(), self.dimension, compact.dtype, compact.device
            )
            out = rows.view(*compact.shape[:-1], self.dimension)
        with torch.no_grad(), no_autocast(out.device):
            for part, wide, narrow in self._pieces(out, compact.reshape(-1, self.size)):
                part.lift(narrow, wide)
        return out

    def factors(self) -> list[Tensor]:
        """The floating-point tensors that define the map."""
        values = [value for part in self._parts for value in vars(part).values()]
        return [v for v in values if isinstance(v, Tensor) and v.is_floating_point()]

    def _pieces(self, flat: Tensor, compact: Tensor) -> Any:
        wide = flat.view(-1, self.dimension).split([part.dimension for part in self._parts], 1)
        narrow = compact.view(-1, self.size).split([part.size for part in self._parts], 1)
        return zip(self._parts, wide, narrow, strict=True)

    def state_dict(self) -> dict[str, Any]:
        """Tensors, numbers, strings and containers only, so it loads with `weights_only`."""
        parts: list[Any] = self._parts
        return {
            "parts": [
                {"kind": type(part).__name__}
                | {name: getattr(part, name) for name in part.__dataclass_fields__}
                for part in parts
            ]
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], device: torch.device) -> "Coordinates":
        parts = []
        for saved in state["parts"]:
            fields = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in saved.items()}
            parts.append(_PARTS[fields.pop("kind")](**fields))
        return cls(parts)
