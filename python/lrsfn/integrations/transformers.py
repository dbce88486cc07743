"""Hugging Face's Trainer, which never passes a closure."""

from typing import Any, Literal

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from lrsfn.arguments import one_of
from lrsfn.optim.base import CurvatureOptimizer
from lrsfn.optim.lrsfn import LRSFN


class RecordCallback(TrainerCallback):
    """`trainer.add_callback(RecordCallback(trainer))` runs each batch inside `record()`.

    With accumulation, the Hessian comes from the "first" batch of a step, scaled to the whole, or
    from "all" of them, which keeps all their graphs on the steps that refresh it.
    """

    def __init__(self, trainer: Trainer, hessian: Literal["first", "all"] = "first") -> None:
        one_of("first", "all").check("hessian", hessian)
        self._trainer, self._hessian = trainer, hessian
        self._training_step = trainer.training_step

    @property
    def _optimizer(self) -> Any:
        """The one inside Accelerate's wrappers."""
        optimizer: Any = self._trainer.optimizer
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        return optimizer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        # No callback hears of an exception, so a block opened in one could be left open.
        if isinstance(self._optimizer, CurvatureOptimizer):
            vars(self._trainer)["training_step"] = self._recorded_step

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        vars(self._trainer)["training_step"] = self._training_step

    def _recorded_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._optimizer.record(self._hessian):
            return self._training_step(*args, **kwargs)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Only rank 0 saves, and a sharded basis needs every rank's help before that."""
        # Saving the best model is decided later, after an evaluation.
        if (control.should_save or control.should_evaluate) and isinstance(self._optimizer, LRSFN):
            self._optimizer.consolidate_state_dict()

    on_epoch_end = on_step_end
