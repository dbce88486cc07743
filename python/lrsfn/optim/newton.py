"""Newton's method and saddle-free Newton, on the whole Hessian."""

from typing import Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lrsfn.arguments import NON_NEGATIVE
from lrsfn.curvature import Layout
from lrsfn.curvature.distributed import GroupOption
from lrsfn.linalg.combination import Combination
from lrsfn.linalg.dense import MAX_DENSE_SIZE, dense_matrix, eigh_by_magnitude
from lrsfn.optim.base import CurvatureOptimizer
from lrsfn.optim.parts import Direction, Length, Options, Point, Step
from lrsfn.optim.solved import LENGTHS, SEARCH, SolvedDirection, oriented
from lrsfn.optim.status import Status
from lrsfn_kernels.backends.interface import Backend
from lrsfn_kernels.blocks import no_autocast


def _check_size(size: int) -> None:
    if size > MAX_DENSE_SIZE:
        raise ValueError(
            f"there are {size:,} weights to train, and a dense Hessian is limited to "
            f"{MAX_DENSE_SIZE:,}; use lrsfn.LRSFN, which never forms it"
        )


def _hessian(step: Step) -> Tensor:
    matrix = dense_matrix(step.objective.hessian())
    step.hessian_products += len(matrix)
    step.guard.require_finite(matrix.abs().max(), Status.NON_FINITE_CURVATURE)
    # A deferred guard goes on to the factorisation, which would raise.
    return matrix.nan_to_num_(0.0, 0.0, 0.0) if step.guard.deferred else matrix


def _divide(gradient: Tensor, values: Tensor, vectors: Tensor, damping: float) -> Tensor:
    """−(VᵀΛV + γI)⁻¹ g. A direction with no curvature above rounding takes a gradient step."""
    rounding = 0.0 if damping else 4 * torch.finfo(values.dtype).eps * values[0].abs()
    divisors = values + damping
    with no_autocast(gradient.device):
        return vectors @ gradient / -divisors.where(divisors.abs() > rounding, 1.0) @ vectors


class DenseDirection(SolvedDirection):
    def __init__(self, layout: Layout, backend: Backend, options: Options) -> None:
        super().__init__(layout, backend, options)
        _check_size(layout.size)


class NewtonDirection(DenseDirection):
    def solve(self, step: Step, point: Point) -> Combination:
        matrix, self.damping = _hessian(step), float(step.options["damping"])
        matrix.diagonal().add_(self.damping)
        vector, singular = torch.linalg.solve_ex(matrix, -point.gradient)
        if singular:
            vector = _divide(point.gradient, *eigh_by_magnitude(matrix), 0.0)
        return oriented(step, point, vector)


class AbsoluteDirection(DenseDirection):
    def solve(self, step: Step, point: Point) -> Combination:
        self.eigenvalues, vectors = eigh_by_magnitude(_hessian(step))
        self.damping = damping = float(step.options["damping"])
        return Combination.of(_divide(point.gradient, self.eigenvalues.abs(), vectors, damping))


class _DenseOptimizer(CurvatureOptimizer):
    allowed = {"damping": NON_NEGATIVE, "search": SEARCH}

    def _check_groups(self, groups: list[Options]) -> None:
        super()._check_groups(groups)
        params = [p for group in self.param_groups for p in group["params"]]
        _check_size(sum(p.numel() for p in params if p.requires_grad))


class Newton(_DenseOptimizer):
    """w ← w − lr (H + γI)⁻¹ g, for up to 5,000 weights. A step costs d Hessian products.

    Saddle points attract it, unless `search="armijo"` makes every step lower the loss.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        damping: float = 0.0,
        search: Literal["armijo"] | None = None,
        weight_decay: float = 0.0,
        seed: int | None = None,
        backend: str = "auto",
        process_group: GroupOption = None,
    ) -> None:
        super().__init__(locals())

    def _part_types(self, options: Options) -> tuple[type[Direction], type[Length]]:
        return NewtonDirection, LENGTHS[options["search"]]


class SaddleFreeNewton(_DenseOptimizer):
    """w ← w − lr (|H| + γI)⁻¹ g, for up to 5,000 weights. A step costs d Hessian products."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        damping: float = 1e-4,
        search: Literal["armijo"] | None = None,
        weight_decay: float = 0.0,
        seed: int | None = None,
        backend: str = "auto",
        process_group: GroupOption = None,
    ) -> None:
        super().__init__(locals())

    def _part_types(self, options: Options) -> tuple[type[Direction], type[Length]]:
        return AbsoluteDirection, LENGTHS[options["search"]]
