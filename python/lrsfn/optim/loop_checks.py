"""Training loops that would silently lose a gradient, or give the curvature the wrong scale."""

import functools
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from lrsfn.curvature import Layout
from lrsfn.curvature.backward_calls import has_values
from lrsfn.curvature.redirect import Redirect

SCALER = (
    "GradScaler is not supported: float16 Hessian products overflow with its scale and underflow "
    "without it; use bfloat16 autocast, which needs no scaler"
)
_OUTSIDE_GRADIENT = (
    "backward() added to a gradient from outside this step, whose curvature the optimizer has not "
    "seen; call optimizer.zero_grad() first, or, to accumulate, run every batch inside "
    "optimizer.record() (in Lightning, add lrsfn.integrations.lightning.RecordCallback())"
)
LATE_GRADIENT = (
    "backward() added to the gradient after a record() block, so the optimizer has not seen its "
    "curvature; call optimizer.zero_grad(), and run every backward() of a step inside "
    "optimizer.record()"
)
_UNSEEN_LOSS = """\
.grad holds a gradient whose loss this step did not see: the closure returned None and did not call
backward, as the empty one of Lightning's manual optimization does. Run forward and backward inside
the closure, or record them:

    optimizer.zero_grad()
    with optimizer.record():
        criterion(model(x), y).backward()  # in Lightning, self.manual_backward(...)
    optimizer.step()

To skip the step instead, call optimizer.zero_grad() first."""

_thread = threading.local()


def _watched_scale(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
    if scaler.is_enabled() and getattr(_thread, "refusing", False):
        raise RuntimeError(SCALER)
    return _scale.original(scaler, *args, **kwargs)


_scale = Redirect(GradScaler, "scale", _watched_scale)


@contextmanager
def refusing_scalers() -> Iterator[None]:
    outer, _thread.refusing = getattr(_thread, "refusing", False), True
    try:
        with _scale:
            yield
    finally:
        _thread.refusing = outer


@contextmanager
def refusing_outside_gradients(layout: Layout, may_wait: bool) -> Iterator[None]:
    """One parameter stands for all. Telling a zeroed gradient from an old one waits for a GPU."""
    param = next((p for p in reversed(layout.params) if p.grad is not None), None)
    if param is None:
        yield
        return
    is_outside: bool | None = None  # unknown until a backward call adds to it

    def before_adding(slopes: object) -> None:
        nonlocal is_outside
        # An inner loop may add to an old gradient that the closure then discards.
        if is_outside is not False:
            is_outside = may_wait and has_values(param.grad)

    # A parameter does not keep its node alive, and the hook would go with it.
    node = torch.autograd.graph.get_gradient_edge(param).node
    with node.register_prehook(before_adding):
        yield
    if is_outside and has_values(param.grad):
        raise RuntimeError(_OUTSIDE_GRADIENT)


class Additions:
    """While it lives, `reached` gathers the parameters whose `.grad` a backward call adds to.

    A gradient's version would not tell that from clipping.
    """

    def __init__(self, params: Iterable[Tensor]) -> None:
        self.reached: set[int] = set()
        # A parameter does not keep its node alive, and DDP keeps it for ever.
        self._nodes, hooks = [], ExitStack()
        for index, param in enumerate(params):
            if param.requires_grad:
                self._nodes.append(node := torch.autograd.graph.get_gradient_edge(param).node)
                note = functools.partial(_note_addition, self.reached, index)
                hooks.enter_context(node.register_prehook(note))
        weakref.finalize(self, hooks.close)


def _note_addition(reached: set[int], index: int, slopes: tuple[Tensor | None]) -> None:
    if slopes[0] is not None:
        reached.add(index)


@torch._disable_dynamo
def refuse_compiled_block() -> None:
    """The compiler would take an error in code that it traces for a reason not to trace it."""
    raise RuntimeError(
        "record() is inside a compiled function, whose backward pass has no second derivative; "
        "compile the model instead, or pass the block to step() as a closure"
    )


class SpentGradients:
    """The gradients that the last step used, which a later one may pass over."""

    def __init__(self, params: Iterable[Tensor] = ()) -> None:
        slopes = [slope for p in params if (slope := p.grad) is not None]
        self._spent = {id(slope): (weakref.ref(slope), slope._version) for slope in slopes}

    def refuse_others(self, params: Iterable[Tensor]) -> None:
        """For a step that saw no loss."""
        if any(
            not self._is_spent(p.grad) and has_values(p.grad) for p in params if p.grad is not None
        ):
            raise RuntimeError(_UNSEEN_LOSS)

    def _is_spent(self, slope: Tensor) -> bool:
        spent = self._spent.get(id(slope))
        return spent is not None and spent[0]() is slope and spent[1] == slope._version
