"""`python -m lrsfn.validate`: every usable backend against the float64 reference.

The contract: on the same probes, the error of the float32 direction is at most twice that of
float32 `torch.linalg.qr` and `eigh`, plus 1e-6, in the median over seeds, and never ten times.
"""

import argparse
import functools
import os
import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lrsfn import reference
from lrsfn.curvature import DenseOperator
from lrsfn.linalg.preconditioner import Preconditioner
from lrsfn_kernels.backends.interface import Backend
from lrsfn_kernels.blocks import small_tensor
from lrsfn_kernels.dispatch import get_backend

SIZE, RANK = 300, 24
SLACK, MEDIAN_LIMIT, WORST_LIMIT = 1e-6, 2, 10


class Case(NamedTuple):
    """An indefinite Hessian with `nonzero` eigenvalues, falling by `fall` over the first RANK."""

    fall: float
    nonzero: int
    damping: float
    scale: float = 1.0

    def __str__(self) -> str:
        return f"fall {self.fall:.0e}, rank {self.nonzero}, γ {self.damping:.0e}, x{self.scale:.0e}"


CASES = [
    *(Case(fall, SIZE, 1 / fall) for fall in (1e2, 1e4, 1e6)),
    *(Case(fall, SIZE, 1e-3) for fall in (1e2, 1e6)),
    *(Case(fall, RANK // 2, 1e-3) for fall in (1e2, 1e6)),
    *(Case(1e4, SIZE, 1e-3, scale) for scale in (1e-20, 1e20)),
]


class Problem(NamedTuple):
    hessian: Tensor
    gradient: Tensor
    exact: Tensor
    stock_error: float


class Verdict(NamedTuple):
    error: float  # medians of the relative error
    stock_error: float
    holds: bool


def _error(direction: Tensor, exact: Tensor) -> float:
    error = (direction.cpu().double() - exact).norm() / exact.norm()
    return float(error.nan_to_num(nan=torch.inf))


@functools.cache
def _draw(seed: int) -> tuple[Tensor, Tensor, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(SIZE + 1, SIZE, dtype=torch.float64, generator=generator)
    return torch.linalg.qr(noise[1:]).Q, noise[0], reference.probes(SIZE, RANK, seed)


@functools.cache
def _problem(case: Case, seed: int) -> Problem:
    vectors, noise, omega = _draw(seed)
    index = torch.arange(SIZE, dtype=torch.float64)
    values = case.fall ** (-index / RANK) * (index < case.nonzero) * (-1) ** index * case.scale
    hessian = (vectors * values) @ vectors.T
    hessian, gradient = ((hessian + hessian.T) / 2).float(), (noise * case.scale).float()

    def direction(dtype: torch.dtype) -> Tensor:
        pairs = reference.randomized_eigh(hessian.to(dtype), omega.to(dtype))
        return reference.woodbury_direction(*pairs, gradient.to(dtype), case.damping * case.scale)

    exact = direction(torch.float64)
    return Problem(hessian, gradient, exact, _error(direction(torch.float32), exact))


def judge(backend: Backend, device: torch.device, case: Case, seeds: int) -> Verdict:
    errors, stock = [], []
    rule = small_tensor([case.damping * case.scale, 0.0, 0.0], device)
    for seed in range(seeds):
        problem = _problem(case, seed)
        preconditioner = Preconditioner(backend, seed, device)
        preconditioner.refresh(DenseOperator(problem.hessian.to(device)), RANK, rule)
        direction = preconditioner.descent(problem.gradient.to(device)).dense(backend)
        errors.append(_error(direction, problem.exact))
        stock.append(problem.stock_error)
    median, stock_median = statistics.median(errors), statistics.median(stock)
    holds = median <= MEDIAN_LIMIT * stock_median + SLACK and all(
        ours <= WORST_LIMIT * theirs + SLACK for ours, theirs in zip(errors, stock, strict=True)
    )
    return Verdict(median, stock_median, holds)


def _candidates() -> Iterator[tuple[str, torch.device]]:
    cpu = torch.device("cpu")
    yield from (("cpp", cpu), ("torch", cpu))
    if torch.cuda.is_available():
        cuda = torch.device("cuda", torch.cuda.current_device())
        yield from (("triton", cuda), ("torch", cuda))
    elif os.environ.get("TRITON_INTERPRET") == "1":
        yield "triton", cpu


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m lrsfn.validate", description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="seeds for each case (default 20)")
    parser.add_argument("--backend", choices=("cpp", "triton", "torch"), help="only this one")
    options = parser.parse_args(arguments)
    chosen = [pair for pair in _candidates() if options.backend in (None, pair[0])]
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    if not chosen:
        parser.error("the triton backend needs a CUDA device, or TRITON_INTERPRET=1")

    failures = 0
    print(f"{'backend':<16}{'case':<42}{'error':>9}{'qr + eigh':>11}")
    for name, device in chosen:
        label = f"{name} {device}"
        try:
            backend = get_backend(name, device)
        except RuntimeError as error:
            print(f"{label:<16}FAILED: {error}")
            failures += 1
            continue
        for case in CASES:
            error_of_ours, stock, holds = judge(backend, device, case, options.seeds)
            failures += not holds
            outcome = "ok" if holds else "FAILED"
            print(f"{label:<16}{case!s:<42}{error_of_ours:>9.1e}{stock:>11.1e}  {outcome}")
    print(f"{failures} checks failed" if failures else "The accuracy contract holds.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
