"""Finite differences are right to about 1%, or refuse."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lrsfn
from lrsfn.curvature import SecondDerivativeError
from tests.curvature.oracle import Products, assert_close


def differenced(closure, params):
    return lrsfn.HessianOperator(lrsfn.finite_differences(closure), params)


def classifier(activation, dtype, rows=64, width=24):
    """A closure, its parameters, and the exact products in float64."""
    model = nn.Sequential(nn.Linear(10, width), activation, nn.Linear(width, 4)).to(dtype)
    x, y = torch.randn(rows, 10).to(dtype), torch.randint(4, (rows,))
    wide = copy.deepcopy(model).double()
    exact = Products(lambda: F.cross_entropy(wide(x.double()), y), list(wide.parameters()))
    return lambda: F.cross_entropy(model(x), y), list(model.parameters()), exact


def assert_right(closure, params, exact, tolerance=0.01):
    hessian = differenced(closure, params)
    for vector in torch.randn(6, hessian.shape[0]):
        assert_close(hessian @ vector, (vector[None] @ exact)[0], tolerance)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-3), (torch.float64, 1e-8)])
def test_a_smooth_loss(dtype, tolerance):
    assert_right(*classifier(nn.Tanh(), dtype), tolerance)


@pytest.mark.parametrize("dtype, rows", [(torch.float32, 64), (torch.float64, 4000)])
def test_a_shorter_step_passes_between_kinks(dtype, rows):
    assert_right(*classifier(nn.ReLU(), dtype, rows))


def test_kinks_too_dense_to_pass_are_refused():
    closure, params, _ = classifier(nn.ReLU(), torch.float32, 4000, 100)
    weights = [p.clone() for p in params]
    with pytest.raises(SecondDerivativeError, match="not accurate.*float64"):
        differenced(closure, params) @ torch.randn(1504, 4)
    assert all(map(torch.equal, params, weights))


@pytest.mark.parametrize("decay", [0.0, 0.01])
def test_autocast_is_refused(decay):
    """A short step would leave the cast weights as they are, and see only the decay."""
    loss, params, _ = classifier(nn.Tanh(), torch.float32)

    def closure():
        with torch.autocast("cpu"):
            return loss() + decay * sum(p.square().sum() for p in params)

    with pytest.raises(SecondDerivativeError, match="without autocast"):
        differenced(closure, params) @ torch.randn(364, 4)


def test_a_batch_that_changes_is_refused():
    w, generator = torch.randn(5, requires_grad=True), torch.Generator().manual_seed(0)
    hessian = differenced(lambda: (torch.randn(9, 5, generator=generator) @ w).cos().sum(), [w])
    with pytest.raises(SecondDerivativeError, match="same batch"):
        hessian @ torch.ones(5)


SCALARS = {
    "fast": (lambda w: (300 * w).sin(), 0.3),
    "odd about the point": (lambda w: (300 * w).sin().square(), 0.0),
    "near its domain's edge": (torch.log, 1e-4),
    "far from its minimum": (lambda w: (w - 1e6).square(), 0.0),
    "tiny": (lambda w: 1e-20 * w.cos(), 1.0),
    "linear": (lambda w: 3 * w, 1.0),
    "piecewise linear": (torch.abs, 0.5),
    "validated": (lambda w: torch.distributions.Normal(0.0, w).log_prob(w.new_zeros(())), 1e-3),
}


@pytest.mark.parametrize("name", SCALARS)
def test_the_step_suits_the_loss(name):
    function, start = SCALARS[name]
    w = torch.full((3,), start, dtype=torch.float32, requires_grad=True)
    expected = torch.autograd.functional.hessian(lambda w: function(w).sum(), w.double())
    assert_close(differenced(lambda: function(w).sum(), [w]) @ torch.eye(3), expected, 0.01)


def test_a_product_that_vanishes_is_not_refused():
    """Moving every logit alike changes nothing."""
    closure, params, _ = classifier(nn.Tanh(), torch.float32)
    assert (differenced(closure, params) @ F.pad(torch.ones(4), (360, 0))).norm() < 1e-4


@pytest.mark.parametrize("margin", [10, 14, 17, 30])
def test_a_solved_problem_is_not_refused(margin):
    w, y = (margin * torch.eye(3).float()).requires_grad_(), torch.arange(30) % 3
    x = (F.one_hot(y) + torch.randn(30, 3) / 30).float()
    wide = w.detach().double().requires_grad_()
    exact = torch.eye(9) @ Products(lambda: F.cross_entropy(x.double() @ wide, y), [wide])
    found = differenced(lambda: F.cross_entropy(x @ w, y), [w]) @ torch.eye(9)
    assert (found - exact).norm() < 0.01 * exact.norm() + 10 * torch.finfo(torch.float32).eps


def test_a_gradient_that_is_not_finite_is_left_to_the_optimizer():
    w = torch.zeros(3, requires_grad=True)
    assert (differenced(lambda: w.sqrt().sum(), [w]) @ torch.ones(3)).isnan().all()
