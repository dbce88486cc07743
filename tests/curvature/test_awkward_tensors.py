"""Layers that meet no rows, or tensors that are broadcast or misaligned, are still traced."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.awkward import misaligned
from tests.curvature.oracle import Products, assert_matches, hessian_of, kinds

EXPERTS = {
    "linear": lambda: nn.Linear(6, 6),
    "two layers": lambda: nn.Sequential(nn.Linear(6, 7), nn.GELU(), nn.Linear(7, 6)),
    "layer norm": lambda: nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Softmax(1)),
    "convolution": lambda: nn.Sequential(
        *(nn.Unflatten(1, (2, 1, 3)), nn.Conv2d(2, 2, 3, padding=1), nn.Tanh()),
        *(nn.Conv2d(2, 2, 1), nn.Flatten()),
    ),
}


@pytest.mark.parametrize("kind", EXPERTS)
def test_idle_expert(kind, check):
    model = nn.ModuleList([nn.Linear(4, 6), *[EXPERTS[kind]() for _ in range(3)]])
    x, routes = torch.randn(3, 4), torch.tensor([0, 2, 0])

    def closure():
        h = out = model[0](x).tanh()
        for number, expert in enumerate(model[1:]):
            (rows,) = torch.where(routes == number)
            out = out.index_add(0, rows, expert(h[rows]) * h[rows, :1])
        return out.sin().sum().square()

    check(closure, model.parameters(), tolerance=1e-9)


def test_misaligned_and_broadcast_float32():
    """Large enough for oneDNN's products, which float64 never takes."""
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.GELU(), nn.Conv2d(16, 16, 3), nn.Flatten()),
        *(nn.Linear(256, 200), nn.Tanh(), nn.Linear(200, 10)),
    )
    single, x, y = copy.deepcopy(model).float(), torch.randn(64, 1, 8, 8), torch.arange(64) % 10
    for p in single.parameters():
        p.data = misaligned(p.data)
    gray = misaligned(x.float()).expand(-1, 3, -1, -1)
    exact = Products(lambda: F.cross_entropy(model(gray.double()), y), list(model.parameters()))
    operator = hessian_of(lambda: F.cross_entropy(single(gray), y), list(single.parameters()))
    assert_matches(operator, exact, 1e-5)
    assert "autograd" not in kinds(operator)
