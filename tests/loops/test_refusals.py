"""Loops and options that cannot work say so at once, and change nothing."""

import math

import pytest
import torch

import lrsfn
from tests.optimizers import (
    DEFAULTS,
    RECORDING,
    VARIANTS,
    Problem,
    assert_equal_states,
    each,
    snapshot,
    trained,
)


def no_closure(problem, optimizer):
    problem.loss().backward()
    optimizer.step()


def outside_gradient(problem, optimizer):
    problem.loss().backward()
    optimizer.step(lambda: problem.loss().backward())


def scaled(problem, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    optimizer.step(lambda: scaler.scale(problem.loss()).backward())


def recorded_outside_gradient(problem, optimizer):
    problem.loss().backward()
    with optimizer.record():
        problem.loss().backward()


def late_gradient(problem, optimizer):
    with optimizer.record():
        problem.loss().backward()
    problem.params[0].square().sum().backward()
    optimizer.step()


def gradient_between_blocks(problem, optimizer):
    with optimizer.record():
        problem.loss().backward()
    problem.params[1].square().sum().backward()
    with optimizer.record():
        problem.loss().backward()
    optimizer.step()


def gradient_before_the_closure(problem, optimizer):
    with optimizer.record():
        problem.loss().backward()
    problem.loss().backward()
    optimizer.step(problem.loss)


def recorded_scaled(problem, optimizer):
    with optimizer.record():
        torch.amp.GradScaler("cpu").scale(problem.loss()).backward()


def recorded_nothing(problem, optimizer):
    with optimizer.record():
        loss = problem.loss()
    loss.backward()
    optimizer.step()


def step_inside_block(problem, optimizer):
    with optimizer.record():
        problem.loss().backward()
        optimizer.step()


def recorded_no_graph(problem, optimizer):
    with optimizer.record(hessian="none"):
        problem.loss().backward()
    optimizer.step()


def check_refusal(make, loop, message):
    problem = Problem()
    optimizer = make(problem.params)
    before = snapshot(optimizer)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        loop(problem, optimizer)
    assert torch.equal(problem.weights, Problem().weights)
    assert_equal_states(snapshot(optimizer), before)
    optimizer.step(problem.loss)
    assert torch.equal(problem.weights, trained(make, 1))


@each(DEFAULTS)
@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (no_closure, r"optimizer.step\(lambda"),
        (outside_gradient, "outside this step.*zero_grad"),
        (scaled, "GradScaler.*bfloat16"),
        (lambda problem, optimizer: optimizer.step(problem.loss()), "closure is a Tensor"),
        (lambda problem, optimizer: optimizer.step(problem.loss, 8), "hessian_closure is a int"),
        (lambda problem, optimizer: optimizer.step(lambda: problem.loss().item()), "item"),
        (lambda problem, optimizer: optimizer.step(lambda: problem.loss().detach()), "detach"),
        (lambda problem, optimizer: optimizer.step(lambda: problem.model(problem.x)), "mean"),
    ],
)
def test_bad_loop(make, loop, message):
    check_refusal(make, loop, message)


@each([variant for variant in DEFAULTS if variant in RECORDING])
@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (recorded_outside_gradient, "outside this step"),
        (late_gradient, "after a record"),
        (gradient_between_blocks, "after a record"),
        (gradient_before_the_closure, "after a record"),
        (recorded_scaled, "GradScaler"),
        (recorded_nothing, "nothing was recorded"),
        (step_inside_block, "block is open"),
        (recorded_no_graph, "hessian_closure"),
    ],
)
def test_bad_recording(make, loop, message):
    check_refusal(make, loop, message)


@each([variant for variant in VARIANTS if variant.searches])
def test_a_search_cannot_be_recorded(make):
    check_refusal(make, lambda problem, optimizer: optimizer.record().__enter__(), "Pass a closure")


@pytest.mark.parametrize("set_to_none", [False, True])
def test_what_may_follow_a_block(set_to_none):
    def stepped(disturbed):
        problem = Problem()
        optimizer = lrsfn.LRSFN(problem.params, seed=0)
        if disturbed:
            with optimizer.record():
                problem.loss().backward()
            problem.loss().backward()
        with optimizer.record():
            problem.model.zero_grad(set_to_none)
            problem.loss().backward()
        torch.nn.utils.clip_grad_norm_(problem.params, 0.01)
        problem.params[0].grad = problem.params[0].grad / 2
        if disturbed:
            torch.autograd.grad(problem.loss(), problem.params)
            torch.ones(1, requires_grad=True).sum().backward()
        optimizer.step()
        assert optimizer.last_step.status == "ok"
        return problem.weights

    assert torch.equal(stepped(True), stepped(False))


def test_a_disabled_scaler_is_no_obstacle():
    problem, scaler = Problem(), torch.amp.GradScaler("cpu", enabled=False)
    optimizer = lrsfn.LRSFN(problem.params)
    with optimizer.record():
        scaler.scale(problem.loss()).backward()
    scaler.step(optimizer)
    assert optimizer.last_step.status == "ok"


def test_freezing_between_record_and_step():
    problem = Problem()
    optimizer = lrsfn.LRSFN(problem.params)
    with optimizer.record():
        problem.loss().backward()
    problem.model[0].requires_grad_(False)
    with pytest.raises(RuntimeError, match="changed between"):
        optimizer.step()


@each(DEFAULTS)
def test_bad_options(make):
    params = Problem().params
    for name in ["lr", "weight_decay", "seed", "backend", "process_group", *make.kind.allowed]:
        for value in ["wrong", math.nan, -1.5]:
            with pytest.raises(ValueError, match=f"{name}={value!r} is not allowed; pass"):
                make(params, **{name: value})


@each(DEFAULTS)
def test_bad_groups(make):
    params = Problem().params
    optimizer = make(params[:2])
    with pytest.raises(ValueError, match="only lr and weight_decay"):
        optimizer.add_param_group({"params": params[2:], "seed": 5})
    with pytest.raises(TypeError, match="real floating-point"):
        optimizer.add_param_group({"params": torch.ones(2, dtype=torch.cfloat, requires_grad=True)})
    assert len(optimizer.param_groups) == 1
    with pytest.raises(ValueError, match="no parameter requires grad"):
        make([torch.ones(2)])
    optimizer.param_groups[0]["weight_decay"] = math.nan
    with pytest.raises(ValueError, match="not finite"):
        optimizer.step(lambda: params[0].sum())
