"""Each method's step against dense float64 algebra."""

import gc
import math

import pytest
import torch
from torch.testing import assert_close

import lrsfn
from lrsfn import reference
from lrsfn.curvature import Coordinates, DenseOperator, Operator
from lrsfn.linalg.conjugate_gradients import conjugate_gradients
from lrsfn.linalg.lanczos import lanczos
from lrsfn_kernels.dispatch import get_backend
from tests.matrices import F64, symmetric_with
from tests.methods.problems import quadratic

INDEFINITE = [9.0, -5.0, 3.0, -1.0, 0.5, 0.2]
DEFINITE = [9.0, 5.0, 3.0, 1.0, 0.5, 0.2]
BACKEND = get_backend("auto", torch.device("cpu"))


def one_step(method, matrix, gradient=None, **options):
    w, loss, gradient = quadratic(matrix, gradient)
    optimizer = method([w], **options)
    optimizer.step(loss)
    assert optimizer.last_step.status == "ok"
    return w.detach(), gradient, optimizer.last_step


def krylov_basis(matrix, start, size):
    powers = [torch.linalg.matrix_power(matrix, k) @ start for k in range(size)]
    return torch.linalg.qr(torch.stack(powers, 1)).Q


def solve(matrix, gradient, **options):
    options = {"tolerance": 1e-12, "limit": 50} | options
    return conjugate_gradients(DenseOperator(matrix), gradient, BACKEND, **options)


@pytest.mark.parametrize("damping", [0.0, 0.3])
def test_dense_methods(damping):
    matrix = symmetric_with(INDEFINITE)
    step, gradient, _ = one_step(lrsfn.Newton, matrix, lr=0.5, damping=damping)
    assert_close(matrix @ step + damping * step, -0.5 * gradient)
    step, gradient, record = one_step(lrsfn.SaddleFreeNewton, matrix, damping=damping)
    assert_close(step, reference.saddle_free_direction(matrix, gradient, damping))
    assert_close(record.eigenvalues, torch.tensor(INDEFINITE, dtype=F64))
    assert (record.hessian_products, record.damping) == (6, damping)


@pytest.mark.parametrize("method", [lrsfn.Newton, lrsfn.SaddleFreeNewton])
def test_a_flat_direction_takes_a_gradient_step(method):
    matrix, gradient = torch.tensor([4.0, 0.0, 0.0]).diag(), torch.tensor([2.0, 3.0, 0.0])
    assert one_step(method, matrix, gradient, damping=0.0)[0].tolist() == [-0.5, -3.0, 0.0]


@pytest.mark.parametrize("method", [lrsfn.Newton, lrsfn.SaddleFreeNewton])
def test_dense_methods_refuse_large_models_at_once(method):
    small, large = torch.zeros(3, requires_grad=True), torch.zeros(4998)
    optimizer = method([small, large])
    with pytest.raises(ValueError, match="5,001 weights.*LRSFN"):
        optimizer.add_param_group({"params": [torch.zeros(4998, requires_grad=True)]})
    large.requires_grad_()
    with pytest.raises(ValueError, match="5,001 weights.*LRSFN"):
        method([small, large])
    with pytest.raises(ValueError, match="5,001 weights.*LRSFN"):
        optimizer.step(lambda: pytest.fail("the closure was called"))


def test_scaled_gradient_divides_by_the_largest_magnitude():
    matrix = symmetric_with([-20.0, *torch.linspace(-3, 3, 59)])
    step, gradient, record = one_step(lrsfn.CurvatureScaledGD, matrix)
    assert_close(step, -gradient / 20)
    assert record.hessian_products == 10
    assert record.eigenvalues.tolist() == pytest.approx([-20])


