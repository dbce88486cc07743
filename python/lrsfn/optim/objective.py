"""The user's loss during one step: its values, gradients and Hessian."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lrsfn.curvature import Evaluation, Layout, Operator, Replay, evaluate
from lrsfn.curvature.distributed import Replicas
from lrsfn.curvature.replay import frozen_statistics
from lrsfn.optim.recorder import Recorder

Closure = Callable[[], Any]

_NO_CLOSURE = """\
step() needs the loss's graph, and loss.backward() has freed it. Pass a closure:

    optimizer.step(lambda: criterion(model(x), y))

or record the forward and backward passes:

    optimizer.zero_grad()
    with optimizer.record():
        criterion(model(x), y).backward()
    optimizer.step()

Hugging Face's Trainer needs lrsfn.integrations.transformers.RecordCallback. GradScaler, as in
float16 mixed precision, is not supported: use bfloat16."""

NEEDS_CLOSURE = """\
this optimizer evaluates the loss several times in a step, which record() cannot do. Pass a closure
that runs the whole batch:

    optimizer.step(lambda: criterion(model(x), y))"""

_NO_GRAPH = 'record(hessian="none") keeps no graph; pass step(hessian_closure=...) for the Hessian'


class Objective:
    """Calls the closures. Later calls of `closure` in a step see the first one's dropout masks."""

    def __init__(
        self,
        layout: Layout,
        closure: Closure | None,
        hessian_closure: Closure | None,
        recorder: Recorder | None,
        replicas: Replicas,
        replay: Replay,
    ) -> None:
        if closure is None and recorder is None:
            raise RuntimeError(_NO_CLOSURE)
        for name, given in (("closure", closure), ("hessian_closure", hessian_closure)):
            pieces = given if isinstance(given, list | tuple) else [given]
            if given is not None and not all(map(callable, pieces)):
                raise TypeError(
                    f"{name} is a {type(given).__name__}; pass a function that returns the loss, "
                    "as in optimizer.step(lambda: criterion(model(x), y))"
                )
        self._layout, self._replicas = layout, replicas
        self._closure, self._hessian_closure, self._recorder = closure, hessian_closure, recorder
        self._first_hessian: Operator | None = None
        self._replay, self._can_repeat = replay, False
        self.closure_calls, self._calls_backward = 0, False

    def start(self, curvature: bool, repeats: bool) -> Evaluation | None:
        """The step's first evaluation. `repeats` says that `again` may follow."""
        if self._recorder is not None:
            if repeats:
                raise RuntimeError(NEEDS_CLOSURE)
            first: Evaluation | None = self._finish_recording(self._recorder)
        else:
            assert self._closure is not None
            self._can_repeat = repeats or curvature
            if curvature and not repeats:
                # A second call is too rare here to pay for watching the first.
                self._replay = Replay(self._layout.device)
            with self._replay.first() if repeats else nullcontext():
                first = self._call(self._closure, True, curvature and self._hessian_closure is None)
        if first is not None:
            self._first_hessian, first.hessian = first.hessian, None
            self._calls_backward = first.from_backward
        return first

    def again(self, gradient: bool) -> Evaluation:
        """The same loss at the current weights."""
        self._first_hessian = None
        return self._repeat(gradient, False)

    def hessian(self) -> Operator:
        """The Hessian at the current weights. Its graph lives as long as the caller keeps it."""
        hessian, self._first_hessian = self._first_hessian, None
        if self._hessian_closure is not None:
            # Its random numbers are its own: replayed, they would draw the same batch for ever.
            with_new_batch = frozen_statistics()
            hessian = self._required(self._hessian_closure, with_new_batch, False, True).hessian
        elif hessian is None:
            hessian = self._repeat(False, True).hessian
        assert hessian is not None
        return hessian

    def hessian_samples(self) -> Iterator[Operator]:
        """Without end: a new call of `hessian_closure` each time, or else the one Hessian."""
        if self._hessian_closure is None:
            return itertools.repeat(self.hessian())
        return iter(self.hessian, None)

    def _finish_recording(self, recorder: Recorder) -> Evaluation:
        """A closure, if there is one, is the last batch."""
        if self._closure is not None:
            self.closure_calls += 1
            with self._replicas.watching(), torch.enable_grad():
                result = recorder.run(self._closure)
        evaluation = recorder.evaluation()
        if self._closure is not None:
            evaluation.result = result.detach() if isinstance(result, Tensor) else result
        self._replicas.average(evaluation, self._layout)
        return evaluation

    def _repeat(self, gradient: bool, curvature: bool) -> Evaluation:
        if self._closure is None or not self._can_repeat:
            raise RuntimeError(_NO_GRAPH)
        # The loop may zero the gradient outside the closure.
        if self._calls_backward:
            for p in self._layout.params:
                p.grad = None
        return self._required(self._closure, self._replay.again(), gradient, curvature)

    def _required(
        self, closure: Closure, scope: AbstractContextManager[None], gradient: bool, curvature: bool
    ) -> Evaluation:
        with scope:
            evaluation = self._call(closure, gradient, curvature)
        if evaluation is None:
            raise ValueError("a closure returned None in the middle of a step; return the loss")
        return evaluation

    def _call(self, closure: Closure, gradient: bool, curvature: bool) -> Evaluation | None:
        self.closure_calls += 1
        # An autocast block around the step would go on using its casts of the old weights.
        torch.clear_autocast_cache()
        with self._replicas.watching():
            evaluation = evaluate(closure, self._layout, gradient=gradient, curvature=curvature)
        self._replicas.average(evaluation, self._layout)
        return evaluation
