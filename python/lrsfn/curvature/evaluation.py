"""One call of user code, turned into a loss, a gradient and a Hessian operator."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lrsfn.curvature.backward_calls import BackwardCalls
from lrsfn.curvature.differences import Differenced, DifferenceHessian
from lrsfn.curvature.graph import DISCONNECTED, GradientGraph
from lrsfn.curvature.layout import Layout
from lrsfn.curvature.operators import Hessian
from lrsfn.curvature.pieces import PiecewiseHessian
from lrsfn.curvature.replay import Replay, watch_norms
from lrsfn.curvature.returned_loss import settle
from lrsfn.curvature.second_order import (
    Seen,
    backward_pass,
    forward_pass,
    parameter_hooks,
    silenced,
)
from lrsfn.curvature.selection import DeferredHessian
from lrsfn_kernels.blocks import no_autocast

Closure = Callable[[], Any]
Loss = Closure | Sequence[Closure]


@dataclass
class Evaluation:
    loss: Tensor  # detached and 0-d; the sum over all backward calls, if there were any
    result: Any  # what the closure returned, detached
    gradient: Tensor | None  # a fresh flat vector
    hessian: Hessian | None
    from_backward: bool = False  # the gradient is what the user's backward left in `.grad`
    unused: frozenset[int] = frozenset()  # the parameters that got no gradient


class Recording:
    """Watches user code that runs forward and backward. It may be entered several times.

    With `curvature`, the graphs of all its entries live until `evaluation()`.
    """

    def __init__(self, layout: Layout, curvature: bool) -> None:
        self.layout = layout
        self.calls = BackwardCalls(layout.params, keep_graphs=curvature)
        self._seen = Seen()

    @property
    def curvature(self) -> bool:
        return self.calls.keep_graphs

    def __enter__(self) -> "Recording":
        if self.curvature:
            self._forward = forward_pass(self._seen)
            self._forward.__enter__()
        self.calls.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self.calls.__exit__()
        if self.curvature:
            self._forward.__exit__(None, None, None)

    def evaluation(self, sample: Sequence[Tensor] = ()) -> Evaluation:
        """The summed loss, its Hessian if asked for, and the gradient that `.grad` now holds.

        Given a `sample` of the losses, the Hessian is that of their sum.
        """
        if not self.calls.counted:
            raise RuntimeError(
                "nothing was recorded; call loss.backward() inside the with block, on a loss that "
                "depends on the parameters, and zero_grad() only before that"
            )
        with torch.enable_grad():
            evaluation = self._finish(None, True, sample)
        evaluation.result = evaluation.loss
        return evaluation

    def _finish(self, result: Any, gradient: bool, sample: Sequence[Tensor] = ()) -> Evaluation:
        losses, seen = self.calls.losses, self._seen
        self.calls.counted, self._seen = [], Seen()
        slopes: Sequence[Tensor | None] = ()
        loss = _total(losses, result)
        if self.curvature:
            graph = GradientGraph(_total(sample, None) if sample else loss, self.layout, seen)
        if gradient and losses:
            slopes = [p.grad for p in self.layout.params]
        elif gradient and self.curvature and not graph.hooks():
            slopes = graph.gradients
        elif gradient and self.curvature:
            with backward_pass(replace(seen, hooks=[], recomputes=True), self.layout.device):
                slopes = _differentiate(loss, self.layout, keep_graph=True)
        elif gradient:
            slopes = _differentiate(loss, self.layout)
        flat = _flat(self.layout, slopes) if gradient else None
        hessian = DeferredHessian(graph) if self.curvature else None
        unused = frozenset(index for index, slope in enumerate(slopes) if slope is None)
        return Evaluation(loss.detach(), _detached(result), flat, hessian, bool(losses), unused)


def evaluate(
    closure: Loss,
    layout: Layout,
    *,
    gradient: bool = True,
    curvature: bool = False,
) -> Evaluation | None:
    """Call `closure` once. None if it returned None without calling backward.

    With `curvature` and no `gradient` this is a separate Hessian batch, and `.grad` is left as it
    was. The losses of a sequence of closures add; its operator calls them again, one at a time, in
    each pass.
    """
    if not callable(closure):
        return _evaluate_pieces(closure, layout, gradient, curvature)
    if curvature and not gradient:
        with _without_gradients(layout):
            return _evaluate(closure, Recording(layout, True), False)
    return _evaluate(closure, Recording(layout, curvature), gradient)


def _evaluate(closure: Closure, recording: Recording, gradient: bool) -> Evaluation | None:
    if recording.curvature and isinstance(closure, Differenced):
        layout, replay = recording.layout, Replay(recording.layout.device)
        with replay.first(), watch_norms:
            evaluation = evaluate(closure, layout, gradient=gradient)
        if evaluation is not None:
            slope = functools.partial(_plain_gradient, closure, layout, replay)
            evaluation.hessian = DifferenceHessian(slope, layout)
        return evaluation
    with torch.set_grad_enabled(True):
        with recording:
            result = closure()
        settle(recording.calls, result)
        if recording.calls.all_missed and not isinstance(result, Tensor):
            raise ValueError(DISCONNECTED)
        if result is None and not recording.calls.counted:
            return None
        return recording._finish(result, gradient)


def hessian_of(closure: Loss, layout: Layout) -> Hessian:
    evaluation = evaluate(closure, layout, gradient=False, curvature=True)
    if evaluation is None or evaluation.hessian is None:
        raise ValueError("the closure returned None; it must return the loss")
    return evaluation.hessian


def _evaluate_pieces(closures: Any, layout: Layout, gradient: bool, curvature: bool) -> Evaluation:
    if not isinstance(closures, Sequence) or not closures or not all(map(callable, closures)):
        raise TypeError(
            f"the closure is a {type(closures).__name__}; pass a function that returns the loss, "
            "or a list of such functions whose losses add"
        )

    def build(closure: Closure, replay: Replay) -> Hessian:
        with replay.again():
            return hessian_of(closure, layout)

    builders, losses, flat, unused = [], [], None, frozenset(range(len(layout.params)))
    for closure in closures:
        replay = Replay(layout.device) if curvature else None
        if replay is not None:
            builders.append(functools.partial(build, closure, replay))
        with _without_gradients(layout), watch_norms, replay.first() if replay else nullcontext():
            piece = evaluate(closure, layout, gradient=gradient)
        if piece is None:
            raise ValueError("a closure in the list returned None; each must return its loss")
        losses.append(piece.loss)
        unused &= piece.unused
        if piece.gradient is not None:
            flat = piece.gradient if flat is None else flat.add_(piece.gradient)
    loss = _total(losses, None)
    hessian = PiecewiseHessian(builders, layout) if curvature else None
    return Evaluation(loss, loss, flat, hessian, unused=unused)


def _plain_gradient(closure: Closure, layout: Layout, replay: Replay) -> Tensor:
    """The gradient of the loss itself, whatever the closure or its hooks do to `.grad`."""
    calls = BackwardCalls(layout.params, keep_graphs=True)
    with replay.again(), _without_gradients(layout), torch.enable_grad():
        with calls:
            result = closure()
        settle(calls, result)
        with silenced(parameter_hooks(layout.params)):
            return _flat(layout, _differentiate(_total(calls.losses, result), layout))


@contextmanager
def _without_gradients(layout: Layout) -> Iterator[None]:
    kept = [p.grad for p in layout.params]
    for p in layout.params:
        p.grad = None
    try:
        yield
    finally:
        for p, slope in zip(layout.params, kept, strict=True):
            p.grad = slope


def _differentiate(loss: Tensor, layout: Layout, keep_graph: bool = False) -> list[Tensor | None]:
    live = [p for p in layout.params if p.requires_grad]
    if not loss.requires_grad or not live:
        raise ValueError(DISCONNECTED)
    # Autocast would also lower the backward pass of what the closure kept in full precision.
    with no_autocast(layout.device):
        slopes = iter(torch.autograd.grad(loss, live, retain_graph=keep_graph, allow_unused=True))
    return [next(slopes) if p.requires_grad else None for p in layout.params]


def _flat(layout: Layout, slopes: Sequence[Tensor | None]) -> Tensor:
    if all(slope is None for slope in slopes):
        raise ValueError(DISCONNECTED)
    return layout.flatten(slopes)


def _total(losses: Sequence[Tensor], result: Any) -> Tensor:
    """The sum of the losses that backward was called on, or else the closure's result."""
    if losses:
        return sum(losses[1:], losses[0])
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
