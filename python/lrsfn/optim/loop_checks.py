"""Training loops that would silently give the curvature the wrong scale."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.amp import GradScaler

from lrsfn.curvature import Layout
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
    found: list[bool] = []

    def before_adding(slopes: object) -> None:
        if not found:
            found.append(may_wait and param.grad is not None and bool(param.grad.any()))

    # A parameter does not keep its node alive, and the hook would go with it.
    node = torch.autograd.graph.get_gradient_edge(param).node
    with node.register_prehook(before_adding):
        yield
    if any(found):
        raise RuntimeError(_OUTSIDE_GRADIENT)
