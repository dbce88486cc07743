"""Every way of writing the loop gives the weights of the plainest one."""

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

import lrsfn
from tests.optimizers import (
    BY_NAME,
    DEFAULTS,
    RECORDING,
    VARIANTS,
    WARM_START,
    Problem,
    assert_same,
    each,
    flat,
    trained,
)

THIRDS = slice(0, 4), slice(4, 8), slice(8, 12)
PAPER = BY_NAME["LRSFN-paper"]


@each([*VARIANTS, WARM_START])
def test_closure_written_for_lbfgs(make):
    problem = Problem()
    optimizer = make(problem.params)
    for _ in range(4):
        before = problem.loss()
        returned = optimizer.step(problem.backward_closure(optimizer))
        assert returned == before and returned.grad_fn is None
    assert_same(problem.weights, trained(make))
    assert all(p.grad.grad_fn is None for p in problem.params)


@each()
def test_several_backward_calls_add_with_zero_grad_outside(make):
    problem = Problem()
    optimizer = make(problem.params)

    def closure():
        for rows in THIRDS:
            (problem.loss(rows) / 3).backward()

    for _ in range(4):
        optimizer.zero_grad(set_to_none=False)
        optimizer.step(closure)
    assert_same(problem.weights, trained(make))


@each(DEFAULTS)
def test_list_of_closures(make):
    problem = Problem()
    optimizer = make(problem.params)
    for _ in range(2):
        optimizer.step([lambda rows=rows: problem.loss(rows) / 3 for rows in THIRDS])
    assert_same(problem.weights, trained(make, 2))


@each([*RECORDING, WARM_START])
@pytest.mark.parametrize("last", ["block", "closure"])
def test_recorded_accumulation(make, last):
    problem = Problem()
    optimizer = make(problem.params)
    for _ in range(4):
        optimizer.zero_grad()
        for rows in THIRDS[: 3 if last == "block" else 2]:
            with optimizer.record():
                (problem.loss(rows) / 3).backward()
        optimizer.step(None if last == "block" else lambda: problem.loss(THIRDS[2]) / 3)
    assert_same(problem.weights, trained(make))


@each(RECORDING)
@pytest.mark.parametrize("hessian", ["first", "none"])
def test_hessian_from_one_recorded_batch(make, hessian):
    problem, plain = Problem(), Problem()
    optimizer, expected = make(problem.params), make(plain.params)
    for _ in range(4):
        expected.step(plain.loss, lambda: plain.loss(THIRDS[0]))
        optimizer.zero_grad()
        for rows in THIRDS:
            with optimizer.record(hessian):
                (problem.loss(rows) / 3).backward()
        optimizer.step(None, None if hessian == "first" else lambda: problem.loss(THIRDS[0]))
    assert_same(problem.weights, plain.weights)


@pytest.mark.parametrize("zero", ["optimizer", "model", "inside"])
def test_an_abandoned_recording_goes_with_its_gradient(zero):
    problem = Problem()
    optimizer = PAPER(problem.params)
    with optimizer.record():
        (100 * problem.loss()).backward()
    if zero != "inside":
        (optimizer if zero == "optimizer" else problem.model).zero_grad()
    with optimizer.record():
        loss = problem.loss()
        if zero == "inside":
            optimizer.zero_grad()
        loss.backward()
    assert optimizer.step() == loss
    assert_same(problem.weights, trained(PAPER, 1))


@each(RECORDING)
@pytest.mark.parametrize("loop", ["closure", "record"])
def test_clipping_changes_the_gradient_and_not_the_curvature(make, loop):
    problem, plain = Problem(), Problem()
    optimizer = make(problem.params)

    def clip():
        torch.nn.utils.clip_grad_value_(problem.params, 0.05)

    if loop == "closure":
        optimizer.step(lambda: (problem.loss().backward(), clip()))
    else:
        with optimizer.record():
            problem.loss().backward()
        clip()
        optimizer.step()

    # A linear term that is zero here gives the clipped gradient with the same loss and Hessian.
    slope = flat(torch.autograd.grad(plain.loss(), plain.params))
    change, start = slope.clamp(-0.05, 0.05) - slope, plain.weights
    assert change.any()
    vector = torch.nn.utils.parameters_to_vector
    make(plain.params).step(lambda: plain.loss() + change @ (vector(plain.params) - start))
    assert_same(problem.weights, plain.weights)


