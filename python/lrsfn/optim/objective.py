"""The user's loss during one step: its values, gradients and Hessian."""

from collections.abc import Callable
from typing import Any

import torch

from lrsfn.curvature import Evaluation, Layout, Operator, Recording, Replay, evaluate

Closure = Callable[[], Any]

_NO_CLOSURE = """\
step() needs the loss's graph, and loss.backward() has freed it. Pass a closure:

    optimizer.step(lambda: criterion(model(x), y))

or record the forward and backward passes:

    optimizer.zero_grad()
    with optimizer.record():
        criterion(model(x), y).backward()
    optimizer.step()"""

_NEEDS_CLOSURE = """\
this optimizer evaluates the loss several times in a step, which record() cannot do. Pass a closure:

    optimizer.step(lambda: criterion(model(x), y))"""


class Objective:
    """Calls the closures. Later calls in a step see the first one's dropout masks."""

    def __init__(
        self,
        layout: Layout,
        closure: Closure | None,
        hessian_closure: Closure | None,
        recording: Recording | None,
        compact: bool,
    ) -> None:
        if closure is None and recording is None:
            raise RuntimeError(_NO_CLOSURE)
        if closure is not None and not callable(closure):
            raise TypeError(
                f"closure is a {type(closure).__name__}; pass a function that returns the loss, "
                "as in optimizer.step(lambda: criterion(model(x), y))"
            )
        self._layout, self._compact, self._recording = layout, compact, recording
        self._closure, self._hessian_closure = closure, hessian_closure
        self._first_hessian: Operator | None = None
        self.closure_calls = 0

    def start(self, curvature: bool, repeats: bool) -> Evaluation | None:
        """The step's first evaluation. `repeats` says that `again` may follow."""
        if repeats and self._closure is None:
            raise RuntimeError(_NEEDS_CLOSURE)
        if repeats or self._hessian_closure is not None:
            self._replay = Replay()
        if self._closure is None:
            assert self._recording is not None
            first: Evaluation | None = self._recording.evaluation()
        else:
            first = self._call(self._closure, True, curvature and self._hessian_closure is None)
        if first is not None:
            self._first_hessian, first.hessian = first.hessian, None
        return first

    def again(self, gradient: bool) -> Evaluation:
        """The same loss at the current weights."""
        self._first_hessian = None
        return self._repeat(self._closure, gradient, False)

    def hessian(self) -> Operator:
        """The Hessian at the current weights. Its graph lives as long as the caller keeps it."""
        hessian, self._first_hessian = self._first_hessian, None
        if hessian is None or self._hessian_closure is not None:
            hessian = self._repeat(self._hessian_closure or self._closure, False, True).hessian
        assert hessian is not None
        return hessian

    def _repeat(self, closure: Closure | None, gradient: bool, curvature: bool) -> Evaluation:
        assert closure is not None
        with self._replay.again():
            evaluation = self._call(closure, gradient, curvature)
        if evaluation is None:
            raise ValueError("a closure returned None in the middle of a step; return the loss")
        return evaluation

    def _call(self, closure: Closure, gradient: bool, curvature: bool) -> Evaluation | None:
        self.closure_calls += 1
        # An autocast block around the step would go on using its casts of the old weights.
        torch.clear_autocast_cache()
        return evaluate(
            closure, self._layout, gradient=gradient, curvature=curvature, compact=self._compact
        )
