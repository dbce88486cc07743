"""The secant history and the metric under it."""

import pytest
import torch

from lrsfn.curvature import Layout
from lrsfn.linalg.kronecker import KroneckerMetric
from lrsfn.linalg.secant import SecantHistory
from tests.matrices import F64, relative_error, symmetric_with


@pytest.mark.parametrize("pairs", [0, 1, 4, 11])
def test_the_history_is_dense_bfgs_on_its_latest_pairs(backend, pairs):
    history, device = SecantHistory(4, 30, F64, backend.device, backend.kernels), backend.device
    initial, steps = torch.rand(30, dtype=F64) + 0.1, torch.randn(pairs, 30, dtype=F64)
    changes = steps * (torch.rand(pairs, 30) + 0.1)
    for s, y in zip(steps, changes, strict=True):
        history.learn(s.to(device) / 2, y.to(device), float(s @ y), 2.0)
    dense = 0.7 * initial.diag()
    for s, y in zip(steps[-4:], changes[-4:], strict=True):
        reflect = torch.eye(30) - s.outer(y) / (s @ y)
        dense = reflect @ dense @ reflect.T + s.outer(s) / (s @ y)
    gradient = torch.randn(30, dtype=F64)
    found = history.descent(gradient.to(device), initial.to(device).mul, 0.7)
    assert relative_error(found, -dense @ gradient) < 1e-12


def fitted(shapes, hessian, fits):
    metric = KroneckerMetric(Layout([torch.zeros(shape, dtype=F64) for shape in shapes]))
    for _ in range(fits):
        steps = metric.apply("T", torch.randn(3, len(hessian), dtype=F64))
        metric.fit(steps, steps @ hessian)
    return metric


@pytest.mark.parametrize("bias", [4, 300], ids=["dense column", "diagonal column"])
def test_the_maps_of_the_metric_agree(bias):
    shapes = [(4, 3), (bias,), (2, 2, 3), (), (4, 3), (1, 5), (40, 2), (0, 3), (2, 40)]
    size = sum(torch.Size(shape).numel() for shape in shapes)
    metric = fitted(shapes, torch.logspace(0, -3, size, dtype=F64).diag(), 15)
    identity = torch.eye(size, dtype=F64)
    root = metric.apply("T", identity).T
    expected = {"Tᵀ": root.T, "T⁻¹": root.inverse(), "T⁻ᵀ": root.inverse().T, "P": root @ root.T}
    assert relative_error(root, identity) > 0.1
    for name, matrix in expected.items():
        assert relative_error(metric.apply(name, identity).T, matrix) < 1e-12
        assert relative_error(metric.apply(name, identity[5]), matrix[:, 5]) < 1e-12


def test_the_metric_learns_kronecker_products_and_scales():
    rows, columns = (symmetric_with(torch.logspace(0, -3, size)) for size in (12, 9))
    product = torch.kron(rows.contiguous(), columns.contiguous())
    hessian = torch.block_diag(product, 1e3 * product, torch.logspace(0, -4, 6, dtype=F64).diag())
    root = fitted([(12, 9), (12, 9), (6,)], hessian, 100).apply("T", torch.eye(222, dtype=F64))
    assert torch.linalg.cond(hessian) > 1e8
    assert torch.linalg.cond(root @ hessian @ root.T) < 30
