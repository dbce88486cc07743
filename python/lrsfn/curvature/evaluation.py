"""One call of user code, turned into a loss, a gradient and a Hessian operator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lrsfn.curvature.backward_calls import BackwardCalls
from lrsfn.curvature.general import AutogradHessian
from lrsfn.curvature.graph import DISCONNECTED, GradientGraph
from lrsfn.curvature.layout import Layout
from lrsfn.curvature.operators import Operator
from lrsfn.curvature.second_order import Hooks, forward_pass

Closure = Callable[[], Any]


@dataclass
class Evaluation:
    loss: Tensor  # detached and 0-d; the sum over all backward calls, if there were any
    result: Any  # what the closure returned, detached
    gradient: Tensor | None  # a fresh flat vector
    hessian: Operator | None


class Recording:
    """Watches user code that runs forward and backward. It may be entered several times."""

    def __init__(self, layout: Layout, curvature: bool, compact: bool = True) -> None:
        self.layout, self.curvature, self.compact = layout, curvature, compact
        self._calls = BackwardCalls(keep_graphs=curvature)
        self._hooks: list[Hooks] = []

    @property
    def saw_backward(self) -> bool:
        return bool(self._calls.losses)

    def __enter__(self) -> "Recording":
        if self.curvature:
            self._forward = forward_pass(self._hooks)
            self._forward.__enter__()
        self._calls.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._calls.__exit__()
        if self.curvature:
            self._forward.__exit__(None, None, None)

    def evaluation(self) -> Evaluation:
        """The summed loss, its Hessian if asked for, and the gradient that `.grad` now holds."""
        if not self.saw_backward:
            raise RuntimeError("nothing was recorded; call loss.backward() inside the with block")
        evaluation = self._finish(None, gradient=True)
        evaluation.result = evaluation.loss
        return evaluation

    def _finish(self, result: Any, gradient: bool) -> Evaluation:
        params, losses = self.layout.params, self._calls.losses
        self._calls.losses = []
        with torch.enable_grad():
            loss = sum(losses[1:], losses[0]) if losses else _scalar(result)
            flat = None
            if gradient:
                slopes = [p.grad for p in params] if losses else self._differentiate(loss)
                if all(slope is None for slope in slopes):
                    raise ValueError(DISCONNECTED)
                flat = self.layout.flatten(slopes)
            hessian = None
            if self.curvature:
                hessian = AutogradHessian(GradientGraph(loss, self.layout, self._hooks), "")
        return Evaluation(loss.detach(), _detached(result), flat, hessian)

    def _differentiate(self, loss: Tensor) -> list[Tensor | None]:
        params = self.layout.params
        live = [p for p in params if p.requires_grad]
        if not loss.requires_grad or not live:
            raise ValueError(DISCONNECTED)
        slopes = iter(
            torch.autograd.grad(loss, live, retain_graph=self.curvature, allow_unused=True)
        )
        return [next(slopes) if p.requires_grad else None for p in params]


def evaluate(
    closure: Closure,
    layout: Layout,
    *,
    gradient: bool = True,
    curvature: bool = False,
    compact: bool = True,
) -> Evaluation | None:
    """Call `closure` once. None if it returned None without calling backward.

    With `curvature` and no `gradient` this is a separate Hessian batch, and `.grad` is left as it
    was. `compact=False` keeps the operator in flat coordinates.
    """
    recording = Recording(layout, curvature, compact)
    kept = [(p, p.grad) for p in layout.params] if curvature and not gradient else []
    for p, _ in kept:
        p.grad = None
    try:
        with torch.enable_grad(), recording:
            result = closure()
    finally:
        for p, slope in kept:
            p.grad = slope
    if result is None and not recording.saw_backward:
        return None
    return recording._finish(result, gradient)


def _scalar(result: Any) -> Tensor:
    if not isinstance(result, Tensor):
        raise TypeError(
            f"the closure returned a {type(result).__name__} and did not call backward; "
            "return the loss as a tensor, without .item()"
        )
    if result.numel() != 1 or not result.is_floating_point():
        raise ValueError(
            f"the closure returned {result.dtype} of shape {tuple(result.shape)}; the loss must "
            "be one real number, so reduce it with .mean() or .sum()"
        )
    return result.reshape(()) if result.ndim else result


def _detached(result: Any) -> Any:
    if isinstance(result, Tensor):
        return result.detach()
    if type(result) in (tuple, list):
        return type(result)(map(_detached, result))
    if type(result) is dict:
        return {key: _detached(value) for key, value in result.items()}
    return result
