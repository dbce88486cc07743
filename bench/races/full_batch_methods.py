"""The runners of the full-batch race. Each reports its loss as it goes, until time is up."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pytorch_optimizer
import scipy.optimize
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import lrsfn
from bench.races.deterministic_problems import Problem
from bench.races.harness import LEARNING_RATES, Grid

# Takes the loss just reached, and returns the share of the time that has been used.
Report = Callable[[float], float]
DENSE_LIMIT = 3000


def _with_backward(problem: Problem, optimizer: torch.optim.Optimizer) -> Callable[[], Tensor]:
    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = problem.loss()
        loss.backward(inputs=problem.params)
        return loss

    return closure


def _line_searching(problem: Problem, report: Report, optimizer: Any) -> None:
    """Both optimizers get the same closure. One that has stopped moving is not kept waiting."""
    evaluate, before = _with_backward(problem, optimizer), parameters_to_vector(problem.params)

    def closure() -> Tensor:
        # As for the other methods, each loss counts when it is computed. What a step returns is
        # twenty iterations old.
        report((loss := evaluate()).item())
        return loss

    while True:
        loss = optimizer.step(closure).item()
        after = parameters_to_vector(problem.params)
        if report(loss) >= 1 or torch.equal(before, after):
            return
        before = after


def _annealed(problem: Problem, report: Report, optimizer: Any, until: float = 1.0) -> None:
    """A short warm-up, then a cosine over the time allowed."""
    closure, used, peak = _with_backward(problem, optimizer), 0.0, optimizer.defaults["lr"]
    while used < until:
        share = used / until
        factor = min(1, 0.01 + share / 0.02) * (1 + math.cos(math.pi * share)) / 2
        optimizer.param_groups[0]["lr"] = peak * factor
        loss = closure().item()
        optimizer.step()
        used = report(loss)


def ours(problem: Problem, report: Report, **options: Any) -> None:
    _line_searching(problem, report, lrsfn.FullBatchLRSFN(problem.params, **options))


def lbfgs(problem: Problem, report: Report, history: int) -> None:
    options = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    optimizer = torch.optim.LBFGS(problem.params, history_size=history, **options)
    _line_searching(problem, report, optimizer)


def adam(problem: Problem, report: Report, lr: float, until: float = 1.0) -> None:
    _annealed(problem, report, torch.optim.Adam(problem.params, lr, fused=True), until)


def adam_then_lbfgs(
    problem: Problem, report: Report, until: float, lr: float, history: int
) -> None:
    adam(problem, report, lr, until)
    lbfgs(problem, report, history)


def soap(
    problem: Problem, report: Report, lr: float, beta: float, every: int, vectors: bool
) -> None:
    optimizer = pytorch_optimizer.SOAP(
        problem.params,
        lr,
        betas=(beta, beta),
        weight_decay=0,
        precondition_frequency=every,
        precondition_1d=vectors,
    )
    _annealed(problem, report, optimizer)


def dense_bfgs(problem: Problem, report: Report) -> None:
    start = parameters_to_vector(problem.params).detach()

    def evaluate(weights: np.ndarray) -> tuple[float, np.ndarray]:
        vector_to_parameters(torch.tensor(weights, dtype=start.dtype), problem.params)
        loss = problem.loss()
        slopes = torch.autograd.grad(loss, problem.params, materialize_grads=True)
        return loss.item(), parameters_to_vector(slopes).double().numpy()

    def stop_in_time(intermediate_result: Any) -> None:
        if report(intermediate_result.fun) >= 1:
            raise StopIteration

    options = {"gtol": 0, "maxiter": 10**9}
    scipy.optimize.minimize(
        evaluate,
        start.double().numpy(),
        method="BFGS",
        jac=True,
        callback=stop_in_time,
        options=options,
    )


OURS, LBFGS, SOAP, BFGS = "FullBatchLRSFN", "LBFGS", "SOAP", "SciPy BFGS"
ABLATION = "ours, rank=0"
_HISTORY, _LR = ([3, 10, 30, 100, 300], 30), (LEARNING_RATES, 1e-2)
METHODS: dict[str, tuple[Callable[..., None], Grid]] = {
    OURS: (ours, {}),
    ABLATION: (functools.partial(ours, rank=0), {}),
    LBFGS: (lbfgs, {"history": _HISTORY}),
    "Adam": (adam, {"lr": _LR}),
    "Adam, LBFGS": (
        adam_then_lbfgs,
        {"until": ([0.1, 0.3, 0.6], 0.3), "lr": _LR, "history": _HISTORY},
    ),
    SOAP: (
        soap,
        {
            "lr": _LR,
            "beta": ([0.95, 0.99], 0.95),
            "every": ([2, 10], 10),
            "vectors": ([False, True], False),
        },
    ),
    BFGS: (dense_bfgs, {}),
}
