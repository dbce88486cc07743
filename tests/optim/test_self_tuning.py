"""`LRSFN(params)` needs no learning rate, and keeps what it has learnt."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lrsfn
from bench.untuned import problems
from bench.untuned.problems import network
from lrsfn.curvature import costs
from lrsfn.optim import base
from tests.optimizers import Problem, flat


def train(problem, optimizer, steps, check_every=50, scheduler=None):
    """The loss on all training data, at the start and at each check."""
    losses = [problem.full_loss(problem.train)]
    for step in range(1, steps + 1):
        rows = torch.randint(len(problem.train), (problem.batch,))
        optimizer.step(functools.partial(backward, optimizer, problem, rows))
        if scheduler:
            scheduler.step()
        if step % check_every == 0:
            losses.append(problem.full_loss(problem.train))
    return losses


def backward(optimizer, problem, rows):
    optimizer.zero_grad()
    problem.loss(rows).backward()


def smoothed_labels():
    problem = problems.cross_entropy()
    problem.criterion = functools.partial(F.cross_entropy, label_smoothing=0.1)
    return problem


def linear_hinge():
    """Its Hessian is zero everywhere."""
    problem = problems.hinge()
    problem.model = nn.Linear(64, 10)
    return problem


def large_vocabulary():
    problem = problems.embedding()
    problem.model.table = nn.Embedding(50_000, 8)
    return problem


@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (smoothed_labels, 400),
        (problems.cross_entropy, 2000),
        (problems.gaussian, 800),
        (problems.poisson, 800),
        (problems.hinge, 1500),
        (linear_hinge, 800),
        (problems.separable, 1500),
        (large_vocabulary, 400),
    ],
)
def test_it_keeps_its_gain_and_ends_below_adamw(make, steps):
    def run(kind):
        torch.manual_seed(3)
        problem = make()
        return train(problem, kind(problem.model.parameters()), steps)

    ours, adamw = run(lrsfn.LRSFN), run(torch.optim.AdamW)
    assert ours[-1] <= adamw[-1]
    for index in range(6, len(ours)):
        best = min(ours[: index + 1])
        assert ours[index] - best <= (ours[0] - best) / 4


@pytest.mark.parametrize("options", [{}, {"momentum": 0.5}, {"damping": 1e-3}])
@pytest.mark.parametrize("constant", [100.0, -1.0])
def test_a_constant_in_the_loss_changes_no_weight(options, constant):
    def run(added):
        torch.manual_seed(0)
        problem = problems.cross_entropy()
        problem.criterion = lambda scores, labels: F.cross_entropy(scores, labels) + added
        train(problem, lrsfn.LRSFN(problem.model.parameters(), **options), 120)
        return flat(problem.model.parameters())

    assert torch.equal(run(constant), run(0.0))


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_the_scale_of_the_loss_changes_no_weight(scale):
    plain, scaled = Problem(), Problem()
    for problem, factor in ((plain, 1.0), (scaled, scale)):
        optimizer = lrsfn.LRSFN(problem.params)
        for _ in range(30):
            optimizer.step(lambda problem=problem, factor=factor: factor * problem.loss())
    torch.testing.assert_close(scaled.weights, plain.weights)


def test_a_refresh_on_a_solved_batch_is_followed_by_an_ordinary_step():
    lengths = []
    for first in (0.0, 1.0):
        problem = Problem()
        optimizer = lrsfn.LRSFN(problem.params)
        optimizer.step(problem.loss, lambda problem=problem, first=first: first * problem.loss())
        before = problem.weights
        optimizer.step(problem.loss)
        assert optimizer.last_step.status == "ok"
        lengths.append((problem.weights - before).norm())
    assert 0.3 < lengths[0] / lengths[1] < 3


@pytest.mark.parametrize("deferred", [False, True])
def test_a_sketch_that_is_not_finite_is_done_without(deferred, monkeypatch):
    monkeypatch.setattr(base, "_defers_checks", lambda device: deferred)
    p = torch.zeros(30, requires_grad=True)
    optimizer = lrsfn.LRSFN([p])
    for step in range(800):
        optimizer.step(lambda: (p - 1).square().mean() + 0.01 * p.norm())
        assert optimizer.last_step.status == "ok"
        assert optimizer.last_step.eigenvalues.isnan().all() == (step < 100)
    expected = torch.full_like(p, 1 - 0.005 * math.sqrt(30))
    torch.testing.assert_close(p.detach(), expected, rtol=0, atol=1e-3)


def gan_errors(seed):
    """How far the samples' mean and log-deviation are from the target's, at many moments."""
    torch.manual_seed(seed)
    generator, judge = network(nn.ReLU, 4, 32, 2), network(nn.LeakyReLU, 2, 32, 1)
    optimizers = [lrsfn.LRSFN(model.parameters()) for model in (judge, generator)]
    mean, deviation = torch.tensor([2.0, -1.0]), torch.tensor([0.5, 1.0])

    def fake(count=64):
        return generator(torch.randn(count, 4))

    def judge_loss():
        real = mean + deviation * torch.randn(64, 2)
        return (F.softplus(-judge(real)) + F.softplus(judge(fake().detach()))).mean()

    shifts, stretches = [], []
    for step in range(1500):
        optimizers[0].step(judge_loss)
        optimizers[1].step(lambda: F.softplus(-judge(fake())).mean())
        if step >= 750 and step % 25 == 0:
            samples = fake(2000).detach()
            shifts.append(((samples.mean(0) - mean) / deviation).abs().max())
            stretches.append((samples.std(0) / deviation).log().abs().max())
    return torch.tensor([shifts, stretches])


def test_a_generator_learns_its_target_against_a_discriminator():
    """The two orbit their equilibrium chaotically, so one moment or one seed says little."""
    shift, stretch = torch.cat([gan_errors(seed) for seed in range(4)], 1).median(1).values
    assert shift < 0.5
    assert stretch < math.log(1.5)


def test_a_schedule_is_not_undone():
    def run(decays):
        torch.manual_seed(0)
        problem = problems.noisy_regression()
        optimizer = lrsfn.LRSFN(problem.model.parameters())
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 620) if decays else None
        train(problem, optimizer, 580, scheduler=scheduler)
        before = flat(problem.model.parameters())
        train(problem, optimizer, 20, scheduler=scheduler)
        return (flat(problem.model.parameters()) - before).norm()

    assert run(decays=True) < 0.05 * run(decays=False)


def test_a_group_at_rate_zero_stays_and_does_not_inflate_the_others():
    still, moving = torch.ones(20, requires_grad=True), torch.ones(20, requires_grad=True)
    optimizer = lrsfn.LRSFN([{"params": [still], "lr": 0.0}, {"params": [moving]}], rank=2)
    for _ in range(300):
        optimizer.step(lambda: still.sum() + (moving - 0.5).square().sum())
    assert torch.equal(still, torch.ones(20))
    torch.testing.assert_close(moving.detach(), torch.full((20,), 0.5), rtol=0, atol=1e-3)


def test_one_wild_batch_moves_the_weights_little():
    problem = problems.cross_entropy()
    optimizer = lrsfn.LRSFN(problem.model.parameters())
    solved = train(problem, optimizer, 600)
    optimizer.step(lambda: -1e6 * problem.loss(problem.train[:32]))
    after = train(problem, optimizer, 200, check_every=10)
    assert max(after) < solved[0] / 10


def test_the_sketch_takes_stiff_directions_out_of_the_way():
    rotation = torch.linalg.qr(torch.randn(20, 20, dtype=torch.float64)).Q
    matrix = rotation * torch.tensor([1e4] * 4 + [1.0] * 16) @ rotation.T

    def run(rank):
        w = torch.ones(20, dtype=torch.float64, requires_grad=True)
        optimizer = lrsfn.LRSFN([w], rank=rank)
        return min(optimizer.step(lambda: w @ matrix @ w) for _ in range(1000))

    assert run(rank=6) < 1e-2 * run(rank=1)


def test_a_trained_model_stays_trained():
    problem = problems.cross_entropy()
    train(problem, torch.optim.AdamW(problem.model.parameters(), 1e-2), 600)
    problem.batch = 8
    losses = train(problem, lrsfn.LRSFN(problem.model.parameters()), 300, check_every=5)
    assert max(losses) < math.log(10) / 10


@pytest.mark.parametrize("how", ["none", "mask", "none later"])
def test_weights_with_no_gradient_stay(how):
    problem = Problem()
    weight, mask = problem.params[0], torch.rand(6, 4) < 0.5
    optimizer, start = lrsfn.LRSFN(problem.params), 20 if how == "none later" else 0

    def closure(step):
        problem.backward_closure(optimizer)()
        if how == "mask":
            weight.grad *= ~mask
        elif step >= start:
            weight.grad = None

    for step in range(50):
        if step == start:
            before, loss = weight.detach().clone(), problem.loss()
        optimizer.step(functools.partial(closure, step))
    assert torch.equal(weight[mask], before[mask])
    assert problem.loss() < loss


def test_batches_with_no_gradient_change_nothing():
    plain, interrupted = Problem(), Problem()
    for problem, empty in ((plain, 0), (interrupted, 3)):
        optimizer = lrsfn.LRSFN(problem.params)
        for _ in range(20):
            optimizer.step(problem.loss)
            for _ in range(empty):
                optimizer.step(lambda problem=problem: 0 * problem.loss())
    assert torch.equal(interrupted.weights, plain.weights)


def test_one_huge_parameter_does_not_lengthen_the_others_steps():
    problem, huge = problems.cross_entropy(), torch.tensor(1e7, requires_grad=True)
    losses = train(problem, lrsfn.LRSFN([huge, *problem.model.parameters()]), 400)
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize("cycles", [False, True])
def test_momentum_is_safe_at_the_default_rate(cycles):
    problem = problems.cross_entropy()
    optimizer = lrsfn.LRSFN(problem.model.parameters(), momentum=0.9)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, 401) if cycles else None
    losses = train(problem, optimizer, 400, scheduler=scheduler)
    assert max(losses) == losses[0]
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize(("same_batch", "applied"), [(True, True), (False, False)])
def test_a_dear_sketch_rests_unless_later_gradients_meet_it(same_batch, applied, monkeypatch):
    monkeypatch.setattr(costs, "tracing_pays", lambda *sizes: True)
    results = []
    for deferred in (False, True):
        monkeypatch.setattr(base, "_defers_checks", lambda device, deferred=deferred: deferred)
        torch.manual_seed(0)
        model, batches = nn.Linear(400, 100, bias=False), torch.randn(4, 2, 400)
        optimizer = lrsfn.LRSFN(model.parameters(), rank=200)
        for x in batches[:1].expand(4, -1, -1) if same_batch else batches:
            optimizer.step(lambda model=model, x=x: model(x).square().mean())
        assert optimizer._parts.direction.preconditioner.spectrum.rotation.any() == applied
        assert optimizer.last_step.eigenvalues[0] > 0
        results.append(model.weight)
    assert torch.equal(*results)


def test_a_step_under_a_gpus_guard_reads_no_value_on_the_host(monkeypatch):
    reading = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    reads = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            reads.extend([func] if reading & {*func.tags} else [])
            return func(*args, **kwargs or {})

    monkeypatch.setattr(base, "_defers_checks", lambda device: True)
    # On a GPU this reads a status only once it has arrived.
    monkeypatch.setattr(base.Monitor, "report", lambda *args: None)
    problem = Problem()
    optimizer = lrsfn.LRSFN(problem.params)
    optimizer.step(problem.loss)
    with Watch():
        optimizer.step(problem.loss)
    assert reads == []
    assert optimizer.last_step.status == "ok"
