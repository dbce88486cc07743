"""Full-batch problems. Each has a training loss and an error on points that it never trains on."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Problem:
    params: list[Tensor]
    loss: Callable[[], Tensor]
    held_out_error: Callable[[], Tensor]
    optimum: float = 0.0  # zero stands in where the true minimum is not known


def tanh_network(*widths: int) -> nn.Module:
    layers = [module for a, b in pairwise(widths) for module in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def slopes(values: Tensor, points: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0].unbind(1)


def relative_error(model: nn.Module, points: Tensor, exact: Tensor) -> Callable[[], Tensor]:
    return lambda: (model(points)[:, 0] - exact).norm() / exact.norm()


def square(count: int, x: float | None = None, t: float | None = None) -> Tensor:
    """Random points (x, t) of [-1, 1] × [0, 1], or of one of its edges."""
    points = torch.rand(count, 2) * torch.tensor([2.0, 1.0]) - torch.tensor([1.0, 0.0])
    for axis, value in enumerate((x, t)):
        if value is not None:
            points[:, axis] = value
    return points


def pinn(
    model: nn.Module,
    interior: int,
    residual: Callable[[Tensor, Tensor], Tensor],
    edges: Tensor,
    solution: Callable[[Tensor], Tensor],
) -> Problem:
    """Mean squared residual, plus the misfit to the solution on `edges`."""
    inside, test = square(interior).requires_grad_(), square(2000)
    known = solution(edges)

    def loss() -> Tensor:
        misfit = F.mse_loss(model(edges)[:, 0], known)
        return residual(model(inside)[:, 0], inside).square().mean() + 10 * misfit

    return Problem(list(model.parameters()), loss, relative_error(model, test, solution(test)))


def walls_and_start() -> list[Tensor]:
    return [square(30, x=-1), square(30, x=1), square(60, t=0)]


def poisson() -> Problem:
    """−Δu = 5π² u, with u = sin(πx) sin(2πy)."""

    def solution(points: Tensor) -> Tensor:
        return (math.pi * points * torch.tensor([1, 2])).sin().prod(1)

    def residual(u: Tensor, points: Tensor) -> Tensor:
        u_x, u_y = slopes(u, points)
        laplacian = slopes(u_x, points)[0] + slopes(u_y, points)[1]
        return laplacian + 5 * math.pi**2 * solution(points.detach())

    edges = torch.cat([*walls_and_start(), square(60, t=1)])
    return pinn(tanh_network(2, 32, 32, 1), 400, residual, edges, solution)


def wave() -> Problem:
    """u_tt = 4 u_xx, with u = sin(πx) cos(2πt), which starts at rest."""

    def solution(points: Tensor) -> Tensor:
        return (math.pi * points[:, 0]).sin() * (2 * math.pi * points[:, 1]).cos()

    def residual(u: Tensor, points: Tensor) -> Tensor:
        u_x, u_t = slopes(u, points)
        return slopes(u_t, points)[1] - 4 * slopes(u_x, points)[0]

    model, start = tanh_network(2, 40, 40, 40, 1), square(60, t=0).requires_grad_()
    problem = pinn(model, 400, residual, torch.cat(walls_and_start()), solution)
    rest = problem.loss
    problem.loss = lambda: rest() + slopes(model(start), start)[1].square().mean()
    return problem


def burgers() -> Problem:
    """u_t + u u_x = ν u_xx from u = −sin(πx), with ν = 0.1/π; solved by the Cole-Hopf formula."""
    viscosity = 0.1 / math.pi
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite.hermgauss(100))

    def solution(points: Tensor) -> Tensor:
        x, t = points.double().split(1, dim=1)
        angle = math.pi * (x - (4 * viscosity * t).sqrt() * nodes)
        heat = weights * (-angle.cos() / (2 * math.pi * viscosity)).exp()
        return (-(angle.sin() * heat).sum(1) / heat.sum(1)).to(points.dtype)

    def residual(u: Tensor, points: Tensor) -> Tensor:
        u_x, u_t = slopes(u, points)
        return u_t + u * u_x - viscosity * slopes(u_x, points)[0]

    model = tanh_network(2, 20, 20, 20, 20, 1)
    return pinn(model, 1000, residual, torch.cat(walls_and_start()), solution)


def convection() -> Problem:
    """u_t + 3 u_x = 0, with u = sin(π(x − 3t)) given at the start and the inflow."""

    def solution(points: Tensor) -> Tensor:
        return (math.pi * (points[:, 0] - 3 * points[:, 1])).sin()

    def residual(u: Tensor, points: Tensor) -> Tensor:
        u_x, u_t = slopes(u, points)
        return u_t + 3 * u_x

    edges = torch.cat([square(80, x=-1), square(80, t=0)])
    return pinn(tanh_network(2, 64, 64, 64, 1), 500, residual, edges, solution)


def regression() -> Problem:
    def target(points: Tensor) -> Tensor:
        x, y = points.unbind(1)
        return (5 * x * y).sin() + (-4 * x.square()).exp() * (6 * y).cos()

    model, train, test = tanh_network(2, 48, 48, 1), square(1000), square(2000)
    known = target(train)
    return Problem(
        list(model.parameters()),
        lambda: F.mse_loss(model(train)[:, 0], known),
        relative_error(model, test, target(test)),
    )


def autoencoder() -> Problem:
    """97k weights on 300 of scikit-learn's digits."""
    from sklearn.datasets import load_digits

    images = torch.tensor(load_digits().data / 16, dtype=torch.get_default_dtype())
    train, test = images[torch.randperm(len(images))].tensor_split([300])
    model = tanh_network(64, 256, 112, 16, 112, 256, 64)
    return Problem(
        list(model.parameters()),
        lambda: F.mse_loss(model(train), train),
        lambda: F.mse_loss(model(test), test),
    )


