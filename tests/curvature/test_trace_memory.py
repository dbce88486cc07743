"""A trace keeps to its budget, and batches that change shape leave nothing behind."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lrsfn
from lrsfn.curvature import Layout, costs, evaluate
from lrsfn.curvature.traced import heap, onednn
from tests.curvature.oracle import Products, assert_matches, hessian_of, kinds


class Allocations(TorchDispatchMode):
    """The bytes of the tensors that are made inside it, and still live."""

    def __init__(self):
        super().__init__()
        self._sizes, self.peak = weakref.WeakKeyDictionary(), 0

    @property
    def held(self):
        return sum(self._sizes.values())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for values, is_new in ((args, False), (result, True)):
            for tensor in filter(torch.is_tensor, tree_leaves(values)):
                storage = tensor.untyped_storage()
                self._sizes.setdefault(storage, is_new * storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result


@pytest.fixture
def normalised(force):
    """BatchNorm's second derivative has many coefficients as large as its input."""
    force("traced")
    heap.keep()
    layers = [(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh()) for _ in range(4)]
    model, x = nn.Sequential(*sum(layers, ())), torch.randn(8, 4, 16, 16)
    return model, lambda: model(x).sin().sum()


def traced_within(budget, closure, params, monkeypatch):
    """The operator, and what it allocates to be set up and to run."""
    monkeypatch.setattr(costs, "trace_elements", lambda *shapes: budget / 8)
    operator = evaluate(closure, Layout(params), curvature=True).hessian
    rows = torch.ones(1, operator.size)
    with Allocations() as allocations:
        operator.expect(80)
        planned = allocations.held
        operator.multiply(rows, rows)
    return operator, planned, allocations


def test_a_trace_that_would_pass_its_budget_is_given_up(normalised, monkeypatch):
    model, closure = normalised
    params = list(model.parameters())
    _, needed, free = traced_within(1e12, closure, params, monkeypatch)
    operator, _, allocations = traced_within(needed / 4, closure, params, monkeypatch)
    assert allocations.peak < free.peak / 2
    assert allocations.held < needed / 20
    assert_matches(operator, Products(closure, params), 1e-9)
    for _, _, path, reason in lrsfn.hessian_paths(closure, model):
        assert path == "autograd" and "memory budget" in reason


def test_running_keeps_to_the_budget_too(normalised, monkeypatch):
    model, closure = normalised
    params = list(model.parameters())
    _, needed, free = traced_within(1e12, closure, params, monkeypatch)
    # A coefficient that changes its layout gives up the old one.
    assert free.held < 1.3 * needed
    outcomes = set()
    for share in (0.9, 1.1, 1.5):
        operator, _, allocations = traced_within(share * needed, closure, params, monkeypatch)
        assert allocations.held <= share * needed
        assert_matches(operator, Products(closure, params), 1e-9)
        outcomes.add("autograd" in kinds(operator))
    assert outcomes == {False, True}


def test_the_model_and_the_graph_are_not_counted(force, monkeypatch):
    force("traced")
    frozen, w, x = torch.randn(300, 300), torch.randn(300, requires_grad=True), torch.randn(2, 300)

    def closure():
        return ((x * w) @ frozen).sin().sum()

    operator, _, allocations = traced_within(frozen.nbytes / 4, closure, [w], monkeypatch)
    assert_matches(operator, Products(closure, [w]))
    assert kinds(operator) == ["traced"]
    assert allocations.held < frozen.nbytes / 4


def test_rows_that_move_between_experts_are_a_change_of_shape(force):
    force("traced")
    experts, x = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]), torch.randn(9, 3)
    params = list(experts.parameters())
    for cut in (2, 5, 2):
        hessian_of(lambda n=cut: experts[0](x[:n]).sum() * experts[1](x[n:]).sum(), params)
    assert len(onednn.served(Layout(params))) == 2


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_onednn_sees_few_shapes_when_batches_vary(force, monkeypatch):
    force("traced")
    shapes, releases, product = set(), [], torch.ops.mkldnn._linear_pointwise

    def watched(left, right, *rest):
        shapes.add((left.shape, right.shape))
        return product(left, right, *rest)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", watched)
    monkeypatch.setattr(costs, "has_onednn", lambda *kind: True)
    monkeypatch.setattr(costs, "SMALLEST_ONEDNN", 0)
    monkeypatch.setattr(heap, "release", lambda: releases.append(1))
    model = nn.Sequential(nn.Conv1d(2, 4, 2), nn.Flatten(), nn.Tanh(), nn.Linear(32, 16)).float()

    def shapes_for(batch):
        shapes.clear()
        x, params = torch.randn(batch, 2, 9).float(), list(model.parameters())

        def closure():
            return F.gelu(model(x)).square().sum()

        operator = hessian_of(closure, params)
        rows = torch.randn(3, operator.dimension).float()
        expected, rows = rows @ Products(closure, params), operator.coordinates.restrict(rows)
        operator.multiply(rows, rows)
        assert (operator.coordinates.lift(rows) - expected).norm() < 1e-5 * expected.norm()
        return set(shapes)

    found = [shapes_for(batch) for batch in range(8, 16)]
    assert all(found[: costs.ONEDNN_GRAPHS]) and not any(found[costs.ONEDNN_GRAPHS :])
    assert shapes_for(8) == found[0]
    assert len(releases) == len(found) - costs.ONEDNN_GRAPHS


def test_a_run_with_varying_batches_resumes_bit_for_bit(force, monkeypatch):
    force("traced")
    monkeypatch.setattr(costs, "SMALLEST_ONEDNN", 0)
    model = nn.Sequential(nn.Linear(16, 600), nn.Tanh(), nn.Linear(600, 16)).float()
    data = torch.randn(20, 16).float()

    def train(model, optimizer, batches):
        for batch in batches:
            optimizer.step(lambda x=data[:batch]: F.mse_loss(model(x), x))

    optimizer = lrsfn.LRSFN(model.parameters(), rank=4, refresh_every=1)
    train(model, optimizer, range(8, 11))
    other = copy.deepcopy(model)
    resumed = lrsfn.LRSFN(other.parameters())
    resumed.load_state_dict(optimizer.state_dict())
    train(model, optimizer, range(11, 15))
    train(other, resumed, range(11, 15))
    assert all(map(torch.equal, model.parameters(), other.parameters()))
