"""Seeing the `backward` calls that user code makes, at no cost to its other operations.

A TorchFunctionMode would see them too, but it taxes every operation of a closure that may run
thousands of times. `Tensor.backward` looks `torch.autograd.backward` up at each call, so that name
is redirected while any thread watches; other threads pass straight through.
"""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lrsfn.curvature.redirect import Redirect

_thread = threading.local()


class BackwardCalls:
    """Collects the losses that `backward` is called on, and keeps their graphs if asked to."""

    def __init__(self, keep_graphs: bool) -> None:
        self.keep_graphs = keep_graphs
        self.losses: list[Tensor] = []

    def __enter__(self) -> None:
        self._outer = getattr(_thread, "calls", None)
        _thread.calls = self
        _redirect.__enter__()

    def __exit__(self, *error: object) -> None:
        _thread.calls = self._outer
        _redirect.__exit__()

    def add(self, tensors: Sequence[Tensor], weights: Sequence[Tensor | None]) -> None:
        if not self.keep_graphs:
            tensors = [tensor.detach() for tensor in tensors]
        with torch.enable_grad() if self.keep_graphs else nullcontext():
            for tensor, weight in zip(tensors, weights, strict=True):
                self.losses.append((tensor if weight is None else tensor * weight.detach()).sum())


def _watched_backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    *rest: Any,
    **more: Any,
) -> None:
    calls: BackwardCalls | None = getattr(_thread, "calls", None)
    if calls is None:
        return _redirect.original(tensors, grad_tensors, retain_graph, *rest, **more)
    # Calls made from inside this one, as by reentrant checkpointing, are not the user's.
    _thread.calls = None
    try:
        _redirect.original(tensors, grad_tensors, calls.keep_graphs or retain_graph, *rest, **more)
    finally:
        _thread.calls = calls
    roots = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if grad_tensors is None or isinstance(grad_tensors, Tensor):
        grad_tensors = [grad_tensors] * len(roots)
    return calls.add(roots, grad_tensors)


_redirect = Redirect(torch.autograd, "backward", _watched_backward)
