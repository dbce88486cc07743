"""What a run leaves alone, what it keeps, and how it ends."""

import gc
import sys
import warnings
import weakref

import pytest
import torch

from lrsfn_kernels.dispatch import get_backend
from tests.optimizers import DEFAULTS, VARIANTS, Problem, assert_same, each, trained

SEARCHING = [variant for variant in VARIANTS if variant.searches]


@each()
def test_the_global_generator_is_untouched(make):
    before = torch.get_rng_state()
    trained(make, seed=None)
    assert torch.equal(torch.get_rng_state(), before)


@each()
def test_no_graph_outlives_its_step(make):
    problem, saved = Problem(), []
    optimizer = make(problem.params)
    problem.model[1].register_forward_hook(
        lambda module, x, y: saved.append(weakref.ref(y.untyped_storage()))
    )
    gc.disable()
    try:
        losses = [optimizer.step(problem.backward_closure(optimizer)) for _ in range(4)]
        assert len(saved) >= len(losses) and not any(storage() is not None for storage in saved)
    finally:
        gc.enable()


@each(DEFAULTS)
@pytest.mark.exhaustive
def test_memory_is_flat_over_a_thousand_steps(make):
    problem = Problem()
    optimizer = make(problem.params)

    def held_after(steps):
        for _ in range(steps):
            problem.x = torch.randn_like(problem.x)
            optimizer.step(problem.backward_closure(optimizer))
        gc.collect()
        tensors = sum(type(value) is torch.Tensor for value in gc.get_objects())
        return tensors, sys.getallocatedblocks()

    early, late = held_after(99), held_after(1002)
    # A leak would hold at least one block for each step.
    assert late[0] <= early[0] and late[1] - early[1] < 500


@each(SEARCHING)
def test_a_failed_search_restores_every_bit(make):
    problem = Problem(dtype=torch.float32)
    optimizer, start = make(problem.params, weight_decay=0.1), problem.weights
    optimizer.step(lambda: problem.loss() + 10.0 * (not torch.equal(problem.weights, start)))
    assert optimizer.last_step.closure_calls > 2
    assert optimizer.last_step.status in ("line search failed", "step rejected", "converged")
    assert torch.equal(problem.weights, start)


@each(SEARCHING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_search_converges_as_far_as_the_dtype_allows(make, dtype):
    weights, scales = torch.ones(3, dtype=dtype, requires_grad=True), torch.tensor([40, 50, 60])
    optimizer = make([weights])
    for _ in range(100):
        optimizer.step(lambda: 1 + scales.to(dtype) @ (weights - 0.3).cosh())
        if optimizer.last_step.status != "ok":
            break
    assert optimizer.last_step.status == "converged"
    assert (weights - 0.3).abs().max() < 20 * torch.finfo(dtype).eps ** 0.5


@each(DEFAULTS)
def test_without_the_extension_auto_warns_once_and_a_named_backend_raises(make, monkeypatch):
    expected = trained(make)
    monkeypatch.setitem(sys.modules, "lrsfn_kernels.backends.cpp_backend", None)
    get_backend.cache_clear()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert_same(trained(make), expected)
        assert len(caught) == 1 and "slower torch backend" in str(caught[0].message)
        with pytest.raises(RuntimeError, match="cpp backend cannot run"):
            make(Problem().params, backend="cpp")
    finally:
        get_backend.cache_clear()


@each(DEFAULTS)
def test_a_parameter_with_no_gradient_does_not_decay(make):
    problem, unused = Problem(), torch.ones(3, 4, dtype=torch.float64, requires_grad=True)
    optimizer = make([*problem.params, unused], weight_decay=0.1)
    for closure in (problem.loss, problem.backward_closure(optimizer)):
        optimizer.step(closure)
    assert (unused - 1).abs().max() < 1e-12


def test_a_closure_that_freezes_a_layer_after_backward_still_steps():
    problem, make = Problem(), DEFAULTS[0]
    optimizer = make(problem.params)
    for last in (False, True):

        def closure(last=last):
            loss = problem.backward_closure(optimizer)()
            problem.model[0].requires_grad_(not last)
            return loss

        optimizer.step(closure)
    assert_same(problem.weights, trained(make, steps=2))
