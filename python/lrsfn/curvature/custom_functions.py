"""Checking, once per class, that a custom autograd Function has the right second derivative.

A Function that keeps an intermediate on `ctx` has the right gradient and a silently wrong Hessian.
Each is checked alone, because finite differences of a whole model fail at its ReLU kinks.
"""

import functools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction

from lrsfn.curvature.redirect import Redirect
from lrsfn.curvature.replay import Replay

# Relative step and allowed error. Step² and rounding / step are both far below the latter.
_DIFFERENCES = {torch.float64: (1e-5, 1e-3), torch.float32: (3e-3, 2e-2)}

_NAMESPACES = "prims rngprims debug_mode_ops _c10d _dtensor flex_lib mempool streams onnx"
_TORCH_OPERATORS = tuple(f"GeneratedBackwardFor_{name}_" for name in _NAMESPACES.split())

_verdicts: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def is_known_wrong(function: type) -> bool:
    return _verdicts.get(function, False)


@contextmanager
def check_on_first_call() -> Iterator[None]:
    """Give each Function from outside torch a verdict the first time that it is applied.

    `apply` is often bound at import time, so it is `forward` that has to be watched.
    """
    # Every Function, at any depth of inheritance, has its own direct subclass of this one.
    nodes = tuple(map(weakref.ref, BackwardCFunction.__subclasses__()))
    with ExitStack() as stack:
        for reference in _foreign_functions(nodes):
            if (function := reference()) is not None and function not in _verdicts:
                stack.enter_context(_watch(function))
        yield


@functools.lru_cache(1)
def _foreign_functions(nodes: tuple[weakref.ref, ...]) -> list[weakref.ref]:
    functions = filter(None, [getattr(node(), "_forward_cls", None) for node in nodes])
    return [weakref.ref(function) for function in functions if _is_foreign(function)]


def _is_foreign(function: type) -> bool:
    """torch.library makes a Function for each custom operator, and torch has many of its own."""
    if function.__module__.startswith("torch._library."):
        return not function.__name__.startswith(_TORCH_OPERATORS)
    return not function.__module__.startswith("torch.")


def _watch(function: Any) -> Redirect:
    forward = function.forward
    takes_context = function.setup_context is Function.setup_context

    @functools.wraps(forward)
    def watched(*args: Any, **kwargs: Any) -> Any:
        inputs = args[1:] if takes_context else args
        if function not in _verdicts and not kwargs and any(map(_is_variable, inputs)):
            _verdicts[function] = False
            _verdicts[function] = _is_wrong(function, inputs)
        return forward(*args, **kwargs)

    return Redirect(function, "forward", staticmethod(watched))


def _is_variable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.is_floating_point()


def _is_wrong(function: Any, inputs: Sequence[Any]) -> bool:
    # A Function that accepts neither type, or that refuses to run alone, cannot be judged.
    if "Checkpoint" not in function.__name__:
        for dtype in _DIFFERENCES:
            with suppress(Exception), torch.enable_grad():
                return _disagrees(function, inputs, dtype)
    return False


def _disagrees(function: Any, inputs: Sequence[Any], dtype: torch.dtype) -> bool:
    """Whether autograd's derivative of the backward formula differs from a central difference."""
    step, tolerance = _DIFFERENCES[dtype]
    replay, generator = Replay(), torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        return (torch.rand(like.shape, generator=generator, device="cpu") * 2 - 1).to(like)

    def private(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.detach().to(dtype if value.is_floating_point() else value.dtype, copy=True)

    moving = [i for i, value in enumerate(inputs) if _is_variable(value)]
    points = {i: private(inputs[i]) for i in moving}
    # Steps relative to each entry keep it inside the domain of a logarithm or a root.
    directions = {i: point.masked_fill(point == 0, 1) * noise(point) for i, point in points.items()}
    weights: list[Tensor] = []

    def slopes(distance: Tensor | float) -> Tensor:
        moved = {i: (points[i] + distance * directions[i]).requires_grad_() for i in moving}
        arguments = [moved[i].clone() if i in moved else private(v) for i, v in enumerate(inputs)]
        with replay.again():
            result = function.apply(*arguments)
            outputs = list(filter(_is_variable, result if isinstance(result, tuple) else [result]))
            weights[:] = weights or [noise(output).requires_grad_() for output in outputs]
            found = torch.autograd.grad(
                outputs, list(moved.values()), weights, create_graph=True, materialize_grads=True
            )
        return torch.cat([slope.reshape(-1) for slope in found])

    distance = points[moving[0]].new_zeros((), requires_grad=True)
    centre = slopes(distance)
    # Differentiating twice turns autograd's vector-Jacobian product into d(centre)/d(distance).
    dual = torch.zeros_like(centre, requires_grad=True)
    claimed = _derivative(_derivative(centre, distance, dual), dual, None)
    measured = (slopes(step) - slopes(-step)) / (2 * step)
    rounding = 30 * torch.finfo(dtype).eps / step * centre.abs()
    allowed = tolerance * (measured.abs() + measured.abs().mean()) + rounding
    # A kink within the step spoils one side of the difference, and shows as lost smoothness.
    bend = (slopes(step) + slopes(-step) - 2 * centre).abs() / step
    return bool(((claimed - measured).abs() > allowed + bend).any())


def _derivative(output: Tensor, source: Tensor, weight: Tensor | None) -> Tensor:
    if not output.requires_grad:
        return torch.zeros_like(source)
    return torch.autograd.grad(output, source, weight, create_graph=True, materialize_grads=True)[0]