def logistic() -> Problem:
    """1,000 correlated features whose covariance has condition number 1e6, lightly penalised."""
    size, penalty = 1000, 1e-7
    scales = (torch.arange(size) + 1.0).reciprocal()
    rotation = torch.linalg.qr(torch.randn(size, size)).Q
    features = torch.randn(4000, size) * scales @ rotation
    labels = torch.bernoulli((features @ torch.randn(size) * 3).sigmoid())
    (train, test), (known, unseen) = features.split(2000), labels.split(2000)

    def loss(w: Tensor, rows: Tensor) -> Tensor:
        misfit = F.binary_cross_entropy_with_logits(rows @ w, known.to(w.dtype))
        return misfit + penalty / 2 * w.square().sum()

    rows, best = train.double(), torch.zeros(size, dtype=torch.float64)
    for _ in range(12):
        chance = (rows @ best).sigmoid()
        hessian = rows.T @ (rows * (chance * (1 - chance))[:, None]) / len(rows)
        hessian.diagonal().add_(penalty)
        best -= torch.linalg.solve(hessian, rows.T @ (chance - known) / len(rows) + penalty * best)
    w = torch.zeros(size, requires_grad=True)
    return Problem(
        [w],
        lambda: loss(w, train),
        lambda: F.binary_cross_entropy_with_logits(test @ w, unseen),
        float(loss(best, rows)),
    )


def rosenbrock() -> Problem:
    """The chained form in 1,000 dimensions. The error is the distance from the minimum."""
    w = (0.1 * torch.randn(1000)).requires_grad_()
    return Problem(
        [w],
        lambda: (100 * (w[1:] - w[:-1].square()).square() + (1 - w[:-1]).square()).sum(),
        lambda: (w - 1).square().mean().sqrt(),
    )


# Defaults were chosen on the first four alone.
TUNING = {make.__name__: make for make in (poisson, wave, regression, autoencoder)}
HELD_OUT = {make.__name__: make for make in (burgers, convection, logistic, rosenbrock)}
