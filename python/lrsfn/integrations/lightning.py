"""Gradient accumulation in Lightning. Without accumulation, no callback is needed."""

from contextlib import ExitStack
from typing import Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer

from lrsfn.arguments import one_of
from lrsfn.optim.base import CurvatureOptimizer


class RecordCallback(Callback):
    """Records the batches that Lightning runs before the one in its closure.

    The Hessian comes from the "first" batch of a step, scaled to the whole, or from "all" of them,
    which keeps all their graphs on the steps that refresh it.
    """

    def __init__(self, hessian: Literal["first", "all"] = "first") -> None:
        one_of("first", "all").check("hessian", hessian)
        self._hessian, self._block = hessian, ExitStack()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if pl_module.automatic_optimization and trainer.fit_loop._should_accumulate():
            optimizer = trainer.optimizers[0]
            if isinstance(optimizer, CurvatureOptimizer):
                self._block.enter_context(optimizer.record(self._hessian))

    def on_train_batch_end(self, *_: Any) -> None:
        self._block.close()

    def on_train_epoch_end(self, *_: Any) -> None:
        """A module can end the epoch between a batch's start and its end."""
        self._block.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._block.__exit__(type(exception), exception, exception.__traceback__)
