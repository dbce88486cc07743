"""Nothing that is not finite reaches the weights or the state."""

import math
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

from lrsfn.optim import base
from lrsfn.optim.status import MAX_NON_FINITE_STEPS
from tests.optimizers import BY_NAME, DEFAULTS, VARIANTS, WARM_START, Problem, each, trained

# Each is added to the loss, and takes a parameter less its own value.
FAULTS = {
    "loss": lambda zero: math.inf,
    "gradient": lambda zero: zero.sqrt().sum(),
    "curvature": lambda zero: zero.pow(1.5).sum(),
}


@pytest.fixture(autouse=True, params=["immediate", "deferred"])
def guards(request, monkeypatch):
    """A GPU's checks mask the update instead of raising. They run on a CPU too."""
    monkeypatch.setattr(base, "_defers_checks", lambda device: request.param == "deferred")


def faulty(problem, fault):
    param = problem.params[0]
    return lambda: problem.loss() + FAULTS[fault](param - param.detach())


def assert_no_nan(optimizer):
    for value in tree_leaves(optimizer.state_dict()):
        assert not (isinstance(value, torch.Tensor) and value.isnan().any())


@each([*VARIANTS, WARM_START])
def test_finite_steps_do_not_depend_on_the_guard(make, monkeypatch):
    found = trained(make)
    monkeypatch.undo()
    assert torch.equal(found, trained(make))


SELF_TUNING = [BY_NAME[name] for name in ("LRSFN", "LRSFN-momentum", "LRSFN-adaptive")]
SKIPPING = [
    pytest.param(make, fault, id=f"{fault}-{make.name}")
    for make in VARIANTS
    for fault in FAULTS
    if fault != "curvature" or make not in SELF_TUNING
]


@each(SELF_TUNING)
def test_a_step_that_tunes_itself_goes_on_without_its_curvature(make):
    problem = Problem()
    optimizer, start = make(problem.params), problem.loss()
    for _ in range(5):
        optimizer.step(faulty(problem, "curvature"))
        assert optimizer.last_step.status == "ok"
        assert_no_nan(optimizer)
    assert problem.loss() < start


@pytest.mark.parametrize(("make", "fault"), SKIPPING)
def test_the_step_is_skipped_with_a_status_and_a_warning(make, fault):
    problem = Problem()
    optimizer, start = make(problem.params, weight_decay=0.1), problem.loss()
    with pytest.warns(RuntimeWarning, match=f"non-finite {fault}; (check|look)"):
        optimizer.step(faulty(problem, fault))
    assert optimizer.last_step.status == f"non-finite {fault}"
    assert optimizer.last_step.step_size == 0
    assert torch.equal(problem.weights, Problem().weights)
    assert_no_nan(optimizer)
    for _ in range(3):
        optimizer.step(problem.loss)
        assert optimizer.last_step.status == "ok"
    assert problem.loss() < start


@each([*VARIANTS, WARM_START])
@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_run_of_bad_steps_warns_once(make, fault):
    problem = Problem()
    optimizer = make(problem.params)
    optimizer.step(problem.loss)
    weights = problem.weights
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            optimizer.step(faulty(problem, fault))
    assert len(caught) == 1
    assert torch.equal(problem.weights, weights)
    assert_no_nan(optimizer)
    optimizer.step(problem.loss)
    assert optimizer.last_step.status == "ok"


@each(DEFAULTS)
@pytest.mark.filterwarnings("ignore:a step was skipped")
def test_a_long_run_raises(make):
    problem = Problem()
    optimizer = make(problem.params)
    for _ in range(MAX_NON_FINITE_STEPS - 1):
        optimizer.step(faulty(problem, "gradient"))
    with pytest.raises(RuntimeError, match="in a row.*non-finite gradient"):
        optimizer.step(faulty(problem, "gradient"))
    assert torch.equal(problem.weights, Problem().weights)
    assert_no_nan(optimizer)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["LRSFN-paper", "AdamLRSFN"])
def test_a_step_that_would_overflow_is_skipped(name, dtype):
    problem = Problem(dtype=dtype)
    optimizer = BY_NAME[name](problem.params, lr=1e3 * torch.finfo(dtype).max)
    with pytest.warns(RuntimeWarning, match="non-finite step; lower lr"):
        optimizer.step(problem.loss)
    assert torch.equal(problem.weights, Problem(dtype=dtype).weights)