@each()
def test_a_closure_that_returns_none_skips(make):
    problem = Problem()
    optimizer = make(problem.params, weight_decay=0.1)
    assert optimizer.step(lambda: None) is None
    assert optimizer.last_step.status == "skipped"
    assert torch.equal(problem.weights, Problem().weights)


@each()
def test_scheduler_sets_the_rate(make):
    problem = Problem()
    optimizer = make(problem.params, lr=0.5)
    scheduler = LambdaLR(optimizer, lambda step: 0.25 if step else 0.0)
    optimizer.step(problem.loss)
    assert torch.equal(problem.weights, Problem().weights)

    problem, plain = Problem(), Problem()
    optimizer, by_hand = make(problem.params, lr=0.5), make(plain.params)
    scheduler = LambdaLR(optimizer, lambda step: 0.5**step)
    for step in range(3):
        by_hand.param_groups[0]["lr"] = 0.5 ** (step + 1)
        by_hand.step(plain.loss)
        optimizer.step(problem.loss)
        scheduler.step()
    assert torch.equal(problem.weights, plain.weights)


@each()
def test_groups_share_one_hessian(make):
    problem = Problem()
    optimizer = make(
        [{"params": problem.params[:1]}, {"params": []}, {"params": problem.params[1:]}]
    )
    for _ in range(4):
        optimizer.step(problem.loss)
    assert torch.equal(problem.weights, trained(make))


@each()
def test_rate_and_decay_of_each_group(make):
    problem = Problem()
    still, decaying, *rest = problem.params
    before = [p.clone() for p in problem.params]
    groups = [{"params": [still], "lr": 0.0}, {"params": [decaying], "weight_decay": 0.5}]
    make([*groups, {"params": rest}], lr=0.1, weight_decay=0.0).step(problem.loss)

    plain = Problem()
    groups = [{"params": plain.params[:1], "lr": 0.0}, {"params": plain.params[1:]}]
    make(groups, lr=0.1, weight_decay=0.0).step(plain.loss)
    assert torch.equal(still, before[0])
    assert torch.equal(flat(rest), flat(plain.params[2:]))
    assert not torch.equal(flat(rest), flat(before[2:]))
    decayed = plain.params[1] if make.searches else before[1]
    assert_same(decaying, plain.params[1] - 0.05 * decayed)


@each([variant for variant in VARIANTS if variant.name != "AdamLRSFN"])  # it keeps its moments
@pytest.mark.parametrize("change", ["add", "freeze"])
def test_changing_the_parameters_starts_afresh(make, change):
    problem, plain = Problem(), Problem()
    optimizer = make(problem.params[:2] if change == "add" else problem.params)
    for _ in range(2):
        optimizer.step(problem.loss)
    plain.model.load_state_dict(problem.model.state_dict())
    if change == "add":
        optimizer.add_param_group({"params": problem.params[2:]})
    else:
        problem.model[0].requires_grad_(False)
        plain.model[0].requires_grad_(False)
    fresh = make(plain.params if change == "add" else plain.params[2:])
    for _ in range(2):
        optimizer.step(problem.loss)
        fresh.step(plain.loss)
    assert torch.equal(problem.weights, plain.weights)


@each(DEFAULTS)
def test_bfloat16_autocast_inside_or_around_the_step(make):
    inside, around = Problem(dtype=torch.float32), Problem(dtype=torch.float32)
    first, second, start = make(inside.params), make(around.params), inside.loss()
    closure = torch.autocast("cpu", torch.bfloat16)(inside.loss)
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(4):
            second.step(around.loss)
    for _ in range(4):
        first.step(closure)
    assert torch.equal(inside.weights, around.weights)
    assert inside.loss() < start


def test_hessian_batches_come_from_a_loader_only_at_refreshes():
    problem, drawn = Problem(), []
    optimizer = lrsfn.LRSFN(problem.params, rank=3, refresh_every=3)
    loader = DataLoader(range(12), batch_size=6, shuffle=True)

    def hessian_closure():
        drawn.append(next(iter(loader)))
        return problem.loss(drawn[-1])

    for _ in range(7):
        optimizer.step(problem.loss, hessian_closure)
    assert len(drawn) == len({tuple(rows.tolist()) for rows in drawn}) == 3
