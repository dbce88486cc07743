"""The paper's two analytic functions, and a run on either."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import lrsfn
from bench.studies.report import take_step

Method = Callable[[list[Tensor]], torch.optim.Optimizer]

SECOND_ORDER: dict[str, Method] = {
    "CSGD": lrsfn.CurvatureScaledGD,
    "Newton": lrsfn.Newton,
    "Full SFN": lrsfn.SaddleFreeNewton,
}
# Not in the paper. One iteration of each counts as a step.
DEFAULTS: dict[str, Method] = {
    "LanczosSFN, defaults": lrsfn.LanczosSFN,
    "NewtonCG, defaults": lrsfn.NewtonCG,
    "LRSFN, defaults": lrsfn.LRSFN,
    "AdamLRSFN, defaults": lrsfn.AdamLRSFN,
    "FullBatchLRSFN, defaults": partial(lrsfn.FullBatchLRSFN, max_iter=1),
}


def michalewicz(w: Tensor) -> Tensor:
    index = torch.arange(1, len(w) + 1, dtype=w.dtype)
    return -(w.sin() * (index * w.square() / math.pi).sin() ** 20).sum()


def rosenbrock(w: Tensor) -> Tensor:
    return (100 * (w[1:] - w[:-1].square()).square() + (1 - w[:-1]).square()).sum()


def iterates(
    function: Callable[[Tensor], Tensor], start: Tensor, method: Method, steps: int
) -> Iterator[Tensor]:
    """The start, and the weights after each step."""
    w = start.clone().requires_grad_()
    optimizer = method([w])
    yield start
    for _ in range(steps):
        take_step(optimizer, lambda: function(w))
        yield w.detach().clone()
