"""LRSFN as the paper gives it."""

import pytest
import torch

import lrsfn
from lrsfn import reference
from tests.matrices import F64, relative_error, symmetric_with


def paper(params, **options):
    settings = {"lr": 1, "damping": 0.1, "refresh_every": 1, "momentum": 0, "safeguard": False}
    return lrsfn.LRSFN(params, **settings | options)


def bumpy(size):
    matrix = symmetric_with(torch.randn(size) * 0.8 ** torch.arange(size))
    return lambda w: w @ matrix.to(w) @ w / 2 + w.sin().sum() / 10


@pytest.mark.parametrize("backend", ["cpp", "torch"])
def test_steps_follow_the_reference_with_a_separate_hessian_loss(backend):
    loss, hessian_loss, expected = bumpy(30), bumpy(30), torch.randn(30, dtype=F64)
    params = [
        expected[:12].view(3, 4).T.contiguous().T,
        expected[12].clone(),
        expected[13:].clone(),
    ]
    optimizer = paper(
        [p.requires_grad_() for p in params], lr=0.05, rank=7, seed=3, backend=backend
    )

    def flat():
        return torch.cat([p.reshape(-1) for p in params])

    for draw in range(3):
        value = optimizer.step(lambda: loss(flat()), lambda: hessian_loss(flat()))
        assert value == pytest.approx(loss(expected).item())
        omega = reference.probes(30, 7, 3, draw)
        expected = reference.step(loss, expected, omega, 0.05, 0.1, hessian_loss)
        assert relative_error(flat().detach(), expected) < 1e-11
    record = optimizer.last_step
    assert (record.status, record.damping, record.step_size) == ("ok", 0.1, 0.05)
    assert (record.hessian_products, len(record.eigenvalues)) == (14, 7)


@pytest.mark.parametrize("rank", [10, 10_000])
def test_full_rank_is_dense_saddle_free_newton_even_with_tiny_damping(rank):
    loss, start = bumpy(10), torch.randn(10, dtype=F64)
    w = start.float().requires_grad_()
    paper([w], rank=rank, damping=1e-12).step(lambda: loss(w))
    hessian = torch.autograd.functional.hessian(loss, start)
    direction = reference.saddle_free_direction(hessian, torch.func.grad(loss)(start))
    assert relative_error(w.detach() - start, direction) < 1e-4


def test_a_saddle_that_attracts_newton_repels_it():
    curvature = torch.cat([torch.tensor([3.0, -2.0]), torch.full((20,), 0.01)])
    w = torch.full((22,), 1e-3, requires_grad=True)
    assert (w - curvature * w / curvature).abs().max() < 1e-9  # Newton lands on it at once
    optimizer = paper([w], rank=4, damping=0.02)
    for _ in range(8):
        optimizer.step(lambda: (curvature * w.square()).sum() / 2)
    assert w[1] > 0.2
    assert w[0].abs() < 1e-3


def test_curvature_is_refreshed_on_schedule():
    loss, w = bumpy(20), torch.randn(20, requires_grad=True)
    optimizer, work = paper([w], lr=0.01, rank=4, refresh_every=3), []
    for _ in range(7):
        optimizer.step(lambda: loss(w), lambda: loss(w))
        work.append((optimizer.last_step.hessian_products, optimizer.last_step.closure_calls))
    assert work == [(8, 2), (0, 1), (0, 1)] * 2 + [(8, 2)]


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_half_precision_parameters_take_the_float32_step(half):
    loss, start = bumpy(16), torch.randn(16).to(half)
    narrow, wide = start.clone().requires_grad_(), start.float().requires_grad_()
    for w in (narrow, wide):
        paper([w], lr=0.5, rank=16, damping=0.5).step(lambda w=w: loss(w.float()))
    assert relative_error(narrow.detach(), wide.detach()) < 2 * torch.finfo(half).eps


def test_groups_have_their_own_rate_and_decoupled_decay():
    loss, start = bumpy(12), torch.randn(12, dtype=F64)
    a, b = (piece.clone().requires_grad_() for piece in start.split(6))
    groups = [{"params": [a], "lr": 0.5, "weight_decay": 0.2}, {"params": [b]}]
    paper(groups, lr=0.1, rank=5, seed=0).step(lambda: loss(torch.cat([a, b])))
    direction = reference.step(loss, start, reference.probes(12, 5, 0), 1, 0.1) - start
    torch.testing.assert_close(a.detach(), 0.9 * start[:6] + 0.5 * direction[:6])
    torch.testing.assert_close(b.detach(), start[6:] + 0.1 * direction[6:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, F64])
def test_a_step_that_would_overflow_is_skipped(dtype):
    w = torch.ones(4, dtype=dtype, requires_grad=True)
    optimizer = paper([w], rank=1, lr=10, damping=1 / torch.finfo(dtype).max)
    with pytest.warns(RuntimeWarning, match="non-finite step"):
        optimizer.step(lambda: w.sum())
    assert (w == 1).all()


def test_a_block_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 1000)
    w = torch.ones(100_000, requires_grad=True)
    with pytest.raises(MemoryError, match="lower the rank"):
        paper([w], rank=40).step(lambda: w.square().sum())
    assert (w == 1).all()


def test_a_rank_past_the_limit_is_refused_at_once():
    with pytest.raises(ValueError, match="rank=513 .* up to 512"):
        paper([torch.ones(600, requires_grad=True)], rank=513)
