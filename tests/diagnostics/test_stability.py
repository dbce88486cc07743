"""The estimates against known constants, and the bounds against simulated noisy quadratics."""

import math

import pytest
import torch

import lrsfn
from lrsfn import reference
from lrsfn.diagnostics import StepBound, measure_stability
from tests.matrices import F64

CURVATURES = torch.tensor([10.0, 6.0, 1.5, 1.0], dtype=F64)


class NoisyQuadratic:
    """An example's Hessian is diag(h (1 ± wobble)), and its gradient at zero is N(0, spread² I)."""

    def __init__(self, curvatures=CURVATURES, wobble=0.2, spread=0.5, at=0.0):
        self.curvatures, self.wobble, self.spread = curvatures, wobble, spread
        self.w = torch.full_like(curvatures, at, requires_grad=True)

    def batch(self, size):
        signs = torch.randn(size, len(self.w), dtype=F64).sign().mean(0)
        offset = torch.randn_like(self.curvatures) * self.spread / math.sqrt(size)
        return self.curvatures * (1 + self.wobble * signs), offset

    def loss(self, batch):
        return batch[0] @ self.w.square() / 2 + batch[1] @ self.w

    def measure(self, rank, count=16, size=4):
        batches = [self.batch(size) for _ in range(count)]
        return measure_stability(self.loss, [self.w], batches, size, rank)

    def deviations(self, optimizer, steps, size=4):
        """The distance from the minimum after each step."""
        for _ in range(steps):
            optimizer.zero_grad()
            gradient, hessian = self.batch(size), self.batch(size)
            if isinstance(optimizer, torch.optim.SGD):
                optimizer.step(lambda b=gradient: self.loss(b).backward())
            else:
                optimizer.step(lambda b=gradient: self.loss(b), lambda b=hessian: self.loss(b))
            yield float(self.w.detach().norm())


def exact_lrsfn(w, lr, rank, damping):
    options = {"refresh_every": 1, "momentum": 0.0, "safeguard": False}
    return lrsfn.LRSFN([w], lr=lr, rank=rank, damping=damping, **options)


def test_estimates_match_the_known_constants():
    found = NoisyQuadratic(at=1.0).measure(rank=2, count=100)
    variance = 4 * 0.5**2 + float((0.2 * CURVATURES).square().sum())
    assert found.gradient_deviation == pytest.approx(math.sqrt(variance), rel=0.15)
    assert found.gradient_norm == pytest.approx(float(CURVATURES.norm()), rel=0.03)
    assert found.hessian_deviation == pytest.approx(0.2 * 10, rel=0.15)
    assert found.spectrum.eigenvalues.tolist() == pytest.approx([10, 6, 1.5], rel=0.03)


def test_constants_match_dense_algebra_on_the_same_batches():
    size, rank, damping = 7, 2, 0.3
    w = torch.randn(size, dtype=F64, requires_grad=True)
    halves = torch.randn(5, size, size, dtype=F64)
    matrices = halves + halves.mT
    found = measure_stability(lambda matrix: w @ matrix @ w / 2, [w], matrices, 3, rank)

    def absolute(matrix):
        values, vectors = reference.eigh_by_magnitude(matrix)
        return vectors[:, :rank] * values[:rank].abs() @ vectors[:, :rank].T

    def deviation(errors):
        return math.sqrt(3 * torch.linalg.matrix_norm((errors @ errors).sum(0) / 4, 2))

    identity, mean = torch.eye(size, dtype=F64), matrices.mean(0)
    errors = torch.stack([absolute(matrix) - absolute(mean) for matrix in matrices])
    relative = errors @ (absolute(mean) + damping * identity).inverse()
    full, half = (
        float(torch.linalg.matrix_norm((identity + share * relative).inverse(), 2).mean())
        for share in (1, 0.5)
    )
    v, sigma = math.sqrt(3 * (matrices @ w.detach()).var(0).sum()), deviation(errors)
    assert found.hessian_deviation == pytest.approx(deviation(matrices - mean))
    bound = found.lrsfn(damping, 16, 3)
    assert bound.constants == pytest.approx(
        (v / damping, sigma / 2 / damping**2 * (1 + full), sigma**2 / 4 / damping**3 * half)
    )
    assert not bound.contracts and "negative curvature" in str(bound)


