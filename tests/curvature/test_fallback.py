"""Wherever the tracer fails, autograd gives the same result, and real refusals still surface."""

import copy
import itertools

import pytest
import torch
from torch import nn

import lrsfn
from lrsfn.curvature.refusal import SecondDerivativeError
from lrsfn.curvature.traced import compression, operator, program, record
from tests.curvature.oracle import assert_close, assert_matches, dense_hessian, hessian_of, kinds
from tests.optimizers import flat

PLACES = {
    "recording": (record._Recorder, "_constant"),
    "folding": (record, "fold"),
    "choosing": (operator, "choose"),
    "planning": (program.Program, "_compile"),
    "storing": (program._Store, "run"),
    "planning the second pass": (compression, "_choose_cuts"),
    "second pass": (compression.Compression, "run"),
}


@pytest.fixture
def tracer_must_not_fail():
    """Here it is made to."""


@pytest.fixture
def break_at(monkeypatch):
    def break_at(place, call=0, error=ZeroDivisionError):
        """That call raises once it has done its work."""
        original, calls = getattr(*PLACES[place]), itertools.count()

        def broken(*arguments):
            result = original(*arguments)
            if next(calls) == call:
                raise error("on purpose\nand at length")
            return result

        monkeypatch.setattr(*PLACES[place], broken)

    return break_at


@pytest.fixture
def model():
    """It has each kind of coordinates."""
    return nn.Sequential(
        *(nn.Embedding(20, 4), nn.Conv1d(3, 3, 2, padding=1), nn.Tanh(), nn.Conv1d(3, 6, 4)),
        *(nn.Flatten(), nn.Tanh(), nn.Linear(12, 3)),
    )


def loss_of(model):
    return lambda: model(torch.tensor([[1, 7, 1]])).cos().sum()


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_autograd_takes_over_and_paths_say_why(place, compact, model, force, break_at):
    closure, params = loss_of(model), list(model.parameters())
    force("compact")
    break_at(place)
    hessian = hessian_of(closure, params, compact)
    assert_matches(hessian, dense_hessian(closure, params))
    assert set(kinds(hessian)) == {"autograd"}
    break_at(place)
    reasons = {path[2:] for path in lrsfn.hessian_paths(closure, model)}
    assert reasons == {("autograd", "the tracer failed (ZeroDivisionError: on purpose)")}


@pytest.mark.parametrize("path", ["traced", "compact"])
def test_rows_that_are_half_overwritten(path, model, force, break_at):
    closure, params = loss_of(model), list(model.parameters())
    dense = dense_hessian(closure, params)
    for call in itertools.count():
        force(path)
        break_at("storing", call, torch.OutOfMemoryError)
        hessian = hessian_of(closure, params)
        rows = torch.randn(7, hessian.size)
        expected = hessian.coordinates.lift(rows) @ dense
        hessian.multiply(rows, rows)
        assert_close(hessian.coordinates.lift(rows), expected, 1e-11)
        if "autograd" not in kinds(hessian):
            break
    assert call >= len(params)


@pytest.mark.parametrize("place, call", [("storing", 3), ("second pass", 0)])
def test_a_step_is_the_same(place, call, model, force, break_at):
    def stepped(model):
        optimizer = lrsfn.LRSFN(model.parameters(), lr=0.1, rank=6, damping=1.0, seed=0)
        optimizer.step(loss_of(model))
        return flat(model.parameters())

    force("compact")
    start, expected = flat(model.parameters()), stepped(copy.deepcopy(model))
    break_at(place, call)
    assert_close(stepped(model) - start, expected - start, 1e-9)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SecondDerivativeError])
@pytest.mark.parametrize("place", PLACES)
def test_an_interrupt_or_a_refusal_is_not_a_failure(place, error, model, force, break_at):
    force("compact")
    break_at(place, error=error)
    with pytest.raises(error):
        lrsfn.hessian_paths(loss_of(model), model)


def test_weights_changed_after_tracing_are_refused(model, force):
    force("compact")
    hessian = lrsfn.HessianOperator(loss_of(model), model.parameters())
    vectors = torch.ones(hessian.shape[0], 2)
    hessian @ vectors
    with torch.no_grad():
        model[3].weight += 0.1
    with pytest.raises(RuntimeError, match="modified in place"):
        hessian @ vectors
    assert "autograd" not in kinds(hessian.operator)
