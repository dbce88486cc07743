"""Closures of every style, and recordings, give the right loss, gradient and Hessian."""

import gc
import threading
import weakref

import pytest
import torch
from torch import nn

import lrsfn
from lrsfn.curvature import Layout, Recording, evaluate
from tests.curvature.oracle import assert_close, assert_matches, dense_hessian, hessian_of


class Problem:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
        self.x, self.params = torch.randn(6, 4), list(self.model.parameters())
        self.layout, self.loss = Layout(self.params), self.part()
        self.gradient = self.layout.flatten(torch.autograd.grad(self.loss, self.params))
        self.hessian = dense_hessian(self.part, self.params)

    def part(self, rows=slice(None)):
        return self.model(self.x[rows]).cos().sum()

    def assert_found(self, evaluation):
        assert not evaluation.loss.requires_grad
        assert evaluation.loss.shape == ()
        assert_close(evaluation.loss, self.loss, 1e-14)
        assert_close(evaluation.gradient, self.gradient, 1e-14)
        if evaluation.hessian is not None:
            assert_matches(evaluation.hessian, self.hessian)


@pytest.fixture
def problem():
    return Problem()


def lbfgs_style(problem):
    problem.model.zero_grad()
    loss = problem.part()
    loss.backward()
    return loss


def accumulating(problem):
    problem.model.zero_grad()
    problem.part(slice(2)).backward()
    torch.autograd.backward([problem.part(slice(2, 3)), problem.part(slice(3, 4))])
    (problem.part(slice(4, 6)) / torch.tensor([4.0, 8.0])).backward(torch.tensor([2.0, 4.0]))


STYLES = {
    "returns the loss": Problem.part,
    "returns one element": lambda problem: problem.part().view(1, 1),
    "calls backward": lbfgs_style,
    "returns a number": lambda problem: lbfgs_style(problem).item(),
    "accumulates": accumulating,
}


@pytest.mark.parametrize("curvature", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_closure_style(style, curvature, problem, every_path):
    for _ in every_path():
        with torch.no_grad():
            found = evaluate(lambda: STYLES[style](problem), problem.layout, curvature=curvature)
        assert (found.hessian is not None) == curvature
        problem.assert_found(found)
        assert all(p.grad is None or not p.grad.requires_grad for p in problem.params)


def test_clipping_changes_the_gradient_only(problem):
    def closure():
        loss = lbfgs_style(problem)
        nn.utils.clip_grad_norm_(problem.params, 0.01)
        return {"loss": loss}

    found = evaluate(closure, problem.layout, curvature=True)
    assert_close(found.gradient, 0.01 * problem.gradient / problem.gradient.norm(), 1e-6)
    assert_matches(found.hessian, problem.hessian)
    assert not found.result["loss"].requires_grad


def test_hessian_batch_leaves_grad_alone(problem):
    problem.params[0].grad = kept = torch.ones(5, 4)

    def closure():
        problem.model.zero_grad(set_to_none=False)
        problem.part().backward()

    found = evaluate(closure, problem.layout, gradient=False, curvature=True)
    assert found.gradient is None
    assert problem.params[0].grad is kept and kept.eq(1).all() and problem.params[1].grad is None


def test_recording_accumulates(problem, every_path):
    for _ in every_path():
        problem.model.zero_grad()
        recording = Recording(problem.layout, curvature=True)
        for rows in (slice(2), slice(2, 6)):
            with recording:
                problem.part(rows).backward()
        problem.assert_found(recording.evaluation())
        with pytest.raises(RuntimeError, match="nothing was recorded"):
            recording.evaluation()


def test_pieces_add_with_one_live_graph(problem, every_path):
    live = weakref.WeakSet()

    class Marker:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            live.add(self)

    def piece(rows):
        def closure():
            assert not live
            with torch.autograd.graph.saved_tensors_hooks(Marker, lambda marker: marker.tensor):
                return problem.part(rows)

        return closure

    for _ in every_path():
        closures = [piece(slice(1)), piece(slice(1, 4)), piece(slice(4, 6))]
        problem.assert_found(evaluate(closures, problem.layout, curvature=True))


def test_pieces_keep_their_dropout_masks_in_a_step():
    def step(as_pieces):
        torch.manual_seed(0)
        problem = Problem()
        problem.model.insert(1, nn.Dropout())
        pieces = [lambda: problem.part(slice(2)), lambda: problem.part(slice(2, 6))]
        optimizer = lrsfn.LRSFN(problem.params, rank=4)
        optimizer.step(problem.part, pieces if as_pieces else lambda: pieces[0]() + pieces[1]())
        return optimizer.last_step.eigenvalues

    assert_close(step(True), step(False), 1e-10)


def test_none_skips(problem):
    assert evaluate(lambda: None, problem.layout, curvature=True) is None


@pytest.mark.parametrize("curvature", [False, True])
@pytest.mark.parametrize(
    "closure, message",
    [
        (lambda problem: problem.model(problem.x), "one real number"),
        (lambda problem: problem.part().item(), "without .item"),
        (lambda problem: problem.part().detach(), "does not depend"),
        (lambda problem: torch.ones((), requires_grad=True) * 2, "does not depend"),
    ],
)
def test_bad_loss(closure, message, curvature, problem):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate(lambda: closure(problem), problem.layout, curvature=curvature)


def test_torch_is_left_as_found_after_an_error(problem):
    backward, call = torch.autograd.backward, nn.BatchNorm1d.__call__
    with pytest.raises(ZeroDivisionError):
        evaluate(lambda: 1 / 0, problem.layout, curvature=True)
    assert torch.autograd.backward is backward and nn.BatchNorm1d.__call__ is call
    assert torch.backends.cuda.flash_sdp_enabled() and gc.isenabled()


def test_another_threads_backward_is_not_counted(problem):
    def closure():
        thread = threading.Thread(target=torch.ones((), requires_grad=True).backward)
        thread.start()
        thread.join()
        return problem.part()

    problem.assert_found(evaluate(closure, problem.layout))


def test_nothing_waits_for_the_garbage_collector(problem, every_path):
    def tensors():
        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    def sketch():
        operator = hessian_of(lambda: lbfgs_style(problem), problem.params)
        assert_matches(operator, problem.hessian)

    for _ in every_path():
        sketch()
        gc.collect()
        gc.disable()
        try:
            before = tensors()
            sketch()
            assert tensors() == before
        finally:
            gc.enable()