@pytest.mark.parametrize("method", ["sgd", "lrsfn", "newton"])
def test_without_noise_the_geometry_bound_is_where_a_run_diverges(method):
    curvatures = torch.tensor([1e5, 5e4, 2.0, 1.0], dtype=F64)
    found = NoisyQuadratic(curvatures, 0.0, 0.0).measure(4 if method == "newton" else 2, count=2)
    arguments = {"sgd": (4,), "lrsfn": (0.1, 4, 4), "newton": (4, 4)}[method]
    bound = getattr(found, method)(*arguments, zeta=1 - 1e-9)
    assert bound.binding == "geometry"
    for factor in (0.9, 1.1):
        problem, lr = NoisyQuadratic(curvatures, 0.0, 0.0, at=1.0), factor * bound.lr
        optimizer = {
            "sgd": torch.optim.SGD([problem.w], lr),
            "lrsfn": exact_lrsfn(problem.w, lr, 2, 0.1),
            "newton": lrsfn.Newton([problem.w], lr),
        }[method]
        distance = list(problem.deviations(optimizer, 40))[-1]
        assert distance < 2 if factor < 1 else distance > 100


@pytest.mark.parametrize("at", [0.0, 1.0])
def test_proposition_3_bounds_the_simulated_error_of_the_direction(at):
    problem = NoisyQuadratic(at=at)
    found, errors = problem.measure(rank=4), []
    for _ in range(200):
        (slopes, offset), (curvatures, _) = problem.batch(16), problem.batch(4)
        gradient = slopes * at + offset
        directions = [
            gradient / (curvatures + damping) - CURVATURES * at / (CURVATURES + damping)
            for damping in (0.0, 0.5)
        ]
        errors.append([float(e.norm()) for e in (gradient - CURVATURES * at, *directions)])
    sgd, newton, damped = torch.tensor(errors).mean(0).tolist()
    assert found.sgd(16).direction_error == pytest.approx(sgd, rel=0.35)
    assert newton < found.newton(16, 4).direction_error
    assert damped < found.lrsfn(0.5, 16, 4).direction_error


def test_noise_binds_at_small_batches_and_a_run_at_the_bound_stays_near_the_minimum():
    # The theorem needs ‖I − lr H‖ < ζ, so the least curvature must be large too.
    problem = NoisyQuadratic(torch.linspace(200, 130, 4, dtype=F64), 0.05, 100.0)
    found = problem.measure(rank=3)
    assert [found.sgd(size).binding for size in (4, 4000)] == ["noise", "geometry"]
    optimizers = (
        torch.optim.SGD([problem.w], found.sgd(4).lr),
        exact_lrsfn(problem.w, found.lrsfn(100.0, 4, 4).lr, 3, 100.0),
    )
    for optimizer in optimizers:
        problem.w.detach().zero_()
        assert sum(problem.deviations(optimizer, 100)) / 100 < 1


def test_noise_adds_up_along_flat_directions_although_each_step_keeps_the_bound():
    problem = NoisyQuadratic(spread=100.0)
    optimizer = torch.optim.SGD([problem.w], problem.measure(rank=3).sgd(4).lr)
    deviations = list(problem.deviations(optimizer, 300))
    assert deviations[0] < 1 < sum(deviations) / 300


def test_theorem_1():
    bound = StepBound(jacobian_radius=4.0, direction_error=3.0, zeta=0.25)
    assert (bound.geometry, bound.noise, bound.binding) == (0.3125, 0.25, "noise")
    assert str(bound).startswith("lr < 0.25: noise binds")
    assert StepBound(0.0, 0.0).lr == math.inf


def test_refusals_name_the_remedy():
    found = NoisyQuadratic().measure(rank=2, count=3)
    with pytest.raises(ValueError, match="rank=4"):
        found.newton(4, 4)
    with pytest.raises(ValueError, match="smaller batches"):
        found.lrsfn(1.0, 4, 2)
    with pytest.raises(ValueError, match="zeta"):
        found.sgd(4, zeta=1.0)
    with pytest.raises(ValueError, match="singular"):
        NoisyQuadratic(torch.tensor([1.0, 0.0], dtype=F64)).measure(2, count=3).newton(4, 4)
    with pytest.raises(ValueError, match="number of batches"):
        NoisyQuadratic().measure(rank=2, count=1)
    with pytest.raises(ValueError, match="not finite"):
        NoisyQuadratic(spread=math.nan).measure(rank=2, count=2)
