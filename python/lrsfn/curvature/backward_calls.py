"""Seeing the `backward` calls that user code makes, at no cost to its other operations.

A TorchFunctionMode would see them too, but it taxes every operation of a closure that may run
thousands of times. `Tensor.backward` looks `torch.autograd.backward` up at each call, so that name
is redirected while any thread watches; other threads pass straight through.

A call counts for as long as some parameter's `.grad` holds what it added.
"""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lrsfn.curvature.redirect import Redirect

Mark = tuple[int, int] | None  # a gradient's id and version

_SAMPLED_ELEMENTS = 1024

_thread = threading.local()


@dataclass
class Call:
    loss: Tensor
    reached: set[int]  # the parameters whose `.grad` holds its gradient
    batch: int
    # The graph's roots, and whether the user kept its buffers.
    roots: list[Any]
    is_retained: bool


class BackwardCalls:
    """Collects the losses behind the `.grad` of `params`, and keeps their graphs if asked to."""

    def __init__(self, params: Sequence[Tensor], keep_graphs: bool) -> None:
        self.params, self.keep_graphs = params, keep_graphs
        self.counted: list[Call] = []
        self.batch = 0  # a label for the calls to come
        self._made = self._reached = False
        # The gradients as the last call left them. They are held so that their ids stay their own.
        self._slopes: list[Tensor | None] = []
        self._marks: list[Mark] = []
        self._sample: Tensor | None = None

    @property
    def losses(self) -> list[Tensor]:
        return [call.loss for call in self.counted]

    @property
    def all_missed(self) -> bool:
        """Whether there were calls, and none of them reached a parameter."""
        return self._made and not self._reached

    def __enter__(self) -> None:
        self._outer = getattr(_thread, "calls", None)
        _thread.calls = self
        _redirect.__enter__()

    def __exit__(self, *error: object) -> None:
        _thread.calls = self._outer
        _redirect.__exit__()

    def drop_discarded(self, read_values: bool) -> None:
        """Forget the calls whose gradient is gone.

        Only its values tell a gradient that was zeroed from one that was clipped. On a GPU, reading
        them waits, so it is done only for a gradient that has been written to.
        """
        if not self.counted:
            return
        slopes = [p.grad for p in self.params]
        gone = {index for index, slope in enumerate(slopes) if slope is None}
        if read_values:
            # A write through `.data` leaves the version as it was.
            all_suspect = self._sample is not None and not self._sample.any()
            for index, (slope, mark) in enumerate(zip(slopes, _marks(slopes), strict=True)):
                if (all_suspect or mark != self._marks[index]) and not has_values(slope):
                    gone.add(index)
        if gone:
            for call in self.counted:
                call.reached -= gone
            self.counted = [call for call in self.counted if call.reached]
        if not self.counted:
            self._slopes, self._sample = [], None

    def run(self, tensors: Any, weights: Any, retain_graph: Any, *rest: Any, **more: Any) -> None:
        self.drop_discarded(read_values=True)
        before = [p.grad for p in self.params]
        marks = _marks(before)
        _redirect.original(tensors, weights, self.keep_graphs or retain_graph, *rest, **more)
        self._slopes = slopes = [p.grad for p in self.params]
        self._marks, self._made = _marks(slopes), True
        reached = {
            index for index, mark in enumerate(self._marks) if mark not in (None, marks[index])
        }
        if not reached:
            return
        self._reached, self._sample = True, _nonzero_sample(slopes[max(reached)])
        roots = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if len(self.counted) > 1:
            self.counted[-1].roots = []  # those of the first and the last call are enough
        is_retained = bool(retain_graph or more.get("create_graph") or (rest and rest[0]))
        nodes = [root.grad_fn for root in roots]
        self.counted.append(
            Call(self._loss(roots, weights), reached, self.batch, nodes, is_retained)
        )

    def _loss(self, roots: list[Tensor], weights: Any) -> Tensor:
        if weights is None or isinstance(weights, Tensor):
            weights = [weights] * len(roots)
        total = None
        with torch.enable_grad() if self.keep_graphs else nullcontext():
            for root, weight in zip(roots, weights, strict=True):
                term = root if self.keep_graphs else root.detach()
                term = (term if weight is None else term * weight.detach()).sum()
                total = term if total is None else total + term
        assert total is not None
        return total


def has_values(slope: Tensor | None) -> bool:
    """Whether a gradient is there and not zero."""
    return slope is not None and bool(
        (slope.coalesce().values() if slope.is_sparse else slope).any()
    )


def _marks(slopes: Sequence[Tensor | None]) -> list[Mark]:
    return [None if slope is None else (id(slope), slope._version) for slope in slopes]


def _nonzero_sample(slope: Tensor | None) -> Tensor | None:
    """A short view of a gradient on the CPU, unless it is zero."""
    if slope is None or not slope.is_cpu or slope.is_sparse:
        return None
    if slope.numel() > _SAMPLED_ELEMENTS:
        slope = slope.as_strided((_SAMPLED_ELEMENTS,), (1,))
    return slope if slope.count_nonzero().item() else None  # four times as quick as any()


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
        return calls.run(tensors, grad_tensors, retain_graph, *rest, **more)
    finally:
        _thread.calls = calls


_redirect = Redirect(torch.autograd, "backward", _watched_backward)
