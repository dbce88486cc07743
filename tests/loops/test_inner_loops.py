"""A backward call counts only while the parameters' `.grad` holds what it added."""

import pytest
import torch

import lrsfn
from lrsfn.curvature import Layout, evaluate
from tests.optimizers import BY_NAME, DEFAULTS, Problem, assert_same, each, trained

PAPER = BY_NAME["LRSFN-paper"]
MAIN = [PAPER, BY_NAME["AdamLRSFN"], BY_NAME["FullBatchLRSFN"]]


def each_gradient(change):
    return lambda problem, optimizer: [change(p) for p in problem.params]


DISCARDS = {
    "optimizer": lambda problem, optimizer: optimizer.zero_grad(),
    "optimizer, in place": lambda problem, optimizer: optimizer.zero_grad(set_to_none=False),
    "model": lambda problem, optimizer: problem.model.zero_grad(),
    "model, in place": lambda problem, optimizer: problem.model.zero_grad(set_to_none=False),
    "None": each_gradient(lambda p: setattr(p, "grad", None)),
    "new zeros": each_gradient(lambda p: setattr(p, "grad", torch.zeros_like(p))),
    "through data": each_gradient(lambda p: p.grad.data.zero_()),
}


def attack(problem, only_inputs=False, through_model=True):
    """An inner optimizer, whose loss is far more curved in the weights than the real one."""
    shift = torch.zeros_like(problem.x, requires_grad=True)
    inner = torch.optim.SGD([shift], lr=0.01)
    for _ in range(2):
        inner.zero_grad()
        outputs = problem.model(problem.x + shift) if through_model else shift - 1
        (-10 * outputs.square().sum()).backward(inputs=[shift] if only_inputs else None)
        inner.step()


def run(make, loop, body, steps=3):
    problem = Problem()
    optimizer = make(problem.params)
    for _ in range(steps):
        if loop == "closure":
            optimizer.step(lambda: body(problem, optimizer))
        else:
            with optimizer.record(loop):
                body(problem, optimizer)
            optimizer.step()
    return problem.weights


@pytest.mark.parametrize("discard", DISCARDS)
@pytest.mark.parametrize(
    ("make", "loop"), [*[(make, "closure") for make in MAIN], (PAPER, "all"), (PAPER, "first")]
)
def test_discarded_losses_do_not_count(make, loop, discard):
    def body(problem, optimizer):
        attack(problem)
        DISCARDS[discard](problem, optimizer)
        problem.loss().backward()

    assert_same(run(make, loop, body), trained(make, 3))


def test_the_eigenvalue_is_that_of_the_real_loss():
    w = torch.ones(1, requires_grad=True)
    optimizer = lrsfn.LRSFN([w])

    def closure():
        for _ in range(2):
            (5 * w.square().sum()).backward()
        optimizer.zero_grad()
        w.square().sum().backward()

    optimizer.step(closure)
    assert optimizer.last_step.eigenvalues.item() == pytest.approx(2)


@each(MAIN)
@pytest.mark.parametrize("discard", DISCARDS)
def test_the_returned_loss_counts_after_discarded_ones(make, discard):
    def body(problem, optimizer):
        attack(problem)
        DISCARDS[discard](problem, optimizer)
        return problem.loss()

    assert_same(run(make, "closure", body), trained(make, 3))


@pytest.mark.parametrize("miss", [{"only_inputs": True}, {"through_model": False}])
@pytest.mark.parametrize("loop", ["returns", "closure", "all"])
def test_calls_that_miss_the_parameters_do_not_count(loop, miss):
    def body(problem, optimizer):
        optimizer.zero_grad(set_to_none=False)
        attack(problem, **miss)
        loss = problem.loss()
        if loop != "returns":
            loss.backward()
            attack(problem, **miss)
        return loss

    assert_same(run(PAPER, loop.replace("returns", "closure"), body), trained(PAPER, 3))


def test_a_closure_whose_calls_all_miss_is_refused():
    problem = Problem()
    with pytest.raises(ValueError, match="does not depend on the parameters"):
        PAPER(problem.params).step(lambda: attack(problem, only_inputs=True))


def loss_after(problem):
    attack(problem)
    return problem.loss()


