"""What `record()` gathers between two steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from lrsfn.curvature import Evaluation, Layout, Recording
from lrsfn.curvature.operators import Hessian
from lrsfn.curvature.returned_loss import settle
from lrsfn.optim.loop_checks import LATE_GRADIENT, Additions
from lrsfn_kernels.backends.interface import Backend

HessianBatches = Literal["all", "first", "none"]


class Recorder:
    """The loss sums all batches. With "first", the Hessian is scaled up from one of them."""

    def __init__(self, layout: Layout, curvature: bool, hessian: HessianBatches) -> None:
        self.layout, self.is_open = layout, False
        self._curvature, self._samples = curvature and hessian != "none", hessian == "first"
        self._recording = Recording(layout, self._curvature)
        self._calls = self._recording.calls
        # The losses of the batch that stands for all. If their gradient is discarded from inside a
        # later batch, that one has no graph, so these, at the same weights, must still serve.
        self._sample: list[Tensor] = []
        self._additions: Additions | None = None
        # For each parameter that a backward call outside the batches reached, the batch before it.
        self._late: dict[int, int] = {}

    @property
    def is_empty(self) -> bool:
        return not self._calls.counted

    def drop_discarded(self, read_values: bool) -> None:
        self._calls.drop_discarded(read_values)

    def forget(self) -> None:
        """The gradient so far has been discarded, from inside a batch."""
        self._calls.counted.clear()

    @contextmanager
    def batch(self) -> Iterator[None]:
        self._note_late_calls()
        self._calls.batch += 1
        self._calls.keep_graphs = keeps = self._curvature and not self._sample
        self.is_open = True
        try:
            with self._recording:
                yield
        finally:
            self.is_open = False
        if keeps and self._samples:
            self._calls.drop_discarded(read_values=False)
            self._sample = self._calls.losses
        self._additions = self._additions or Additions(self.layout.params)
        self._additions.reached.clear()

    def _note_late_calls(self) -> None:
        if self._additions is not None:
            self._late |= dict.fromkeys(self._additions.reached, self._calls.batch)

    def _refuse_late_calls(self) -> None:
        """One is harmless if it has been discarded, alone or with the batches before it."""
        self._note_late_calls()
        self._additions = None
        for index, batch in self._late.items():
            is_kept = any(call.batch <= batch for call in self._calls.counted)
            if is_kept and self.layout.params[index].grad is not None:
                raise RuntimeError(LATE_GRADIENT)

    def run(self, closure: Callable[[], Any]) -> Any:
        """A closure as one more batch. A loss that it only returns joins `.grad` like the rest."""
        with self.batch():
            result = closure()
            if self._batch_has_loss():
                settle(self._calls, result)
            if isinstance(result, Tensor) and not self._batch_has_loss():
                result.backward()
        return result

    def _batch_has_loss(self) -> bool:
        return any(call.batch == self._calls.batch for call in self._calls.counted)

    def evaluation(self) -> Evaluation:
        self._calls.keep_graphs = self._curvature
        self._calls.drop_discarded(read_values=False)
        self._refuse_late_calls()
        batches = len({call.batch for call in self._calls.counted})
        evaluation = self._recording.evaluation(self._sample)
        if evaluation.hessian is not None and self._sample and batches > 1:
            evaluation.hessian = _Multiple(evaluation.hessian, self.layout, batches)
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
