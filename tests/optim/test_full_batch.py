import pytest
import torch
from torch import nn

import lrsfn
from lrsfn.optim.refresh_schedule import WINDOW, RefreshSchedule
from tests.matrices import F64, symmetric_with


def minimise(w, loss, steps=30, **options):
    optimizer = lrsfn.FullBatchLRSFN([w.requires_grad_()], **options)
    for _ in range(steps):
        optimizer.step(lambda: loss(w))
        if optimizer.last_step.status != "ok":
            break
    return optimizer


def rosenbrock(w):
    return (100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2).sum()


def quadratic(size, condition):
    matrix = symmetric_with(condition ** -torch.linspace(0, 1, size, dtype=F64))
    return lambda w: (w - 1) @ matrix.to(w) @ (w - 1)


@pytest.mark.parametrize(
    "options", [{}, {"rank": 0}, {"history_size": 8}, {"refresh_every": 3}], ids=str
)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (F64, 1e-11)])
def test_rosenbrock_converges_and_says_so(dtype, error, options):
    w = torch.zeros(12, dtype=dtype)
    assert minimise(w, rosenbrock, **options).last_step.status == "converged"
    assert (w - 1).abs().max() < error


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_no_threshold_depends_on_the_scale_of_the_loss(scale):
    w, loss = torch.zeros(40), quadratic(40, 1e4)
    minimise(w, lambda w: scale * loss(w))
    assert (w - 1).abs().max() < 1e-4


def test_slopes_carry_on_where_the_loss_is_too_flat_for_float32():
    w, loss = torch.zeros(40), quadratic(40, 1e3)
    minimise(w, lambda w: 1000 + loss(w))
    assert (w - 1).abs().max() < 1e-4


@pytest.mark.parametrize("size", [1, 2])
def test_tiny_problems(size):
    w = torch.full((size,), 3.0, dtype=F64)
    minimise(w, lambda w: (w - 1).cosh().sum())
    assert (w - 1).abs().max() < 1e-7


def test_one_step_runs_max_iter_iterations():
    assert minimise(torch.zeros(30), rosenbrock, steps=1).last_step.iterations == 20
    assert minimise(torch.zeros(30), rosenbrock, steps=2, max_iter=7).last_step.iterations == 7


def test_a_converged_step_costs_one_call_and_a_new_loss_is_followed():
    w, loss = torch.zeros(20, dtype=F64), quadratic(20, 1e3)
    optimizer = minimise(w, loss)
    optimizer.step(lambda: loss(w))
    assert (optimizer.last_step.status, optimizer.last_step.closure_calls) == ("converged", 1)
    for _ in range(20):
        optimizer.step(lambda: 1e4 * rosenbrock(w + 1))
    assert w.abs().max() < 1e-8


def test_resampled_points():
    model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    optimizer = lrsfn.FullBatchLRSFN(model.parameters())

    def misfit(x):
        return (model(x) - (3 * x).sin()).square().mean()

    for _ in range(20):
        points = torch.rand(200, 1) * 2 - 1
        optimizer.step(lambda points=points: misfit(points))
    assert misfit(torch.linspace(-0.95, 0.95, 99)[:, None]) < 1e-7


def test_it_backs_away_from_where_the_loss_is_not_finite():
    w = torch.full((5,), 30.0, dtype=F64)
    minimise(w, lambda w: (100 * w - w.log()).sum())
    assert (w - 0.01).abs().max() < 1e-9


def test_a_loss_with_kinks_and_no_curvature():
    w = torch.randn(10, dtype=F64)
    minimise(w, lambda w: (w - 1).abs().sum())
    assert (w - 1).abs().max() < 1e-6


def test_a_group_with_no_learning_rate_stays_put():
    a, b = (torch.zeros(5, dtype=F64, requires_grad=True) for _ in range(2))
    loss = quadratic(10, 100)
    optimizer = lrsfn.FullBatchLRSFN([{"params": [a]}, {"params": [b], "lr": 0}])
    for _ in range(3):
        optimizer.step(lambda: loss(torch.cat([a, b])))
    assert not b.any()
    assert torch.autograd.grad(loss(torch.cat([a, b])), a)[0].abs().max() < 1e-9