@pytest.mark.parametrize("rank", [1, 3, 6, 50])
def test_lanczos_step_is_saddle_free_newton_in_the_krylov_space(rank):
    matrix = symmetric_with(INDEFINITE)
    step, gradient, record = one_step(lrsfn.LanczosSFN, matrix, rank=rank, search=None)
    basis = krylov_basis(matrix, gradient, min(rank, 6))
    small = reference.saddle_free_direction(basis.T @ matrix @ basis, gradient @ basis, 1e-3)
    assert_close(step, basis @ small)
    assert record.hessian_products == min(rank, 6)


def test_lanczos_vectors_stay_orthogonal_in_float32():
    matrix = symmetric_with(torch.logspace(0, -4, 200)).float()
    basis = torch.empty(60, 200)
    small = lanczos(DenseOperator(matrix), torch.randn(200), 60, BACKEND, basis)
    assert_close(basis @ basis.T, torch.eye(60), atol=2e-6, rtol=0)
    assert_close(basis @ matrix @ basis.T, small.float(), atol=2e-6, rtol=0)


def test_lanczos_stops_when_the_space_closes():
    matrix, gradient = torch.tensor([2.0, 2.0, -4.0, -4.0]).diag(), torch.ones(4)
    step, _, record = one_step(lrsfn.LanczosSFN, matrix, gradient, damping=1.0, search=None)
    assert_close(step, -1 / torch.tensor([3.0, 3.0, 5.0, 5.0]))
    assert record.hessian_products == 2


@pytest.mark.parametrize("limit", [1, 3, 6])
def test_cg_minimises_over_the_krylov_space(limit):
    matrix = symmetric_with(DEFINITE)
    options = {"cg_steps": limit, "forcing": 0.0, "damping": 0.1, "search": None}
    step, gradient, record = one_step(lrsfn.NewtonCG, matrix, **options)
    basis = krylov_basis(matrix, gradient, limit)
    small = basis.T @ (matrix + 0.1 * torch.eye(6, dtype=F64)) @ basis
    assert_close(step, -basis @ torch.linalg.solve(small, gradient @ basis))
    assert record.hessian_products == limit


def test_cg_stops_at_the_first_iterate_within_the_forcing_term():
    matrix = symmetric_with(torch.logspace(0, -2, 40))
    step, gradient, record = one_step(lrsfn.NewtonCG, matrix, forcing=0.05, search=None)
    earlier = solve(matrix, gradient, limit=record.hessian_products - 1).step
    residuals = [(matrix @ p + gradient).norm() / gradient.norm() for p in (step, earlier)]
    assert residuals[0] <= 0.05 < residuals[1]


def test_cg_stops_at_negative_curvature_with_a_downhill_step():
    for _ in range(10):
        matrix, gradient = symmetric_with(INDEFINITE), torch.randn(6, dtype=F64)
        step, curvature, _, products = solve(matrix, gradient)
        spans = [krylov_basis(matrix, gradient, size) for size in range(1, 7)]
        definite = [bool(torch.linalg.eigvalsh(q.T @ matrix @ q)[0] > 0) for q in spans]
        assert products == definite.index(False) + 1
        assert curvature == pytest.approx(float(step @ matrix @ step))
        assert gradient @ step < 0 and gradient @ step + curvature / 2 < 0


@pytest.mark.parametrize("spectrum", [DEFINITE, INDEFINITE])
@pytest.mark.parametrize("share", [0.05, 0.5, 0.9])
def test_steihaug_ends_on_the_boundary_in_the_preconditioners_norm(spectrum, share):
    matrix, gradient = symmetric_with(spectrum), torch.randn(6, dtype=F64)
    metric = torch.linspace(1, 3, 6, dtype=F64)
    radius = share * math.sqrt(metric @ torch.linalg.solve(matrix, gradient).square())
    solution = solve(matrix, gradient, radius=radius, precondition=lambda r: r / metric)
    assert math.sqrt(metric @ solution.step.square()) == pytest.approx(radius)
    assert solution.length == pytest.approx(radius)
    assert solution.curvature == pytest.approx(float(solution.step @ matrix @ solution.step))


