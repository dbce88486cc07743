"""The public operator, its coordinates and the layout of parameters."""

import io

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lrsfn
from lrsfn.curvature import Coordinates, DenseOperator, Layout, batching_check, evaluate
from lrsfn_kernels.dispatch import get_backend
from tests.curvature.oracle import (
    Products,
    assert_close,
    assert_matches,
    dense_hessian,
    hessian_of,
    kinds,
)


@pytest.fixture
def mixed():
    """A model with each kind of coordinates, and its closure."""
    model = nn.Sequential(
        *(nn.Embedding(20, 4), nn.Conv1d(3, 3, 2, padding=1), nn.Tanh(), nn.Conv1d(3, 6, 4)),
        *(nn.Flatten(), nn.Tanh(), nn.Linear(12, 3)),
    )
    tokens = torch.tensor([[1, 7, 1]])
    return model, lambda: model(tokens).cos().sum()


def test_matmul(mixed, every_path):
    model, closure = mixed
    expected = dense_hessian(closure, list(model.parameters()))
    vectors = torch.randn(len(expected), 3)
    for _ in every_path():
        hessian = lrsfn.HessianOperator(closure, model.parameters())
        assert hessian.shape == expected.shape
        assert_close(hessian @ vectors, expected @ vectors, 1e-12)
        assert_close(hessian @ vectors[:, 0], expected @ vectors[:, 0], 1e-12)
        assert (hessian @ vectors[:, :0]).shape == (len(expected), 0)
    with pytest.raises(ValueError, match=rf"shape \({len(expected)},\)"):
        hessian @ vectors.T


def test_changed_weights_are_refused(mixed, every_path):
    model, closure = mixed
    for _ in every_path():
        hessian = lrsfn.HessianOperator(closure, model.parameters())
        with torch.no_grad():
            model[3].weight += 0.1
        with pytest.raises(RuntimeError, match="modified (in place|by an inplace)"):
            hessian @ torch.ones(hessian.shape[0], 2)


def test_coordinates_are_an_isometry_that_survives_saving(mixed, force):
    force("compact")
    model, closure = mixed
    coordinates = hessian_of(closure, list(model.parameters())).coordinates
    state, file = coordinates.state_dict(), io.BytesIO()
    assert {part["kind"] for part in state["parts"]} == {"Plain", "Reordered", "Rows", "Factored"}
    basis = coordinates.lift(torch.eye(coordinates.size))
    assert_close(basis @ basis.T, torch.eye(coordinates.size), 1e-14)
    assert_close(coordinates.restrict(torch.eye(coordinates.dimension)), basis.T, 1e-14)
    torch.save(state, file)
    file.seek(0)
    loaded = Coordinates.from_state_dict(torch.load(file, weights_only=True), basis.device)
    assert torch.equal(loaded.lift(torch.eye(coordinates.size)), basis)


def test_coordinates_ignore_reduced_matmul_precision(force):
    force("compact")
    layer, x = nn.Linear(96, 64).float(), torch.randn(20, 96).float()
    coordinates = hessian_of(lambda: layer(x).cos().sum(), [layer.weight]).coordinates
    compact = torch.randn(coordinates.size).float()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            returned = coordinates.restrict(coordinates.lift(compact))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(returned, compact.double(), 1e-6)


def test_no_value_is_read_on_the_host(mixed, every_path, monkeypatch):
    """Reading one, or making a shape depend on one, would stall a GPU and break graph capture."""
    model, closure = mixed
    reading = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            # Indexing has the tag for boolean masks only.
            masked = func is torch.ops.aten.index.Tensor and args[1][0].dtype == torch.bool
            assert not masked and (
                func is torch.ops.aten.index.Tensor or not reading & {*func.tags}
            )
            return func(*args, **kwargs or {})

    for path in every_path():
        layout = Layout(model.parameters())
        if path == "vmap":
            # As on a GPU, only the first products are compared with a loop's.
            monkeypatch.setattr(batching_check, "RECURS_ON", set())
            first = evaluate(closure, layout, curvature=True).hessian
            first.multiply(*torch.ones(2, 3, layout.size))
        with Watch():
            operator = evaluate(closure, layout, curvature=True).hessian
            operator.expect(80, compact=True)
            block = operator.coordinates.restrict(torch.randn(3, operator.dimension))
            operator.multiply(block, block)
            # The check for asymmetry is the one read, and runs on a CPU only.
            operator._inner._inspect = lambda corner, block: None
            operator.compress(block, get_backend("torch", block.device))
            assert operator.coordinates.lift(block).shape == (3, operator.dimension)


def test_paths_give_names_and_reasons():
    model = nn.Sequential(nn.Linear(300, 200), nn.Tanh(), nn.Linear(200, 10))
    x = torch.randn(8, 300)
    paths = lrsfn.hessian_paths(lambda: model(x).square().sum(), model)
    assert [(p.name, p.path) for p in paths[::2]] == [
        ("0.weight", "compact"),
        ("2.weight", "layer"),
    ]
    assert "0.weight  (200, 300)  compact  it meets only 8 input rows" in str(paths)
    w = torch.ones(3, requires_grad=True)
    assert lrsfn.hessian_paths(lambda: w.prod(), [w])[0][2:] == (
        "autograd",
        "the loss is too small to repay tracing",
    )


def test_flat_operator_is_traced_only_for_enough_products():
    model = nn.Sequential(nn.Linear(100, 200), nn.Tanh(), nn.Linear(200, 10))
    x, params = torch.randn(8, 100), list(model.parameters())

    def closure():
        return model(x).square().sum()

    operator = hessian_of(closure, params, compact=False)
    operator.multiply(*torch.ones(2, 2, operator.size))
    assert kinds(operator)[0] == "autograd"
    assert_matches(operator, Products(closure, params), rank=20)
    assert kinds(operator)[0] == "layer"


def test_an_ordinary_loss_runs_under_vmap(force):
    force("vmap")
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 3)
    operator = hessian_of(lambda: model(x).square().sum(), model.parameters())
    operator.multiply(*torch.ones(2, 6, operator.size))
    assert operator.chunk_rows(6) == 6


def test_dense_operator():
    matrix = torch.randn(7, 7)
    assert_matches(DenseOperator(matrix + matrix.T), matrix + matrix.T)
    with pytest.raises(ValueError, match="square"):
        DenseOperator(matrix[1:])


def test_layout_flattens_and_splits():
    params = [torch.randn(2, 3).T.bfloat16(), torch.randn(()).float(), torch.randn(4).half()]
    layout = Layout(params)
    assert (layout.size, layout.dtype) == (11, torch.float32)
    for piece, p in zip(layout.split(layout.flatten(params)), params, strict=True):
        assert torch.equal(piece, p.float())
    flat = layout.flatten([params[0].float().to_sparse(), None, params[2]])
    assert torch.equal(flat, layout.flatten([params[0], 0 * params[1], params[2]]))


class DTensor(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "params, message",
    [
        ([], "no parameters"),
        ([("weight", torch.ones(1))], "is a tuple"),
        ([torch.ones(1, dtype=torch.complex64)], "real floating-point"),
        ([torch.ones(1, dtype=torch.int64)], "real floating-point"),
        ([torch.ones(1), torch.ones(1, device="meta")], "one device"),
        ([torch.ones(1)] * 2, "twice"),
        ([torch.ones(1).as_subclass(DTensor)], "sharded"),
    ],
)
def test_layout_refuses(params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Layout(params)
