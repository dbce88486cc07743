"""The optimizer for mini-batches."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lrsfn.arguments import FRACTION, POSITIVE, Allowed, integer, one_of
from lrsfn.curvature import Layout
from lrsfn.curvature.distributed import GroupOption
from lrsfn.linalg.combination import Combination, norm
from lrsfn.linalg.layerwise import LayerwisePreconditioner
from lrsfn.optim.base import CurvatureOptimizer
from lrsfn.optim.fixed_lengths import FixedLength
from lrsfn.optim.parts import Direction, Length, Options, Point, Step
from lrsfn.optim.sketched import refresh_layers
from lrsfn_kernels.backends.interface import MAX_RANK, Backend, Moments

# Curvature changes fastest at first, so the interval starts at this and doubles.
FIRST_INTERVAL = 8


class AdamDirection(Direction):
    """Adam in the variables in which each layer's dominant curvature is flattened."""

    saved = ("preconditioner", "first", "second", "steps", "age", "interval")

    def __init__(self, layout: Layout, backend: Backend, options: Options) -> None:
        super().__init__(layout, backend, options)
        self.preconditioner = LayerwisePreconditioner(layout, backend, options["seed"])
        self.first, self.second = self.zeros(), self.zeros()
        self.steps = torch.zeros(len(layout.params), dtype=torch.float32, device=layout.device)
        self.age = self.interval = 0

    def inherit(self, old: Self) -> None:
        """Each parameter's state is its own, as in AdamW. The next step refreshes."""
        places = {p: index for index, p in enumerate(old.layout.params)}
        theirs, ours = old._states(), self._states()
        for index, p in enumerate(self.layout.params):
            if (place := places.get(p)) is not None and old.layout.sizes[place] == p.numel():
                for target, source in zip(ours[index], theirs[place], strict=True):
                    target.copy_(source)
                self.preconditioner.inherit(index, old.preconditioner, place)

    def _states(self) -> list[tuple[Tensor, ...]]:
        first, second = (moment.split(self.layout.sizes) for moment in (self.first, self.second))
        return list(zip(first, second, self.steps, strict=True))

    def needs_curvature(self, options: Options) -> bool:
        return options["rank"] > 0 and self.age >= min(self.interval, options["refresh_every"])

    def propose(self, step: Step, point: Point) -> Combination:
        if self.needs_curvature(step.options):
            self._refresh(step)
        self.age += 1
        moments = Moments(self.first, self.second, self.steps)
        betas, eps = step.options["betas"], step.options["eps"]
        direction, factors = point.gradient, self.preconditioner.factors
        self.backend.adam(
            direction,
            moments,
            self.layout.sizes,
            factors,
            step.unused,
            betas,
            eps,
            step.guard.enabled,
        )
        return Combination.of(direction, norm(direction, self.backend))

    def _refresh(self, step: Step) -> None:
        options, operator = step.options, step.objective.hessian()
        # Set first: if this batch's curvature is not finite, later steps use the old estimate.
        self.age = 0
        self.interval = min(max(2 * self.interval, FIRST_INTERVAL), options["refresh_every"])
        dtype = options["basis_dtype"] if self.layout.dtype == torch.float32 else None
        refresh_layers(
            step, self.preconditioner, operator, options["rank"], dtype or self.layout.dtype
        )


def _is_pair_of_fractions(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(map(FRACTION.holds, value))


class AdamLRSFN(CurvatureOptimizer):
    """Replaces `torch.optim.AdamW`: w ← w − lr S adam(S g), with decoupled weight decay.

    S damps each weight matrix along the `rank` input directions of highest curvature. A refresh
    costs two Hessian products, and other steps build no second-order graph. `rank=0` is AdamW.
    """

    allowed = {
        "betas": Allowed("two numbers from 0 and below 1", _is_pair_of_fractions),
        "eps": POSITIVE,
        "rank": integer(0, MAX_RANK),
        "refresh_every": integer(1),
        "basis_dtype": one_of(None, torch.bfloat16),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        rank: int = 16,
        refresh_every: int = 200,
        basis_dtype: torch.dtype | None = None,
        seed: int | None = None,
        backend: str = "auto",
        process_group: GroupOption = None,
    ) -> None:
        super().__init__(locals())

    def _part_types(self, options: Options) -> tuple[type[Direction], type[Length]]:
        return AdamDirection, FixedLength
