import pytest
import torch

from lrsfn.curvature import costs
from tests.curvature.oracle import assert_matches, dense_hessian, hessian_of, kinds

# Models small enough for a dense Hessian would all take plain autograd, so each path is forced.
_PATHS = {
    "loop": {"tracing_pays": lambda *shapes: False, "autograd_chunk": lambda *shapes: 1},
    "vmap": {"tracing_pays": lambda *shapes: False},
    "traced": {
        "tracing_pays": lambda *shapes: True,
        "cut_pays": lambda *shapes: False,
        "traced_chunk": lambda *shapes: 3,
        "unfolding_pays": lambda *shapes: False,
    },
    "compact": {
        "tracing_pays": lambda *shapes: True,
        "SMALLEST_COMPACT": 0,
        "LOOPED_ELEMENTS": 0,
        "LOOPED_CONVOLUTION": 0,
        "unfolding_pays": lambda *shapes: True,
        "compact_pays": lambda rows, columns, x, delta: x < columns and delta < rows,
        "cut_pays": lambda size, saved, rank: saved > 0,
    },
}


@pytest.fixture(autouse=True)
def seeded_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def force(monkeypatch):
    def force(name):
        monkeypatch.undo()
        for setting, value in _PATHS[name].items():
            monkeypatch.setattr(costs, setting, value)

    return force


@pytest.fixture
def every_path(force):
    """Yields each path's name while it is forced, so that one dense Hessian serves them all."""

    def paths():
        for name in _PATHS:
            force(name)
            yield name

    return paths


@pytest.fixture
def check(every_path):
    """Compares every path with a dense Hessian, and returns the compact path's operator."""

    def check(closure, params, expected=None, traced=True, tolerance=1e-11):
        params = list(params)
        expected = dense_hessian(closure, params) if expected is None else expected
        for name in every_path():
            operator = hessian_of(closure, params, compact=name == "compact")
            assert_matches(operator, expected, tolerance)
            assert ("autograd" not in kinds(operator)) == (
                traced and name in ("traced", "compact")
            ), operator.paths[0]
        return operator

    return check
