import copy
import io
import pickle

import pytest
import torch

import lrsfn
from lrsfn.curvature import costs
from tests.optimizers import (
    BY_NAME,
    DEFAULTS,
    Problem,
    assert_equal_states,
    assert_same,
    each,
    snapshot,
    trained,
)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def started(make, steps=2, dtype=torch.float64, **options):
    problem = Problem(dtype=dtype)
    optimizer = make(problem.params, **options)
    for _ in range(steps):
        optimizer.step(problem.loss)
    return problem, optimizer


def resumed(make, problem, optimizer, **options):
    """A new model and optimizer, whose own options the checkpoint must replace."""
    new = Problem(dtype=problem.x.dtype)
    new.model.load_state_dict(problem.model.state_dict())
    optimizer_anew = make(new.params, lr=0.123, seed=77, **options)
    optimizer_anew.load_state_dict(through_a_file(optimizer.state_dict()))
    return new, optimizer_anew


@each(BY_NAME.values())
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_resuming_at_every_step_is_exact(make, dtype):
    problem, optimizer = started(make, 0, dtype)
    for _ in range(7):
        problem, optimizer = resumed(make, problem, optimizer)
        optimizer.step(problem.loss)
    straight, uninterrupted = started(make, 7, dtype)
    assert torch.equal(problem.weights, straight.weights)
    assert_equal_states(optimizer.state_dict(), uninterrupted.state_dict())


def test_resuming_in_compact_coordinates_is_exact(monkeypatch):
    monkeypatch.setattr(costs, "tracing_pays", lambda *shapes: True)

    def build():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Tanh())
        x, optimizer = torch.randn(2, 300), lrsfn.LRSFN(model.parameters(), rank=3, refresh_every=3)
        return model, optimizer, lambda: model(x).sub(0.5).square().mean()

    (model, optimizer, loss), (twin, resuming, twin_loss) = build(), build()
    optimizer.step(loss)
    saved = through_a_file(optimizer.state_dict())
    assert saved["lrsfn"]["direction"]["preconditioner"]["basis"].shape[1] < 300 * 300
    twin.load_state_dict(model.state_dict())
    resuming.load_state_dict(saved)
    for _ in range(4):
        optimizer.step(loss)
        resuming.step(twin_loss)
    assert torch.equal(twin[0].weight, model[0].weight)


@each(DEFAULTS)
@pytest.mark.parametrize("how", ["checkpoint", "in place"])
def test_another_backend_carries_on(make, how):
    problem, optimizer = started(make, backend="cpp")
    if how == "checkpoint":
        problem, optimizer = resumed(make, problem, optimizer, backend="torch")
    else:
        optimizer.param_groups[0]["backend"] = "torch"
    for _ in range(3):
        optimizer.step(problem.loss)
    assert optimizer._parts.direction.backend.name == "torch"
    assert_same(problem.weights, trained(make, 5))


@each(DEFAULTS)
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_another_device_carries_on(make):
    problem, optimizer = started(make)
    for device in ("cuda", "cpu"):
        saved = through_a_file(optimizer.state_dict())
        problem.model.to(device)
        problem.x, problem.y = problem.x.to(device), problem.y.to(device)
        optimizer = make(problem.params)
        optimizer.load_state_dict(saved)
        for _ in range(2):
            optimizer.step(problem.loss)
    assert_same(problem.weights, trained(make, 6), 1e-7)


@each(DEFAULTS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_independent(make, clone):
    original = started(make)
    for problem, optimizer in (clone(original), original):
        for _ in range(3):
            optimizer.step(problem.loss)
        assert torch.equal(problem.weights, trained(make, 5))


@each(DEFAULTS)
def test_stepping_leaves_the_loaded_dictionary_alone(make):
    problem, optimizer = started(make)
    saved, kept = snapshot(optimizer), snapshot(optimizer)
    optimizer.load_state_dict(saved)
    for _ in range(3):
        optimizer.step(problem.loss)
    assert_equal_states(saved, kept)


@each(DEFAULTS)
def test_saving_while_frozen_keeps_the_state(make):
    problem, optimizer = started(make)
    before = snapshot(optimizer)
    problem.model.requires_grad_(False)
    assert_equal_states(snapshot(optimizer), before)


def other_optimizer(make, problem):
    other = next(variant for variant in DEFAULTS if variant.kind is not make.kind)
    return other(problem.params).state_dict()


def edited(**changes):
    def spoil(make, problem):
        saved = make(problem.params).state_dict()
        saved["lrsfn"] |= changes
        return saved

    return spoil


@each(DEFAULTS)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (edited(format_version=99), "format version 99.*upgrade"),
        (other_optimizer, "checkpoint is for"),
        (lambda make, problem: torch.optim.Adam(problem.params).state_dict(), "not a checkpoint"),
        (lambda make, problem: make(problem.params[1:]).state_dict(), "it has 3 parameters"),
        (lambda make, problem: make(problem.params[::-1]).state_dict(), "parameter 0 has shape"),
        (lambda make, problem: started(make, 1, torch.float32)[1].state_dict(), "float32"),
        (
            lambda make, problem: make([{"params": p} for p in problem.params]).state_dict(),
            "groups",
        ),
    ],
)
def test_a_wrong_checkpoint_is_refused_by_name(make, spoil, message):
    problem, optimizer = started(make)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(spoil(make, problem))
    assert_equal_states(snapshot(optimizer), before)
