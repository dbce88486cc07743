"""Work in the paper's unit, which does not depend on the hardware."""

from collections.abc import Callable
from typing import TypeVar

from lrsfn.arguments import integer

Result = TypeVar("Result")


class Work:
    """Counts evaluations: one example's loss or gradient is one, and so is its Hessian product."""

    def __init__(self, examples: int) -> None:
        integer(1).check("examples", examples)
        self.examples, self.evaluations = examples, 0

    @property
    def epochs(self) -> float:
        """Epoch-equivalent work."""
        return self.evaluations / self.examples

    def add(self, passes: int, batch_size: int) -> None:
        """Count gradients or Hessian products, such as `last_step.hessian_products`."""
        integer(0).check("passes", passes)
        integer(1).check("batch_size", batch_size)
        self.evaluations += passes * batch_size

    def counted(self, closure: Callable[[], Result], batch_size: int) -> Callable[[], Result]:
        """`closure`, counting each of its calls, as a line search makes several."""

        def call() -> Result:
            self.add(1, batch_size)
            return closure()

        return call
