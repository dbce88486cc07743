"""The two methods that learn the curvature from a Lanczos recurrence."""

from typing import Literal

import torch
from torch.optim.optimizer import ParamsT

from lrsfn.arguments import POSITIVE, integer
from lrsfn.curvature import Layout
from lrsfn.curvature.distributed import GroupOption
from lrsfn.linalg.combination import Combination
from lrsfn.linalg.lanczos import extreme_eigenvalues, lanczos
from lrsfn.optim.base import CurvatureOptimizer
from lrsfn.optim.parts import Direction, Length, Options, Point, Step
from lrsfn.optim.solved import LENGTHS, SEARCH, SolvedDirection
from lrsfn.optim.status import Status
from lrsfn_kernels.backends.interface import MAX_RANK, Backend
from lrsfn_kernels.blocks import empty_block, probe_key


class ScaledGradient(SolvedDirection):
    def solve(self, step: Step, point: Point) -> Combination:
        key = probe_key(step.options["seed"], 0, self.layout.device)
        steps, operator = step.options["lanczos_steps"], step.objective.hessian()
        # Compact coordinates will do, as the gradient never meets the operator.
        operator.expect_series(steps, compact=True)
        values = extreme_eigenvalues(operator, steps, self.backend, key)
        step.hessian_products += len(values)
        step.guard.require_finite(values[0], Status.NON_FINITE_CURVATURE)
        self.eigenvalues = largest = values[:1]
        rate = largest.abs().where(largest != 0, 1.0).reciprocal()
        bound = rate[0] * point.gradient_norm
        return Combination(point.gradient[None][:0], -rate, point.gradient, None, bound)


class KrylovDirection(SolvedDirection):
    def __init__(self, layout: Layout, backend: Backend, options: Options) -> None:
        super().__init__(layout, backend, options)
        self._basis = torch.empty(0, 0)

    def solve(self, step: Step, point: Point) -> Combination:
        layout, rank = self.layout, min(step.options["rank"], self.layout.size)
        if len(self._basis) != rank:
            self._basis = empty_block(rank, layout.size, layout.dtype, layout.device)
        small = lanczos(step.objective.hessian(), point.gradient, rank, self.backend, self._basis)
        step.hessian_products += len(small)
        values, vectors = self.backend.eigh(small)
        step.guard.require_finite(values[0], Status.NON_FINITE_CURVATURE)
        self.eigenvalues, self.damping = values, float(step.options["damping"])
        # The basis starts with g, so Q g = ‖g‖ e₁.
        weights = (vectors[:, 0] * -point.gradient_norm / (values.abs() + self.damping)) @ vectors
        coefficients = torch.nn.functional.pad(weights, (0, 1))
        bound = weights.abs().sum()
        return Combination(self._basis[: len(small)], coefficients, point.gradient, None, bound)


class CurvatureScaledGD(CurvatureOptimizer):
    """w ← w − lr g / |λ₁|, with λ₁ estimated from `lanczos_steps` Hessian products a step."""

    allowed = {"lanczos_steps": integer(1, MAX_RANK), "search": SEARCH}

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        lanczos_steps: int = 10,
        search: Literal["armijo"] | None = None,
        weight_decay: float = 0.0,
        seed: int | None = None,
        backend: str = "auto",
        process_group: GroupOption = None,
    ) -> None:
        super().__init__(locals())

    def _part_types(self, options: Options) -> tuple[type[Direction], type[Length]]:
        return ScaledGradient, LENGTHS[options["search"]]


class LanczosSFN(CurvatureOptimizer):
    """w ← w − lr Qᵀ(|Q H Qᵀ| + γI)⁻¹ Q g, the saddle-free Newton of Dauphin et al.

    Q holds `rank` Lanczos vectors that start from g. They cost one Hessian product each, in turn.
    """

    allowed = {"rank": integer(1, MAX_RANK), "damping": POSITIVE, "search": SEARCH}

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        rank: int = 20,
        damping: float = 1e-3,
        search: Literal["armijo"] | None = "armijo",
        weight_decay: float = 0.0,
        seed: int | None = None,
        backend: str = "auto",
        process_group: GroupOption = None,
    ) -> None:
        super().__init__(locals())

    def _part_types(self, options: Options) -> tuple[type[Direction], type[Length]]:
        return KrylovDirection, LENGTHS[options["search"]]
