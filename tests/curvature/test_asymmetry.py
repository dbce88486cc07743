"""An asymmetric Hessian is refused, unless the asymmetry is rounding."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lrsfn
from lrsfn.curvature import SecondDerivativeError

LOSSES = {
    "cross-entropy": F.cross_entropy,
    "softmax": lambda z, y: -z.softmax(1).gather(1, y[:, None]).log().mean(),
    "logsumexp": lambda z, y: (z.logsumexp(1) - z.gather(1, y[:, None])[:, 0]).mean(),
    "brier": lambda z, y: (z.softmax(1) - F.one_hot(y)).square().mean(),
    "constant": lambda z, y: 7.7 * z.softmax(1).sum(),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", LOSSES)
def test_a_solved_classifier_is_not_refused(name, dtype, every_path):
    y = torch.arange(6) % 3
    x = (F.one_hot(y) + torch.randn(6, 3) / 20).to(dtype)
    layer, scale = nn.Linear(3, 3, dtype=dtype), torch.finfo(dtype)
    # Where the softmax rounds to 1, and where its other entries underflow.
    for limit in scale.eps / 8, scale.tiny * scale.eps * 30:
        layer.weight.data.copy_(-torch.tensor(limit).log() * torch.eye(3))
        for _ in every_path():
            hessian = lrsfn.HessianOperator(lambda: LOSSES[name](layer(x), y), layer.parameters())
            found = lrsfn.randomized_eigh(hessian, 3, oversampling=0, power_iterations=0)
            assert found.eigenvalues.abs().max() < 100 * scale.eps


def test_separable_data_stays_solved():
    x, y = pytest.importorskip("sklearn.datasets").load_wine(return_X_y=True)
    x, y = torch.tensor((x - x.mean(0)) / x.std(0)).float(), torch.tensor(y)
    model = nn.Sequential(nn.Linear(13, 40), nn.SiLU(), nn.Linear(40, 3)).float()
    solver = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(60):
        solver.zero_grad()
        F.cross_entropy(model(x), y).backward()
        solver.step()
    model.zero_grad()
    model[2].weight.data *= 3
    optimizer = lrsfn.LRSFN(model.parameters(), refresh_every=1)
    for _ in range(20):
        rows = torch.randperm(len(x))[:24]
        optimizer.step(lambda rows=rows: F.cross_entropy(model(x[rows]), y[rows]))
    assert model(x).argmax(1).eq(y).all()


@pytest.mark.parametrize("options", [{}, {"power_iterations": 0}])
@pytest.mark.parametrize("dtype, scale", [(torch.float64, 1.0), (torch.float32, 1e-12)])
@pytest.mark.parametrize("size", [10, 60])
def test_a_wrong_formula_is_refused_at_any_scale(size, dtype, scale, options, every_path):
    w = torch.randn(2, size, dtype=dtype, requires_grad=True)

    def closure():
        a, b = w
        product = a * b
        # As though torch's formula took `b` for a constant.
        product.grad_fn.register_hook(lambda slopes, _: (slopes[0].detach(), slopes[1]))
        return scale * (product.sum() + w.square().sum() / 4)

    for _ in every_path():
        with pytest.raises(SecondDerivativeError, match="asymmetric"):
            lrsfn.randomized_eigh(lrsfn.HessianOperator(closure, [w]), 5, **options)
