"""What `record()` gathers between two steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from lrsfn.curvature import Evaluation, Layout, Recording
from lrsfn.curvature.operators import Hessian
from lrsfn_kernels.backends.interface import Backend

HessianBatches = Literal["all", "first", "none"]


class Recorder:
    """The loss sums all batches. The Hessian is scaled up from those that kept their graphs."""

    def __init__(self, layout: Layout, curvature: bool, hessian: HessianBatches) -> None:
        self.layout, self.is_open = layout, False
        self._keeps_all = hessian == "all"
        self._kept = Recording(layout, curvature and hessian != "none")
        self._others = Recording(layout, False)
        self._losses: list[Tensor] = []  # one for each batch
        self._kept_batches = 0

    @property
    def is_empty(self) -> bool:
        return not self._losses

    @contextmanager
    def batch(self) -> Iterator[None]:
        keeps = self._keeps_all or not self._kept_batches
        self._current = recording = self._kept if keeps else self._others
        self._start, self.is_open = len(recording.losses), True
        try:
            with recording:
                yield
        finally:
            self.is_open = False
        if losses := [loss.detach() for loss in recording.losses[self._start :]]:
            self._losses.append(sum(losses[1:], losses[0]))
            self._kept_batches += keeps

    def run(self, closure: Callable[[], Any]) -> Any:
        """A closure as one more batch. A loss that it only returns joins `.grad` like the rest."""
        with self.batch():
            result = closure()
            if isinstance(result, Tensor) and len(self._current.losses) == self._start:
                result.backward()
        return result

    def forget(self) -> None:
        """The gradient so far has been discarded, from inside a batch."""
        self._losses, self._start = [], 0
        self._current.losses.clear()
        # Otherwise this batch keeps no graph, and the old one, at the same weights, must serve.
        if self._current is self._kept:
            self._kept_batches = 0

    def evaluation(self) -> Evaluation:
        if self.is_empty:
            raise RuntimeError("nothing was recorded; call loss.backward() inside the with block")
        evaluation = self._kept.evaluation()
        evaluation.result = evaluation.loss = sum(self._losses[1:], self._losses[0])
        factor = len(self._losses) / self._kept_batches
        if evaluation.hessian is not None and factor != 1:
            evaluation.hessian = _Multiple(evaluation.hessian, self.layout, factor)
        return evaluation


class _Multiple(Hessian):
    def __init__(self, hessian: Hessian, layout: Layout, factor: float) -> None:
        super().__init__(hessian.coordinates, layout, hessian.paths)
        self._hessian, self._factor = hessian, factor

    def expect(self, products: int, compact: bool = False) -> None:
        self._hessian.expect(products, compact)
        self.coordinates = self._hessian.coordinates

    def chunk_rows(self, rank: int) -> int:
        return self._hessian.chunk_rows(rank)

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        self._hessian.multiply(rows, out)
        torch.mul(out, self._factor, out=out)

    def compress(self, block: Tensor, backend: Backend) -> Tensor:
        return self._hessian.compress(block, backend) * self._factor