def network_fit(dtype=F64, scale=1.0):
    torch.manual_seed(0)
    widths = [nn.Linear(2, 12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 1)]
    model, x = nn.Sequential(*widths).to(dtype), torch.rand(60, 2, dtype=dtype) * 2 - 1
    return model, lambda: scale * (model(x) - (3 * x.prod(1, True)).sin()).square().mean()


def test_the_metric_takes_a_network_far_below_lbfgs():
    finals = []
    tight = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    for kind, options in ((lrsfn.FullBatchLRSFN, {}), (torch.optim.LBFGS, tight)):
        model, loss = network_fit()
        optimizer = kind(model.parameters(), **options)
        for _ in range(15):
            optimizer.step(lambda m=model, f=loss: (m.zero_grad(), (v := f()).backward(), v)[-1])
        finals.append(loss())
    assert finals[0] < finals[1] / 100


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_a_float32_network_at_any_scale_of_the_loss(scale):
    model, loss = network_fit(torch.float32, scale)
    optimizer = lrsfn.FullBatchLRSFN(model.parameters())
    for _ in range(30):
        optimizer.step(loss)
    assert loss() < 1e-7 * scale


@pytest.mark.parametrize("size", [200, 300], ids=["dense factor", "diagonal factor"])
def test_unknowns_in_very_different_units(size):
    units = torch.logspace(0, -5, size)
    matrix, best = torch.randn(2 * size, size) * units / size**0.5, torch.randn(size) / units
    w = torch.zeros(size)
    minimise(w, lambda w: (matrix @ (w - best)).cosh().log().mean(), steps=60)
    assert ((w - best) * units).abs().max() < 1e-3


def test_a_fitted_metric_resumes_bit_for_bit_and_ignores_autocast():
    (model, loss), (twin, twin_loss) = network_fit(torch.float32), network_fit(torch.float32)
    optimizer, resumed = (lrsfn.FullBatchLRSFN(m.parameters(), max_iter=37) for m in (model, twin))
    optimizer.step(loss)
    twin.load_state_dict(model.state_dict())
    with torch.autocast("cpu"):
        resumed.load_state_dict(optimizer.state_dict())
        resumed.step(torch.autocast("cpu", enabled=False)(twin_loss))
    optimizer.step(loss)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


def test_weights_that_the_loss_ignores_stay_put_and_never_overflow_the_metric():
    shapes, (model, loss) = ((12, 12), (3, 4), (5,), (0,)), network_fit()
    unused = [nn.Parameter(torch.ones(shape, dtype=F64)) for shape in shapes]
    optimizer = lrsfn.FullBatchLRSFN([*model.parameters(), *unused], max_iter=1000)
    optimizer.step(loss)
    assert optimizer.last_step.iterations == 1000
    assert all((p == 1).all() for p in unused)
    gains = optimizer.state_dict()["lrsfn"]["direction"]["metric"]["gains"]
    assert torch.cat(gains).isfinite().all()


@pytest.mark.parametrize("pays", [False, True])
def test_sketches_grow_only_while_they_pay(pays):
    schedule, start, loss = RefreshSchedule(), RefreshSchedule(), 0.0
    for _ in range(2000):
        if schedule.is_due("auto"):
            schedule.sketched()
        loss -= 10 if pays and schedule.age < WINDOW else 1
        schedule.moved(loss)
    assert (schedule.rank > start.rank) == (schedule.spacing < start.spacing) == pays


def test_a_short_history_keeps_up_where_curvature_keeps_changing():
    w = torch.zeros(60, dtype=F64)
    assert minimise(w, rosenbrock, steps=40, history_size=32).last_step.status == "converged"
    assert (w - 1).abs().max() < 1e-11