def test_the_preconditioner_removes_large_eigenvalues_from_cg():
    matrix = symmetric_with([*torch.logspace(5, 3, 15), *torch.linspace(1, 2, 85)])
    options = {"forcing": 1e-6, "cg_steps": 500, "search": None}
    _, gradient, plain = one_step(lrsfn.NewtonCG, matrix, **options)
    step, _, record = one_step(lrsfn.NewtonCG, matrix, gradient, rank=20, **options)
    assert_close(matrix @ step, -gradient, atol=1e-4, rtol=0)
    assert 0 < record.hessian_products - 2 * 20 < plain.hessian_products / 2


def test_sgi_uses_a_new_hessian_at_each_inner_step():
    samples, drawn = [symmetric_with(torch.rand(6)) for _ in range(50)], []
    w, loss, gradient = quadratic(sum(samples) / 50)

    def hessian_loss():
        drawn.append(int(torch.randint(50, ())))
        return w @ samples[drawn[-1]] @ w / 2

    optimizer = lrsfn.NewtonSGI([w], inner_steps=7, inner_lr=0.5, damping=0.1, search=None)
    optimizer.step(loss, hessian_loss)
    expected = -0.5 * gradient
    for index in drawn:
        expected = expected - 0.5 * (samples[index] @ expected + 0.1 * expected + gradient)
    assert_close(w.detach(), expected)
    assert len(drawn) == optimizer.last_step.hessian_products == 7
    assert len(set(drawn)) > 4


def test_sgi_lowers_its_rate_when_a_steeper_sample_comes():
    w, loss, gradient = quadratic(10 * torch.eye(6, dtype=F64))
    steepness = iter([1.0, *[10.0] * 20])
    lrsfn.NewtonSGI([w], search=None).step(loss, lambda: next(steepness) * w @ w / 2)
    assert_close(w.detach(), -gradient / 10)


class CountsVectors(Operator):
    """A diagonal matrix that counts, at its 40th product, the live tensors as long as a vector."""

    def __init__(self, size):
        super().__init__(Coordinates(size), F64, torch.device("cpu"))
        self.diagonal, self.products = torch.linspace(1, 1e4, size, dtype=F64), 0

    def multiply(self, rows, out):
        torch.mul(rows, self.diagonal, out=out)
        self.products += 1
        if self.products == 40:
            live = [t for t in gc.get_objects() if type(t) is torch.Tensor]
            stores = [t.untyped_storage() for t in live if t.shape[-1:] == (self.size,)]
            held = {store.data_ptr(): store.nbytes() for store in stores}
            self.vectors = sum(held.values()) / self.diagonal.nbytes


def test_cg_and_lanczos_without_a_basis_hold_a_few_vectors():
    first, start = CountsVectors(1013), torch.randn(1013, dtype=F64)
    conjugate_gradients(first, start, BACKEND, tolerance=0.0, limit=40)
    second = CountsVectors(1013)
    lanczos(second, start, 40, BACKEND)
    assert first.vectors <= 6 and second.vectors <= 6


def test_layer_preconditioning_finds_newtons_step_in_fewer_products():
    inputs = torch.randn(300, 64, dtype=torch.float64) * torch.arange(1, 65) ** -1.5
    targets = torch.randn(300, 10, dtype=torch.float64)
    mixing = torch.linspace(1, 2, 10, dtype=torch.float64)
    best, products = torch.linalg.lstsq(inputs, targets).solution.T, []
    for layer_rank in (0, 16):
        w = torch.zeros(10, 64, dtype=torch.float64, requires_grad=True)
        options = {"forcing": 1e-9, "cg_steps": 5000, "search": None, "layer_rank": layer_rank}
        optimizer = lrsfn.NewtonCG([w], **options)
        optimizer.step(lambda w=w: ((inputs @ w.T - targets) * mixing).square().sum())
        assert (w - best).norm() < 1e-5 * best.norm()
        products.append(optimizer.last_step.hessian_products)
    assert products[1] < products[0] / 5
