"""Operations whose second derivative torch lacks, and lrsfn supplies."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lrsfn
from lrsfn.curvature import Layout, evaluate
from tests.curvature.oracle import assert_close, assert_matches, dense_hessian, hessian_of

# torch's kernel has 1/6 in single precision, whatever the type.
SIXTH = 10 * torch.finfo(torch.float32).eps


def differenced_hessian(closure, w):
    """From torch's own first derivative, at a step that crosses no kink."""
    hessian = lrsfn.HessianOperator(lrsfn.finite_differences(closure), [w])
    return hessian @ torch.eye(w.numel())


@pytest.mark.parametrize("inplace", [False, True])
def test_hardsigmoid(inplace, check):
    layer, x = nn.Linear(4, 5), 6 * torch.randn(7, 4)
    params = list(layer.parameters())
    expected = dense_hessian(lambda: (F.relu6(layer(x) + 3) / 6).exp().sum(), params)
    check(lambda: F.hardsigmoid(layer(x), inplace).exp().sum(), params, expected, tolerance=SIXTH)


def test_a_checkpointed_hardsigmoid_moves_statistics_once(every_path):
    model, x = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5)), torch.randn(7, 4)
    params = list(model.parameters())
    expected = dense_hessian(lambda: (F.relu6(model(x) + 3) / 6).exp().sum(), params)
    model.append(nn.Hardsigmoid())
    for _ in every_path():
        before = int(model[1].num_batches_tracked)
        operator = hessian_of(lambda: checkpoint(model, x, use_reentrant=False).exp().sum(), params)
        assert_matches(operator, expected, SIXTH)
        assert model[1].num_batches_tracked == before + 1


CLASSES = torch.tensor([2, 0, 3])
LABELS = torch.tensor([[3, 0, -1, 1], [1, -1, 0, 0], [0, 1, 2, -1]])
MARGINS = {
    "hinge": (F.multi_margin_loss, CLASSES, {}),
    "squared": (F.multi_margin_loss, CLASSES, {"p": 2, "margin": 0.7}),
    "weighted": (F.multi_margin_loss, CLASSES, {"p": 2, "weight": torch.arange(4.0).double()}),
    "several labels": (F.multilabel_margin_loss, LABELS, {}),
}


@pytest.mark.parametrize("rows", [slice(None), 0])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("name", MARGINS)
def test_margin_losses(name, reduction, rows, check):
    loss, target, options = MARGINS[name]
    w = torch.randn(3, 4, requires_grad=True)

    def closure():
        return loss(w.sin()[rows], target[rows], reduction=reduction, **options).exp().sum()

    check(closure, [w], differenced_hessian(closure, w), tolerance=1e-7)
    gradient = evaluate(closure, Layout([w]), curvature=True).gradient
    assert_close(gradient, torch.autograd.grad(closure(), w)[0].flatten(), 1e-14)


def expanded_det(a):
    """By minors of the first row, which is a plain polynomial."""
    size = a.shape[-1]
    if size == 1:
        return a[..., 0, 0]
    minors = [a[..., 1:, [k for k in range(size) if k != j]] for j in range(size)]
    return sum((-1) ** j * a[..., 0, j] * expanded_det(minors[j]) for j in range(size))


MATRICES = {
    "regular": lambda: torch.randn(4, 4),
    "one zero": lambda: torch.diag(torch.tensor([1.0, 1, 0])),
    "two zeros": lambda: torch.diag(torch.tensor([2.0, 0, -1, 0])),
    "dependent rows": lambda: torch.arange(1.0, 10).view(3, 3),
    "nearly singular": lambda: torch.arange(1.0, 10).view(3, 3) + 1e-12 * torch.randn(3, 3),
    "zero": lambda: torch.zeros(2, 2),
    "scalar": lambda: torch.zeros(1, 1),
    "batch": lambda: torch.stack([torch.ones(3, 3), torch.randn(3, 3)]),
}


@pytest.mark.parametrize("name", MATRICES)
def test_det(name, check):
    w = MATRICES[name]().requires_grad_()
    expected = dense_hessian(lambda: (expanded_det(w) - 1).square().sum(), [w])
    check(lambda: (w.det() - 1).square().sum(), [w], expected)


@pytest.mark.parametrize("rank", [2, 3])
def test_complex_det(rank, check):
    a = torch.randn(3, 3, dtype=torch.complex128)
    a[rank:] = 0
    w = torch.view_as_real(a).clone().requires_grad_()

    def loss(det):
        return (det(torch.view_as_complex(w)) - 1 - 2j).abs().square()

    expected = dense_hessian(lambda: loss(expanded_det), [w])
    check(lambda: loss(torch.det), [w], expected, traced=False)


def test_det_of_a_matrix_that_is_not_finite():
    w = torch.full((3, 3), torch.nan, requires_grad=True)
    assert (lrsfn.HessianOperator(w.det, [w]) @ torch.ones(9)).isnan().all()
