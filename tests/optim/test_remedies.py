"""LRSFN beyond the paper's setting, and what the searches share."""

import math
from contextlib import nullcontext

import pytest
import torch

import lrsfn
from tests.matrices import F64, relative_error, symmetric_with

SEARCHING = [
    lambda params: lrsfn.LRSFN(params, step_control="armijo"),
    lambda params: lrsfn.LRSFN(params, step_control="trust_region"),
    lambda params: lrsfn.LRSFN(params, step_control="armijo", momentum=0.9),
    lambda params: lrsfn.FullBatchLRSFN(params, max_iter=1),
]


@pytest.mark.parametrize("make", SEARCHING)
def test_a_search_descends_where_newton_overshoots(make):
    w = torch.linspace(2, 6, 6, dtype=F64).requires_grad_()
    optimizer = make([w])
    losses = [optimizer.step(lambda: w.cosh().log().sum()).item() for _ in range(80)]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 1e-3


@pytest.mark.parametrize("make", SEARCHING)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, F64])
def test_a_failed_search_leaves_the_weights_bit_for_bit(make, dtype):
    w = torch.cat([torch.randn(30), torch.tensor([-0.0])]).to(dtype).requires_grad_()
    before, optimizer = w.detach().clone(), make([w])

    def misleading():
        """Its gradient points downhill, and every move raises it."""
        return (w - 2).square().sum() + 1e4 * (w != before).any()

    optimizer.step(misleading)
    assert optimizer.last_step.status in ("line search failed", "step rejected", "converged")
    assert optimizer.last_step.step_size == 0
    assert torch.equal(w.detach().view(torch.uint8), before.view(torch.uint8))


def test_the_rank_adapts_to_a_tolerance_and_is_rechecked():
    w = torch.ones(200, dtype=F64, requires_grad=True)
    optimizer = lrsfn.LRSFN([w], lr=0, rank=100, refresh_every=1, rank_tolerance=1e-3)
    ranks = []
    for decay in [0.3] + [0.8] * 10:
        values = decay ** torch.arange(200, dtype=F64)
        optimizer.step(lambda values=values: (values * w * w).sum() / 2)
        found = optimizer.last_step.eigenvalues
        assert optimizer.last_step.hessian_products == 2 * len(found)
        ranks.append(len(found))
    assert 6 <= ranks[0] == ranks[9] <= 16
    assert 31 <= ranks[10] <= 60
    assert relative_error(found, values[: len(found)]) < 1e-3


def test_a_warm_start_takes_first_order_steps_and_then_hands_over():
    w = torch.full((9,), 5.0, requires_grad=True)
    optimizer = lrsfn.LRSFN([w], rank=3, warmup_steps=4)
    for _ in range(4):
        optimizer.step(lambda: w.square().sum())
        assert optimizer.last_step.hessian_products == 0
    torch.testing.assert_close(w.detach(), torch.full((9,), 4.996))
    optimizer.step(lambda: w.square().sum())
    assert optimizer.last_step.hessian_products == 6


def test_momentum_is_the_heavy_ball():
    matrix, w = symmetric_with([3, 2, 1]), torch.ones(3, dtype=F64, requires_grad=True)
    optimizer = lrsfn.LRSFN([w], lr=0.1, damping=1.0, momentum=0.5, safeguard=False)
    expected, velocity = torch.ones(3, dtype=F64), 0
    for _ in range(4):
        optimizer.step(lambda: w @ matrix @ w / 2)
        velocity = 0.5 * velocity + matrix @ expected
        expected = expected - 0.1 * torch.linalg.solve(matrix + torch.eye(3), velocity)
    torch.testing.assert_close(w.detach(), expected)


def test_the_safeguard_bounds_a_step_that_would_blow_up():
    w = torch.full((100,), 3.0, requires_grad=True)
    lrsfn.LRSFN([w], damping=1e-9).step(lambda: -w.sum())
    assert (w - 3).norm().item() == pytest.approx(0.15 * 30, rel=1e-4)


def test_a_search_damps_by_the_small_end_of_the_spectrum():
    w, values = torch.full((50,), 0.01, requires_grad=True), 0.9 ** torch.arange(50)
    optimizer = lrsfn.LRSFN([w], rank=10, step_control="armijo")
    optimizer.step(lambda: (values * w * w).sum())
    assert optimizer.last_step.damping == pytest.approx(optimizer.last_step.eigenvalues[-1].item())


def test_michalewicz_with_automatic_damping():
    index, lowest = torch.arange(1, 101), []
    for seed in range(10):
        torch.manual_seed(seed)
        w = torch.randn(100, dtype=F64, requires_grad=True)
        optimizer = lrsfn.LRSFN([w], lr=1, rank=40, refresh_every=1, momentum=0)

        def loss(w=w):
            return -(w.sin() * (index * w * w / math.pi).sin() ** 20).sum()

        lowest.append(min(optimizer.step(loss).item() for _ in range(100)))
    assert sum(lowest) / 10 <= -20


@pytest.mark.parametrize(("refresh_every", "refused"), [(1, False), (2, True)])
def test_only_a_step_that_repeats_itself_can_be_captured(monkeypatch, refresh_every, refused):
    w = torch.ones(9, requires_grad=True)
    optimizer = lrsfn.LRSFN([w], refresh_every=refresh_every)
    optimizer.step(lambda: w.square().sum())
    before = w.detach().clone()
    monkeypatch.setattr("lrsfn.optim.base.is_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph") if refused else nullcontext():
        optimizer.step(lambda: w.square().sum())
    assert torch.equal(w, before) == refused