def loss_before(problem):
    loss = problem.loss()
    attack(problem)
    return loss


def shared_features(problem):
    outputs = problem.model(problem.x)
    outputs.exp().sum().backward(retain_graph=True)
    return (outputs - problem.y).square().mean()


@each(MAIN)
@pytest.mark.parametrize("body", [loss_after, loss_before, shared_features])
@pytest.mark.parametrize("autocast", [False, True])
def test_two_losses_are_refused(make, body, autocast):
    problem = Problem(dtype=torch.float32)
    optimizer, start = make(problem.params), problem.weights
    with pytest.raises(RuntimeError, match=r"returned another.*zero_grad"):
        optimizer.step(torch.autocast("cpu", enabled=autocast)(lambda: body(problem)))
    assert torch.equal(problem.weights, start)


def test_two_losses_are_refused_after_recorded_batches():
    problem = Problem()
    optimizer = PAPER(problem.params)
    with optimizer.record():
        problem.loss().backward()
    with pytest.raises(RuntimeError, match="returned another"):
        optimizer.step(lambda: loss_after(problem))


@each([PAPER, BY_NAME["FullBatchLRSFN"]])
@pytest.mark.parametrize("report", ["unscaled", "sum", "first", "metric", "penalised", "other"])
def test_a_closure_may_return_a_report_on_its_losses(make, report):
    def body(problem, optimizer):
        optimizer.zero_grad()
        errors, losses = [], []
        for rows in (slice(4), slice(4, 8), slice(8, 12)):
            errors.append(problem.model(problem.x[rows]) - problem.y[rows])
            losses.append(errors[-1].square().mean())
            (losses[-1] / 3).backward(retain_graph=report == "sum")
        return {
            "unscaled": losses[-1],
            "sum": sum(losses),
            "first": losses[0],
            "metric": errors[-1].abs().mean(),
            "penalised": losses[-1] + problem.params[0].square().sum(),
            "other": torch.ones(2, requires_grad=True).sum(),
        }[report]

    assert_same(run(make, "closure", body), trained(make, 3))


@pytest.mark.parametrize("between", ["nothing", "clipping"])
def test_a_loss_whose_gradient_is_zero_or_clipped_still_counts(between):
    w = torch.zeros(1, requires_grad=True)

    def closure():
        (w - int(between == "clipping")).square().sum().backward()
        if between == "clipping":
            torch.nn.utils.clip_grad_norm_([w], 0.1)
        (3 * (w - 1).square().sum()).backward()

    hessian, product = evaluate(closure, Layout([w]), curvature=True).hessian, torch.empty(1, 1)
    hessian.multiply(torch.ones(1, 1), product)
    assert product.item() == 8


def test_each_loss_goes_with_the_gradient_of_its_own_parameters():
    a, b = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)

    def closure():
        (5 * a.square().sum()).backward()
        (7 * b.square().sum()).backward()
        a.grad = None
        a.square().sum().backward()

    hessian = lrsfn.HessianOperator(closure, [a, b])
    assert (hessian @ torch.eye(2)).tolist() == [[2, 0], [0, 14]]


def test_finite_differences_leave_out_discarded_losses():
    problem = Problem()

    def closure():
        attack(problem)
        problem.model.zero_grad()
        problem.loss().backward()

    PAPER(problem.params).step(lrsfn.finite_differences(closure))
    assert_same(problem.weights, trained(PAPER, 1), 1e-6)


@each(DEFAULTS)
def test_a_step_that_sees_no_loss_refuses_to_ignore_a_gradient(make):
    problem = Problem()
    optimizer = make(problem.params)
    optimizer.step(problem.backward_closure(optimizer))
    moved = problem.weights
    optimizer.step(lambda: None)  # that gradient has been used
    for set_to_none in (False, True):
        problem.loss().backward()
        with pytest.raises(RuntimeError, match=r"did not see(.|\n)*optimizer.record\(\)"):
            optimizer.step(lambda: None)
        optimizer.zero_grad(set_to_none)
        optimizer.step(lambda: None)
        assert optimizer.last_step.status == "skipped"
    assert torch.equal(problem.weights, moved)
