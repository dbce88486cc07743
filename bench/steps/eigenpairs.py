"""Seconds to the top 40 eigenpairs of a Hessian, with every eigenvalue within 1%.

    python -m bench.steps.eigenpairs [autoencoder] [resnet18] [--solvers S ...] [--tune] [--save]

Each solver is timed at the cheapest rung of its own ladder of settings that is accurate enough.
--tune finds those rungs, and times nothing. The peers climb on lrsfn's faster operator, which has
the same eigenvalues. The Hessian batch is 8.
"""

import argparse
import functools
from collections.abc import Callable

import curvlinops
import hessian_eigenthings
import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor

import lrsfn
from bench.steps.measure import fastest, report
from bench.steps.workloads import MODELS

RANK, ACCURACY = 40, 1e-2
TOLERANCES = 0.1, 0.05, 0.03, 0.02, 0.01, 0.003
LADDERS = {"lrsfn": TOLERANCES, "eigsh": TOLERANCES, "eigenthings": range(80, 400, 10)}
# The peers converge abruptly and overshoot the accuracy, so lrsfn is also timed at a tighter one.
SETTINGS = {
    "autoencoder": {"lrsfn": (0.05, 0.003), "eigsh": (0.05,), "eigenthings": (90,)},
    "resnet18": {"lrsfn": (0.05, 0.003), "eigsh": (0.02,), "eigenthings": (110,)},
}


class Problem:
    def __init__(self, name: str, batch: int) -> None:
        torch.manual_seed(0)
        self.model, draw, criterion = MODELS[name]()
        x, y = draw(batch)
        self.data, self.params = [(x, y)], list(self.model.parameters())
        self.criterion = (
            torch.nn.MSELoss() if y.is_floating_point() else torch.nn.CrossEntropyLoss()
        )
        self.loss = lambda: criterion(self.model(x), y)

    def hessian(self) -> lrsfn.HessianOperator:
        return lrsfn.HessianOperator(self.loss, self.params)

    def multiply(self, vector: Tensor) -> Tensor:
        product = torch.empty_like(vector)
        self._operator.multiply(vector[None], product[None])
        return product

    @functools.cached_property
    def _operator(self) -> lrsfn.curvature.Operator:
        operator = self.hessian().operator
        operator.expect(4 * RANK, compact=True)
        return operator

    def by_lrsfn(self, tolerance: float, rehearsal: bool = False) -> Tensor:
        return lrsfn.randomized_eigh(self.hessian(), RANK, tolerance=tolerance).eigenvalues

    def by_eigsh(self, tolerance: float, rehearsal: bool = False) -> Tensor:
        if rehearsal:
            shape = (self._operator.size,) * 2
            operator = LinearOperator(shape, lambda v: self.multiply(torch.tensor(v)), dtype="f4")
        else:
            operator = curvlinops.HessianLinearOperator(
                self.model, self.criterion, self.params, self.data, check_deterministic=False
            ).to_scipy(np.dtype("float32"))
        start = np.random.default_rng(0).standard_normal(operator.shape[0], np.float32)
        return torch.from_numpy(eigsh(operator, RANK, tol=tolerance, v0=start)[0])

    def by_eigenthings(self, iterations: int, rehearsal: bool = False) -> Tensor:
        if rehearsal:
            operator = hessian_eigenthings.LambdaOperator(
                self.multiply, self._operator.size, torch.device("cpu"), torch.float32
            )
        else:
            operator = hessian_eigenthings.HessianOperator(
                self.model, self.data, hessian_eigenthings.supervised_loss(self.criterion)
            )
        options = {"max_iter": iterations, "reorthogonalize": True, "seed": 0}
        return hessian_eigenthings.lanczos(operator, k=RANK, **options).eigenvalues


def error(values: Tensor, exact: Tensor) -> float:
    return float((values.abs().sort(descending=True).values / exact - 1).abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(SETTINGS))
    parser.add_argument("--solvers", nargs="+", default=list(LADDERS), choices=LADDERS)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    for name in options.models:
        problem = Problem(name, 8)
        exact = problem.by_lrsfn(1e-3).abs()
        for solver in options.solvers:
            solve = getattr(problem, f"by_{solver}")
            if options.tune:
                enough = (r for r in LADDERS[solver] if error(solve(r, True), exact) <= ACCURACY)
                print(name, solver, next(enough), flush=True)
                continue
            for setting in SETTINGS[name][solver]:
                case = f"{name}, {solver} at {setting}"
                report("eigenpairs", case, timed(solve, setting, exact), options.save)


def timed(solve: Callable[[float], Tensor], setting: float, exact: Tensor) -> dict[str, object]:
    found: list[Tensor] = []
    seconds = fastest(lambda: found.append(solve(setting)), 5)
    return {"seconds": seconds, "error": error(found[0], exact)}


if __name__ == "__main__":
    main()
