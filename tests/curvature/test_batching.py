"""A product under vmap is used only if it agrees with a looped one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lrsfn
from lrsfn.curvature import Layout, batching_check, evaluate
from lrsfn.curvature.batching_check import BatchingCheck
from tests.curvature.oracle import assert_close, assert_matches, dense_hessian, hessian_of

DISTANCES = {
    "to": lambda w, y: torch.cdist(y, w),
    "from": lambda w, y: torch.cdist(w, y),
    "both": lambda w, y: torch.cdist(w, w.cos()),
    "cubic": lambda w, y: torch.cdist(y, w, p=3),
    "manhattan": lambda w, y: torch.cdist(y, w, p=1),
    "batched": lambda w, y: torch.cdist(y.view(2, 4, 4), w),
    "pdist": lambda w, y: F.pdist(w),
    "pairwise": lambda w, y: F.pairwise_distance(w, y[:5]),
}


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("name", DISTANCES)
def test_distances(name, listed, every_path, monkeypatch):
    w, y = torch.randn(5, 4, requires_grad=True), torch.randn(8, 4)

    def closure():
        return DISTANCES[name](w, y).sin().sum()

    expected = dense_hessian(closure, [w])
    for _ in every_path():
        if not listed:
            monkeypatch.setattr(batching_check, "WRONG_UNDER_VMAP", set())
        assert_matches(hessian_of(closure, [w]), expected)


def break_vmap(monkeypatch, row):
    vmap = torch.func.vmap

    def broken(function):
        def run(pieces):
            products = vmap(function)(pieces)
            products[0][row] *= 1.01
            return products

        return run

    monkeypatch.setattr(torch.func, "vmap", broken)


def multiplied(closure, layout):
    """The operator, once its products have been found right."""
    operator = evaluate(closure, layout, curvature=True).hessian
    rows = torch.randn(6, layout.size)
    expected = rows @ dense_hessian(closure, layout.params)
    operator.multiply(rows, rows)
    assert_close(rows, expected, 1e-11)
    return operator


@pytest.mark.parametrize("row", range(6))
def test_any_wrong_row_is_caught_and_remembered(row, force, monkeypatch):
    force("vmap")
    w = torch.randn(7, requires_grad=True)
    layout = Layout([w])
    for _ in range(3):
        assert multiplied(lambda: w.sin().sum(), layout).chunk_rows(6) == 6
    break_vmap(monkeypatch, row)
    for _ in range(5):
        assert multiplied(lambda: w.cos().sum(), layout).chunk_rows(6) == 1


def test_checks_become_rare_and_outlast_a_bad_batch(force, monkeypatch):
    force("vmap")
    w = torch.randn(7, requires_grad=True)
    layout, passes, verdicts = Layout([w]), BatchingCheck.passes, []

    def noted(*arguments):
        verdicts.append(passes(*arguments))
        return verdicts[-1]

    monkeypatch.setattr(BatchingCheck, "passes", noted)
    operator = evaluate(lambda: (w * torch.nan).sin().sum(), layout, curvature=True).hessian
    operator.multiply(*torch.ones(2, 6, 7))
    for _ in range(30):
        multiplied(lambda: (w * 2).sin().sum(), layout)
    assert verdicts == [False] + 6 * [True]


@pytest.mark.parametrize("autocast", [False, True])
def test_rounding_is_no_disagreement(autocast, force):
    force("vmap")
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)).float()
    x = torch.randn(9, 8).float()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        hessian = lrsfn.HessianOperator(lambda: model(x).float().sin().sum(), model.parameters())
        hessian @ torch.randn(hessian.shape[0], 6)
    assert hessian.operator.chunk_rows(6) == 6
