"""Small problems, and every method in each of its modes."""

from functools import partial

import torch
import torch.nn.functional as F

import lrsfn
from tests.matrices import F64

SEARCHING = {
    "newton": partial(lrsfn.Newton, search="armijo"),
    "saddle-free": partial(lrsfn.SaddleFreeNewton, search="armijo"),
    "scaled-gd": partial(lrsfn.CurvatureScaledGD, search="armijo"),
    "lanczos": lrsfn.LanczosSFN,
    "cg": partial(lrsfn.NewtonCG, search="armijo"),
    "cg-preconditioned": partial(lrsfn.NewtonCG, search="armijo", rank=2, refresh_every=3),
    "steihaug": partial(lrsfn.NewtonCG, search="trust_region"),
    "steihaug-preconditioned": partial(lrsfn.NewtonCG, search="trust_region", rank=2),
    "sgi": lrsfn.NewtonSGI,
}
FIXED = {
    f"{name}-fixed": partial(make, search=None)
    for name, make in SEARCHING.items()
    if "steihaug" not in name
}
METHODS = SEARCHING | FIXED


def quadratic(matrix, gradient=None):
    """Weights at zero, a loss with this Hessian, and its gradient there."""
    gradient = torch.randn(len(matrix), dtype=matrix.dtype) if gradient is None else gradient
    w = torch.zeros_like(gradient, requires_grad=True)
    return w, lambda: w @ matrix @ w / 2 + gradient @ w, gradient


def rosenbrock(w):
    return (100 * (w[1:] - w[:-1].square()).square() + (1 - w[:-1]).square()).sum()


def logistic(rows=200, size=6, dtype=F64):
    """Weights at zero, and a strongly convex loss on any rows of the data."""
    x = torch.randn(rows, size, dtype=dtype) * torch.linspace(1, 0.4, size)
    y = torch.bernoulli((x @ torch.randn(size, dtype=dtype)).sigmoid())
    w = torch.zeros(size, dtype=dtype, requires_grad=True)

    def loss(batch=slice(None)):
        return F.binary_cross_entropy_with_logits(x[batch] @ w, y[batch]) + 0.01 * w @ w

    return w, loss


def gradient_norm(loss, w):
    return float(torch.autograd.grad(loss(), w)[0].norm())
