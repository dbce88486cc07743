"""Each kind of layer, however it is called, takes its rule and gives the dense Hessian."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.curvature.oracle import Products, assert_matches, hessian_of, kinds


def bent(y):
    return (y.sin() * torch.linspace(1, 2, y.numel()).view(y.shape)).sum().square()


LINEAR_CALLS = {
    "linear": lambda x, w: F.linear(x, w),
    "three dimensions": lambda x, w: F.linear(x[None], w),
    "one dimension": lambda x, w: F.linear(x[0], w),
    "addmm": lambda x, w: torch.addmm(x[:, :1], x, w.T),
    "matmul": lambda x, w: x @ w.T,
    "weight first": lambda x, w: (w @ x.T).T,
    "stored transposed": lambda x, w: x[:, :6] @ w,
    "in-place activation on a view": lambda x, w: F.linear(x[None], w, x[0, :6]).relu_(),
    "used twice": lambda x, w: F.linear(x, w) * F.linear(x.cos(), w),
    "tied to its transpose": lambda x, w: F.linear(x, w).tanh() @ w,
}


@pytest.mark.parametrize("call", LINEAR_CALLS)
def test_matrix_is_compact(call, check):
    first, w, x = nn.Linear(5, 7), torch.randn(6, 7, requires_grad=True), torch.randn(2, 5)
    params = [w, *first.parameters()]
    operator = check(lambda: bent(LINEAR_CALLS[call](first(x).tanh(), w)), params)
    assert kinds(operator)[:2] == ["compact", "compact"]
    assert operator.size < operator.dimension


OTHER_USES = {
    "penalty": lambda x, w: bent(F.linear(x, w)) + w.square().sum(),
    "linear and cubic penalty": lambda x, w: bent(F.linear(x, w)) + (w + w**3).sum(),
    "mask": lambda x, w: bent(F.linear(x, w * (torch.arange(6) % 2))),
    "slice": lambda x, w: bent(F.linear(x, w[:3])) + bent(F.linear(x, w[2:])),
    "reshaped": lambda x, w: bent(F.linear(x.view(3, 4), w.view(9, 4))),
    "times itself": lambda x, w: bent(x @ (w @ w)),
    "normalised": lambda x, w: bent(F.linear(x, w / w.norm())),
    "einsum": lambda x, w: bent(torch.einsum("bi,oi->bo", x, w)),
    "scaled addmm": lambda x, w: bent(torch.addmm(w[0], x, w, beta=2, alpha=3)),
}


@pytest.mark.parametrize("use", OTHER_USES)
def test_other_uses_stay_flat(use, check):
    first, w, x = nn.Linear(5, 6), torch.randn(6, 6, requires_grad=True), torch.randn(2, 5)
    operator = check(lambda: OTHER_USES[use](first(x).tanh(), w), [w, *first.parameters()])
    assert kinds(operator)[0] != "compact"


def test_weights_that_share_one_product(check):
    first, x = nn.Linear(5, 6), torch.randn(2, 5)
    a, b, c = torch.randn(3, 6, 6).div(3).unbind()
    params = [t.clone().requires_grad_() for t in (a, b, c)]
    a, b, c = params
    check(lambda: bent(first(x).tanh() @ (a + b)) + bent(x @ (b @ c)[:5]), [*params, first.weight])


def test_repeated_and_zero_rows(check):
    model = nn.Sequential(nn.Linear(6, 7), nn.ReLU(), nn.Linear(7, 6, bias=False))
    x = torch.randn(1, 6) * torch.tensor([[1.0], [0], [1], [2]])
    operator = check(lambda: model(x)[:3].cos().sum(), model.parameters())
    assert kinds(operator) == ["compact", "traced", "compact"]


CONVOLUTIONS = {
    "plain": ({}, 4),
    "same": ({"padding": "same"}, 2),
    "strided": ({"stride": 2, "padding": 1}, 4),
    "dilated": ({"dilation": 2, "padding": 1}, 4),
    "circular": ({"padding": 1, "padding_mode": "circular"}, 3),
    "grouped": ({"groups": 2, "stride": 2}, 5),
    "depthwise": ({"groups": 4, "padding": 1}, 3),
    "pointwise": ({"kernel_size": 1}, 3),
    "pointwise and strided": ({"kernel_size": 1, "stride": 2}, 2),
    "one pixel": ({"padding": 1}, 1),
    "even kernel": ({"kernel_size": 2, "stride": 3, "padding": 2}, 3),
}


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, rank, check):
    options, side = CONVOLUTIONS[name]
    kind = getattr(nn, f"Conv{rank}d")
    last = kind(4, 4, **{"kernel_size": 3} | options)
    model = nn.Sequential(kind(1, 4, 1), nn.Tanh(), last)
    x = torch.randn(2, 1, *[side] * rank)
    operator = check(lambda: bent(model(x)), model.parameters())
    assert kinds(operator)[2] in ("layer", "compact")


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("stride", [1, 2])
def test_convolution_is_compact(rank, stride, check):
    kind = getattr(nn, f"Conv{rank}d")
    model = nn.Sequential(kind(1, 3, 1), nn.Tanh(), kind(3, 7, 2, stride))
    x = torch.randn(2, 1, 4, *[2] * (rank - 1))[: 1 if stride == 1 else 2]
    assert kinds(check(lambda: bent(model(x)), model.parameters()))[2] == "compact"


@pytest.mark.parametrize("groups", [1, 2])
def test_transposed_convolution(groups, check):
    last = nn.ConvTranspose2d(4, 2, (3, 2), 2, 1, (1, 0), groups)
    model, x = nn.Sequential(nn.Conv2d(1, 4, 1), nn.Tanh(), last), torch.randn(2, 1, 3, 4)
    assert kinds(check(lambda: bent(model(x)), model.parameters()))[2] == "layer"


@pytest.mark.parametrize("padding", [None, 3])
def test_embedding(padding, check):
    table, head = nn.Embedding(20, 3, padding), nn.Linear(3, 2)
    tokens = torch.tensor([[3, 19, 3], [0, 7, 19]])

    def closure():
        return bent(head(table(tokens) * table(tokens[:1].int().flip(1))))

    assert kinds(check(closure, [table.weight, *head.parameters()]))[0] == "compact"


def test_embedding_tied_to_the_head(check):
    table, tokens = nn.Embedding(20, 3), torch.tensor([3, 19, 3])
    operator = check(lambda: bent(F.linear(table(tokens).tanh(), table.weight)), [table.weight])
    assert operator.coordinates.is_identity


@pytest.mark.parametrize("cross", [False, True])
def test_attention(cross, check):
    attention, x = nn.MultiheadAttention(6, 2), torch.randn(2, 2, 6)
    memory = torch.randn(3, 2, 6) if cross else x

    def closure():
        return bent(attention(x, memory, memory, need_weights=False)[0])

    operator = check(closure, attention.parameters())
    assert kinds(operator)[::2] == ["traced" if cross else "compact", "compact"]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent(kind, check):
    model, x = kind(2, 4, 2), torch.randn(5, 2, 2)
    operator = check(lambda: bent(model(x)[0]), model.parameters())
    assert "stacked" in operator.paths[1].reason


def test_loss_that_differentiates_the_network(check):
    model = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 5), nn.SiLU(), nn.Linear(5, 1))
    x = torch.rand(7, 2, requires_grad=True)

    def slope(u):
        return torch.autograd.grad(u.sum(), x, create_graph=True)[0]

    def closure():
        du = slope(model(x))
        return (slope(du[:, 0])[:, 0] + slope(du[:, 1])[:, 1] - 1).square().mean() + bent(model(x))

    check(closure, model.parameters())


def test_gradient_penalty_through_convolutions(check):
    model = nn.Sequential(nn.Conv2d(2, 4, 2), nn.Softplus(), nn.Conv2d(4, 2, 2, 2, 1, groups=2))
    x = torch.randn(2, 2, 4, 4, requires_grad=True)
    check(
        lambda: bent(torch.autograd.grad(bent(model(x)), x, create_graph=True)[0] / 100),
        model.parameters(),
    )


def test_default_costs_in_float32():
    """Large enough for the cost model to choose every rule itself, and for oneDNN's products."""
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.GELU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 160, 3, 2, 1), nn.GELU(), nn.Conv2d(160, 160, 3, padding=1), nn.GELU()),
        *(nn.Flatten(), nn.Linear(2560, 200), nn.Tanh(), nn.Linear(200, 10)),
    )
    single = copy.deepcopy(model).float()
    x, y = torch.randn(8, 3, 16, 16), torch.arange(8)
    exact = Products(lambda: F.cross_entropy(model(x), y), list(model.parameters()))
    operator = hessian_of(lambda: F.cross_entropy(single(x.float()), y), list(single.parameters()))
    assert set(kinds(operator)) == {"compact", "layer", "traced"}
    assert_matches(operator, exact, 1e-5)
