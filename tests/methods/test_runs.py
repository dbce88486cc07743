"""Whole runs of every method, and what each does with a loss that misbehaves."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lrsfn
from lrsfn.optim import base
from tests.matrices import F64, symmetric_with
from tests.methods.problems import (
    FIXED,
    METHODS,
    SEARCHING,
    gradient_norm,
    logistic,
    quadratic,
    rosenbrock,
)

FIRST_ORDER_RATE = ("scaled-gd", "sgi")


def run(optimizer, loss, steps):
    return [float(optimizer.step(loss)) for _ in range(steps)]


@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize("name", METHODS)
def test_logistic_regression(name, dtype):
    w, loss = logistic(dtype=dtype)
    run(METHODS[name]([w]), loss, 60 if "scaled-gd" in name else 10)
    assert gradient_norm(loss, w) < 3e-4


@pytest.mark.parametrize("name", [n for n in SEARCHING if n not in FIRST_ORDER_RATE])
def test_rosenbrock_falls_at_every_step_to_the_minimum(name):
    w = torch.zeros(4, dtype=F64, requires_grad=True)
    losses = run(SEARCHING[name]([w]), lambda: rosenbrock(w), 50)
    assert losses == sorted(losses, reverse=True)
    assert_close(w.detach(), torch.ones(4, dtype=F64), atol=1e-5, rtol=0)


@pytest.mark.parametrize("method", [lrsfn.Newton, lrsfn.SaddleFreeNewton])
def test_rosenbrock_in_fifteen_steps_as_in_the_paper(method):
    w = torch.zeros(10, dtype=F64, requires_grad=True)
    losses = run(method([w]), lambda: rosenbrock(w), 16)
    assert max(losses) > 400 and losses[15] < 1e-18


@pytest.mark.parametrize("name", [*(n for n in SEARCHING if n != "newton"), "newton-fixed"])
def test_only_plain_newton_is_caught_by_a_saddle(name):
    w = torch.tensor([1.0, 0.01], dtype=F64, requires_grad=True)
    losses = run(METHODS[name]([w]), lambda: w[0] ** 2 + (w[1] ** 2 - 1) ** 2, 40)
    assert losses[-1] == pytest.approx(1.0 if name == "newton-fixed" else 0.0, abs=1e-6)


@pytest.mark.parametrize("name", SEARCHING)
def test_a_network_trains_with_unequal_rates_and_a_hessian_batch(name):
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1))
    x = torch.randn(128, 3)
    y, frozen = x[:, :1].sin(), model[0].bias.detach().clone()
    groups = [{"params": [model[0].weight], "lr": 0.3}, {"params": [model[0].bias], "lr": 0.0}]
    optimizer = SEARCHING[name]([*groups, {"params": model[2].parameters()}])
    losses = []
    for _ in range(25):
        half = torch.randperm(128)[:64]
        closures = [lambda b=b: F.mse_loss(model(x[b]), y[b]) for b in (slice(None), half)]
        losses.append(float(optimizer.step(*closures)))
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] / 4
    assert torch.equal(model[0].bias, frozen)


@pytest.mark.parametrize("name", ["newton", "scaled-gd", "cg-preconditioned", "steihaug", "sgi"])
@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_the_scale_of_the_loss_does_not_matter(name, scale):
    w, loss = logistic(dtype=torch.float32)
    run(SEARCHING[name]([w]), loss, 3)
    expected = w.detach().clone()
    w.detach().zero_()
    run(SEARCHING[name]([w]), lambda: scale * loss(), 3)
    assert_close(w.detach(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("fault", ["loss", "curvature"])
@pytest.mark.parametrize("name", METHODS)
def test_a_non_finite_step_changes_nothing(name, fault, deferred, monkeypatch):
    monkeypatch.setattr(base, "_defers_checks", lambda device: deferred)
    w, loss = logistic()
    optimizer = METHODS[name]([w])
    faults = {"loss": lambda: loss() * torch.nan, "curvature": lambda: loss() + w.abs()[0] ** 1.5}
    with pytest.warns(RuntimeWarning, match=f"non-finite {fault}"):
        optimizer.step(faults[fault])
    assert not w.any()
    assert float(optimizer.step(loss)) > float(loss().detach())


@pytest.mark.parametrize("name", METHODS)
def test_a_minimum_and_a_loss_with_no_curvature(name):
    w, loss, _ = quadratic(symmetric_with([3.0, 2.0, 1.0]), torch.zeros(3, dtype=F64))
    optimizer = METHODS[name]([w])
    optimizer.step(loss)
    assert not w.any() and optimizer.last_step.status == ("ok" if name in FIXED else "converged")
    optimizer.step(w.sum)
    assert optimizer.last_step.status == "ok" and (w < 0).all()


@pytest.mark.parametrize("name", METHODS)
def test_a_checkpoint_resumes_bit_for_bit(name):
    w, loss = logistic()
    optimizer = METHODS[name]([w], lr=0.5)
    run(optimizer, loss, 2)
    saved, start = copy.deepcopy(optimizer.state_dict()), w.detach().clone()
    expected = run(optimizer, loss, 4)
    w.detach().copy_(start)
    resumed = METHODS[name]([w], seed=99)
    resumed.load_state_dict(saved)
    assert run(resumed, loss, 4) == expected


@pytest.mark.parametrize("name", FIXED)
def test_a_recording_gives_the_closures_step(name):
    w, loss = logistic()
    FIXED[name]([w]).step(loss)
    expected = w.detach().clone()
    w.detach().zero_()
    optimizer = FIXED[name]([w])
    with optimizer.record():
        loss().backward()
    optimizer.step()
    assert_close(w.detach(), expected)


def test_forcing_terms_set_the_rate():
    def last_fall(forcing):
        torch.manual_seed(0)
        w, loss = logistic(rows=400, size=40)
        optimizer, norms = lrsfn.NewtonCG([w], forcing=forcing, search=None), [1.0]
        while norms[-1] > 1e-9:
            optimizer.step(loss)
            norms.append(gradient_norm(loss, w))
        return norms[-1] / norms[-2]

    assert last_fall(0.5) > 0.1 > 1e-3 > last_fall("superlinear") > last_fall("quadratic")
