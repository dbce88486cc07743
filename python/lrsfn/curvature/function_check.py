"""Comparing one call of a custom Function's second derivative with finite differences.

`backward` maps inputs x and cotangents c to slopes S(x, c). Hessian products are right if autograd
differentiates S rightly in both. Each call is checked alone, because finite differences of a whole
model fail at its ReLU kinks.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lrsfn.curvature.function_calls import Call
from lrsfn.curvature.replay import Replay
from lrsfn.curvature.sandbox import NEAR_ORIGIN, is_inexact, sandbox, size_of_terms
from lrsfn.curvature.walk import leaf_ids, nodes_behind, nodes_from

_PROBES = 8
# Multiples of the step that balances rounding against truncation. Kinks need shorter ones, and an
# iterative solver's noise longer ones.
_STEPS = [4.0**power for power in (0, -1, 1, -2, 2, -3, 3, 4, 5)]
_LONGEST_STEP = 1 / 8
# Large enough to show a backward that clips.
_COTANGENT_SCALE = 16
_SINGLE = torch.finfo(torch.float32).eps


class Fault(NamedTuple):
    cause: str  # has a place for the Function's name
    remedy: str | None = None
    needs_varying_cotangent: bool = False  # harmless as the last operation of a loss


ONCE = Fault("{} is marked once_differentiable, so it has no second derivative")
HIDDEN_PARAMETER = Fault(
    "{} reads a parameter, or a tensor computed from one, that is not among its inputs",
    "pass that tensor to apply() and return its gradient from backward, or else detach it first",
)
_HIDDEN_INPUT = Fault(
    "the second derivative of {} disagrees with finite differences, which makes the Hessian wrong "
    "or asymmetric: its backward must recompute from saved inputs, in differentiable operations"
)
_UNREPEATABLE = Fault(
    "{} gives another gradient at each call, so its second derivative cannot be checked",
    "draw its random numbers from torch, or pass them in as an argument",
)
_HIDDEN_COTANGENT = Fault(
    "the backward of {} is not a linear, differentiable function of the gradient that it receives",
    needs_varying_cotangent=True,
)


class _HiddenParameter(Exception):
    pass


class _Point(NamedTuple):
    inputs: list[Tensor]
    cotangents: list[Tensor]
    slopes: list[Tensor]  # flat and real


def find_fault(call: Call, params: Sequence[Tensor]) -> Fault | None:
    """None if the call is shown to be right. Nothing that the Function does here outlasts it."""
    try:
        check = _Check(call, params, widen=False)
        if "Error" in check.operations:
            return ONCE
        # Float64 gives a sharper verdict, but only on the same formula.
        if check.rounding >= _SINGLE:
            with suppress(Exception):
                wide = _Check(call, params, widen=True)
                if wide.operations == check.operations:
                    return wide.fault()
        return check.fault()
    except _HiddenParameter:
        return HIDDEN_PARAMETER
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        text = f"{type(error).__name__}: {error}".replace("{", "{{").replace("}", "}}")
        return Fault(f"the second derivative of {{}} cannot be checked, as that raised {text}")


class _Check:
    """The call on copies in float64, or else in its own types and on the real leaves.

    Those are moved in place, since a Function may also reach them through a module.
    """

    def __init__(self, call: Call, params: Sequence[Tensor], widen: bool) -> None:
        self._call, self._widen = call, widen
        self._generator, self._replay = torch.Generator().manual_seed(0), Replay(params[0].device)
        variables = {id(v): v for v in call.arguments if id(v) in call.variables}
        self._variables = list(variables.values())
        self._foreign = {id(p) for p in params} - (set() if widen else call.variables)
        self.rounding = max(torch.finfo(self._dtype(v)).eps for v in self._variables)
        self._centre, self._directions = zip(*map(self._line, self._variables), strict=True)
        self._cotangents: list[Tensor] = []
        with self._at(self._centre, graph=True) as point:
            nodes = nodes_behind(point.slopes)
            self.operations = {type(node).__name__ for node in nodes} - {"ToCopyBackward0"}
            self._follows_inputs = not leaf_ids(nodes).isdisjoint(map(id, point.inputs))
            self._slopes = _plain(point.slopes)
        self._tolerance = min(max(30 * self.rounding**0.5, 1e-3), 0.1)

    def fault(self) -> Fault | None:
        if not self._slopes:
            return None
        if not any(slope.isfinite().any() for slope in self._slopes):
            raise ArithmeticError("its gradient is not finite")
        scales = self._scales()
        nominal = min(self.rounding ** (1 / 3), _LONGEST_STEP)
        steps = [nominal * s for s in _STEPS if 2 * self.rounding <= nominal * s <= _LONGEST_STEP]
        # No step can find a derivative that is missing altogether.
        for step in steps[: None if self._follows_inputs else 2] or [nominal]:
            rounding = self.rounding / max(step, nominal)
            if self._right_in_inputs(step, [rounding * scale for scale in scales]):
                break
        else:
            return _HIDDEN_INPUT if self._repeats() else _UNREPEATABLE
        others = [_COTANGENT_SCALE * self._noise(c) for c in self._cotangents]
        measured = self._slopes_at(self._centre, others)
        floors = [4 * _COTANGENT_SCALE * self.rounding * scale for scale in scales]
        usable = [slope.isfinite() for slope in measured]
        linear = self._agrees("cotangents", others, measured, usable, floors)
        return None if linear else _HIDDEN_COTANGENT

    def _repeats(self) -> bool:
        pairs = zip(self._slopes_at(self._centre), self._slopes, strict=True)
        return all(_size(again - first) <= self._tolerance * _size(first) for again, first in pairs)

    def _right_in_inputs(self, step: float, floors: list[float]) -> bool:
        lines = list(zip(self._centre, self._directions, strict=True))
        try:
            ahead, behind = (self._slopes_at([x + t * d for x, d in lines]) for t in (step, -step))
        except (ArithmeticError, AssertionError, RuntimeError, ValueError):
            return False  # the step left the Function's domain
        measured, usable = [], []
        for high, middle, low, floor in zip(ahead, self._slopes, behind, floors, strict=True):
            # A kink within the step spoils one side of an entry's difference.
            bend, noise = (high + low - 2 * middle).abs(), 2 * floor * step / len(middle) ** 0.5
            usable.append(bend <= (high - low).abs() / 4 + noise)
            measured.append((high - low) / (2 * step))
            if 2 * usable[-1].sum() < middle.isfinite().sum():
                return False
        if self._follows_inputs:
            return self._agrees("inputs", self._directions, measured, usable, floors)
        # The slopes must then be constant, but for a sum taken in another order.
        noise = 8 * self.rounding ** (2 / 3) if self.rounding <= _SINGLE else 0.0
        triples = zip(measured, usable, self._slopes, strict=True)
        return all(_size(m.where(mask, 0)) <= noise * _size(s) for m, mask, s in triples)

    def _agrees(
        self,
        role: str,
        directions: Sequence[Tensor],
        measured: list[Tensor],
        usable: list[Tensor],
        floors: list[float],
    ) -> bool:
        """Whether autograd's derivative of the slopes along `directions` is the `measured` one.

        Random projections compare them with the one backward pass that a product needs too.
        """
        measured = [values.where(mask, 0) for values, mask in zip(measured, usable, strict=True)]
        with self._at(self._centre, graph=True) as point:
            sources = getattr(point, role)
            allowed = [
                self._tolerance * _size(values) + floor
                for values, floor in zip(measured, floors, strict=True)
            ]
            # Each slope counts by its own size, within the range that the Function's type has.
            least = max(min(allowed), self.rounding**0.5 * max(allowed))
            weights = [least / a if a > least else 1.0 for a in allowed]
            squares = 0.0
            for _ in range(_PROBES):
                probes = [
                    (self._noise(slope).sign() * mask * weight).to(slope.dtype)
                    for slope, mask, weight in zip(point.slopes, usable, weights, strict=True)
                ]
                claimed = _pull_back(point.slopes, probes, sources, graph=False)
                squares += (_inner(claimed, directions) - _inner(probes, measured)) ** 2
        return squares <= _PROBES * len(allowed) * least**2

    def _scales(self) -> list[float]:
        sizes = list(map(_size, self._slopes))
        with suppress(Exception):
            inner = [self._slopes_at([share * x for x in self._centre]) for share in NEAR_ORIGIN]
            return list(map(size_of_terms, sizes, *(map(_size, slopes) for slopes in inner)))
        return sizes

    def _line(self, variable: Tensor) -> tuple[Tensor, Tensor]:
        """A point beside the variable, and a direction that keeps each entry's sign.

        Round values and zeros are often kinks, or places where a hidden term vanishes.
        """
        x = variable.detach().to(self._dtype(variable))
        noise, finite = self._noise(x), x.where(x.isfinite(), 0)
        # A factorisation's formulas may hold only among symmetric matrices.
        square = x.ndim > 1 and x.shape == x.mT.shape
        if square and _size(finite - finite.mT) <= 1e-5 * _size(finite):
            noise = (noise + noise.mT) / 2
        typical = float(finite.abs().mean()) / 100 or 1.0
        x = (x * (1 - self.rounding ** (1 / 6) / 8)).where(x != 0, typical * noise.abs())
        return x, x.where(x.isfinite(), 0) * noise

    def _slopes_at(self, x: Sequence[Tensor], c: Sequence[Tensor] = ()) -> list[Tensor]:
        with self._at(x, c) as point:
            return _plain(point.slopes)

    @contextmanager
    def _at(
        self, x: Sequence[Tensor], c: Sequence[Tensor] = (), graph: bool = False
    ) -> Iterator[_Point]:
        call = self._call
        cleared: set[Any] = set()

        def refuse_foreign(tensor: Tensor) -> None:
            behind = nodes_from([tensor.grad_fn], cleared)
            if id(tensor) in self._foreign or self._foreign & leaf_ids(behind):
                raise _HiddenParameter

        objects = [value for value in call.arguments if not isinstance(value, Tensor)]
        with torch.enable_grad(), sandbox(self._replay, objects, refuse_foreign) as precision:
            inputs = list(map(self._place, self._variables, x))
            given = {id(v): self._copy(v) for v in call.arguments if id(v) not in call.variables}
            for variable, leaf in zip(self._variables, inputs, strict=True):
                # The Function may write to its input.
                given[id(variable)] = leaf if variable.requires_grad else leaf.clone()
            with ExitStack() as stack:
                for kind, dtype in () if self._widen else call.autocast.items():
                    stack.enter_context(torch.autocast(kind, dtype))
                result = call.apply([given[id(value)] for value in call.arguments])
            results = result if isinstance(result, tuple) else [result]
            outputs = [y for y in results if is_inexact(y) and y.requires_grad]
            self._cotangents = self._cotangents or list(map(self._noise, outputs))
            cotangents = [t.clone().requires_grad_(graph) for t in c or self._cotangents]
            # So may its backward.
            slopes = _pull_back(outputs, [t.clone() for t in cotangents], inputs, graph)
            self.rounding = max(self.rounding, precision.rounding)
            yield _Point(inputs, cotangents, [_flat(s) for s in slopes if s.numel()])

    def _place(self, variable: Tensor, values: Tensor) -> Tensor:
        if self._widen or not variable.requires_grad:
            return values.clone().requires_grad_()
        variable.data.copy_(values)
        return variable

    def _copy(self, value: Any) -> Any:
        return value.to(self._dtype(value), copy=True) if isinstance(value, Tensor) else value

    def _dtype(self, tensor: Tensor) -> torch.dtype:
        if not (self._widen and is_inexact(tensor)):
            return tensor.dtype
        return torch.complex128 if tensor.is_complex() else torch.float64

    def _noise(self, like: Tensor) -> Tensor:
        """Of either sign, with magnitudes from 1/2 to 1."""
        shape = (*like.shape, 2) if like.is_complex() else like.shape
        noise = (
            torch.rand(shape, generator=self._generator, dtype=torch.float32, device="cpu") - 0.5
        )
        noise += noise.sign() / 2
        return (torch.view_as_complex(noise) if like.is_complex() else noise).to(
            like.device, like.dtype
        )


def _pull_back(
    outputs: Sequence[Tensor], weights: Sequence[Tensor], sources: Sequence[Tensor], graph: bool
) -> Sequence[Tensor]:
    pairs = [(y, weight) for y, weight in zip(outputs, weights, strict=True) if y.requires_grad]
    if not pairs:
        return list(map(torch.zeros_like, sources))
    live, weights = zip(*pairs, strict=True)
    found = torch.autograd.grad(live, sources, weights, True, graph, allow_unused=True)
    return [torch.zeros_like(x) if g is None else g for x, g in zip(sources, found, strict=True)]


def _flat(tensor: Tensor) -> Tensor:
    tensor = tensor.to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()


def _plain(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [_flat(tensor.detach()).to(torch.float64, copy=True) for tensor in tensors]


def _size(values: Tensor) -> float:
    return float(_plain([values])[0].nan_to_num(0, 0, 0).norm())


def _inner(left: Sequence[Tensor], right: Sequence[Tensor]) -> float:
    return sum(float((a * b).nansum()) for a, b in zip(_plain(left), _plain(right), strict=True))
