import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from torch import nn
from torch.testing import assert_close

import lrsfn
from lrsfn import diagnostics
from tests.matrices import F64, symmetric_with
from tests.methods.problems import quadratic, rosenbrock


def test_a_decaying_spectrum_gets_a_rank():
    values = 0.5 ** torch.arange(60, dtype=F64) * torch.tensor([1, -1, 1]).repeat(20)
    w, loss, _ = quadratic(symmetric_with(values))
    spectrum = diagnostics.signed_spectrum(loss, [w], 12)
    assert_close(spectrum.eigenvalues, values[:12])
    assert (spectrum.suggested_rank, spectrum.negative, spectrum.heavy_tailed) == (8, 4, False)
    assert "rank=8" in str(spectrum)


def test_rosenbrock_has_a_heavy_tail():
    w = torch.ones(50, dtype=F64, requires_grad=True)
    spectrum = diagnostics.signed_spectrum(lambda: rosenbrock(w), [w], 20)
    assert spectrum.heavy_tailed and "heavy" in str(spectrum)


@pytest.mark.parametrize("slope", [0.0, 0.1])
def test_sharpness_finds_the_highest_corner(slope):
    centre = torch.tensor([0.0, 1.0, -3.0], dtype=F64)
    w, along = centre.clone().requires_grad_(), torch.tensor([1.0, -2.0, 0.5], dtype=F64)

    def loss():
        return 1 + (along @ (w - centre)) ** 2 + slope * along @ (w - centre)

    reach = float(0.1 * along.abs() @ (centre.abs() + 1))
    assert diagnostics.sharpness(loss, [w], 0.1) == pytest.approx(50 * (reach**2 + slope * reach))


def test_sharpness_finds_a_peak_inside_the_box():
    w = torch.zeros(1, dtype=F64, requires_grad=True)
    found = diagnostics.sharpness(lambda: (30 * w).sin().sum(), [w], 0.1, steps=20)
    assert found == pytest.approx(100, rel=1e-3)


def test_loss_along_a_line():
    w = torch.zeros(2, requires_grad=True)
    ends = [torch.tensor([1.0, 0.0])], [torch.tensor([0.0, 2.0])]
    losses = diagnostics.loss_along_line(lambda: w @ w, [w], *ends, [-1, 0, 0.5, 1])
    assert losses.tolist() == [8, 1, 1.25, 4]
    with pytest.raises(ValueError, match="end does not have the shapes"):
        diagnostics.loss_along_line(lambda: w @ w, [w], ends[0], [torch.ones(3)], [0])


@pytest.mark.parametrize("name", ["spectrum", "sharpness", "line", "stability"])
def test_a_measurement_leaves_training_as_it_was(name):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 2))
    model[0].bias.requires_grad_(False)
    x, y, params = torch.randn(16, 3), torch.randint(2, (16,)), list(model.parameters())

    def loss(rows=slice(None)):
        value = F.cross_entropy(model(x[rows]), y[rows])
        value.backward()
        return value

    def state():
        return [model.state_dict(), [p.grad for p in params], torch.get_rng_state()]

    loss()
    before, halves = copy.deepcopy(state()), torch.arange(16).chunk(2)
    zeros = [torch.zeros_like(p) for p in params]
    {
        "spectrum": lambda: diagnostics.signed_spectrum(loss, params, 4),
        "sharpness": lambda: diagnostics.sharpness(loss, params),
        "line": lambda: diagnostics.loss_along_line(loss, params, params, zeros, [0.3, 0.7]),
        "stability": lambda: diagnostics.measure_stability(loss, params, halves, 8, rank=2),
    }[name]()
    assert_close(state(), before, rtol=0, atol=0)


def test_the_weights_come_back_after_an_error():
    w = torch.ones(2, requires_grad=True)
    with pytest.raises(ZeroDivisionError):
        diagnostics.sharpness(lambda: w.sum() / (1 / bool(w[0] == 1)), [w])
    assert w.tolist() == [1, 1]


def test_work_is_the_papers_count():
    w, loss, _ = quadratic(symmetric_with(torch.rand(100)))
    work, optimizer = diagnostics.Work(1344), lrsfn.LRSFN([w], rank=40, safeguard=False)
    optimizer.step(work.counted(loss, 32), loss)
    work.add(optimizer.last_step.hessian_products, 8)
    assert (work.evaluations, work.epochs) == (32 + 2 * 40 * 8, 0.5)


def test_plots_show_the_measured_values():
    def curves(axes):
        pyplot.close(axes.figure)
        return {line.get_label(): line.get_xydata().tolist() for line in axes.lines}

    spectrum = diagnostics.SignedSpectrum(torch.tensor([4.0, -2.0, 1.0]), 3)
    expected = {"positive": [[1, 4], [3, 1]], "negative": [[2, 2]]}
    assert curves(diagnostics.plot_spectrum(spectrum)) == expected
    line = diagnostics.plot_line([0, 1], {"test": torch.tensor([3.0, 5.0])})
    assert curves(line)["test"] == [[0, 3], [1, 5]]
    bounds = diagnostics.plot_step_bounds({8: diagnostics.StepBound(3.0, 2.0)}, "batch size")
    assert curves(bounds) == {"geometry bound": [[8, 0.5]], "noise bound": [[8, 0.25]]}


def test_matplotlib_is_imported_only_for_a_plot():
    code = "import sys, lrsfn; lrsfn.diagnostics.plot_line; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
