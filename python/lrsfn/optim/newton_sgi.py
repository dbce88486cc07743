"""Newton's system solved by a stochastic gradient iteration."""

from typing import Literal

from torch.optim.optimizer import ParamsT

from lrsfn.arguments import NON_NEGATIVE, POSITIVE, integer, one_of
from lrsfn.curvature.distributed import GroupOption
from lrsfn.linalg.combination import Combination
from lrsfn.linalg.lanczos import extreme_eigenvalues
from lrsfn.linalg.vectors import product
from lrsfn.optim.base import CurvatureOptimizer
from lrsfn.optim.parts import Direction, Length, Options, Point, Step
from lrsfn.optim.solved import LENGTHS, SEARCH, SolvedDirection, oriented
from lrsfn.optim.status import Status
from lrsfn_kernels.blocks import probe_key

_LANCZOS_STEPS = 4


class IteratedDirection(SolvedDirection):
    def solve(self, step: Step, point: Point) -> Combination:
        options, gradient, image = step.options, point.gradient, self.zeros()
        self.damping = damping = float(options["damping"])
        samples, automatic = step.objective.hessian_samples(), options["inner_lr"] == "auto"
        if automatic:
            key = probe_key(options["seed"], 0, self.layout.device)
            values = extreme_eigenvalues(next(samples), _LANCZOS_STEPS, self.backend, key)
            step.hessian_products += len(values)
            step.guard.require_finite(values[0], Status.NON_FINITE_CURVATURE)
            self.eigenvalues = values[:1]
            rate = 1 / (abs(values[0].item()) + damping or 1.0)
        else:
            rate = float(options["inner_lr"])
        vector = gradient * -rate
        for _ in range(options["inner_steps"]):
            product(next(samples), vector, image)
            step.hessian_products += 1
            if damping:
                image.add_(vector, alpha=damping)
            stretched = step.dot(image, image)
            step.guard.require_finite(stretched, Status.NON_FINITE_CURVATURE)
            if automatic and stretched > 0:
                # A sample that is steeper along p than the first was anywhere would be unstable.
                rate = min(rate, (step.dot(vector, vector) / stretched).sqrt().item())
            vector.sub_(image.add_(gradient), alpha=rate)
        return oriented(step, point, vector)


class NewtonSGI(CurvatureOptimizer):
    """Solves (H + γI) p = −g by p ← p − η ((Hⱼ + γI) p + g), from p = −η g, with η = `inner_lr`.

    Each of the `inner_steps` calls `hessian_closure`, which should draw a new batch every time, and
    costs one Hessian product. "auto" takes η = 1/|λ₁| from four products on one more batch.
    """

    allowed = {
        "inner_steps": integer(1),
        "inner_lr": POSITIVE | one_of("auto"),
        "damping": NON_NEGATIVE,
        "search": SEARCH,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        inner_steps: int = 20,
        inner_lr: float | Literal["auto"] = "auto",
        damping: float = 0.0,
        search: Literal["armijo"] | None = "armijo",
        weight_decay: float = 0.0,
        seed: int | None = None,
        backend: str = "auto",
        process_group: GroupOption = None,
    ) -> None:
        super().__init__(locals())

    def _part_types(self, options: Options) -> tuple[type[Direction], type[Length]]:
        return IteratedDirection, LENGTHS[options["search"]]
