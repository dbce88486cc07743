"""Every path on a GPU: right, with no wait for the host, and inside a CUDA graph."""

import pytest
import torch
from torch import nn

from lrsfn_kernels.dispatch import get_backend
from tests.curvature.oracle import Products, assert_matches, hessian_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def problem():
    model = nn.Sequential(
        *(nn.Embedding(40, 6), nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.GELU()),
        *(nn.Conv1d(4, 8, 4), nn.Flatten(), nn.LayerNorm(16), nn.Linear(16, 5)),
    ).cuda()
    tokens = torch.tensor([[1, 7, 1], [2, 3, 9]], device="cuda")
    return lambda: model(tokens).cos().sum(), list(model.parameters())


def test_products(problem, every_path):
    exact = Products(*problem)
    for _ in every_path():
        assert_matches(hessian_of(*problem), exact, 1e-9)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layer(kind, every_path):
    model, x = kind(3, 5).cuda(), torch.randn(4, 2, 3, device="cuda")
    problem = lambda: model(x)[0].cos().sum(), list(model.parameters())
    with torch.backends.cudnn.flags(enabled=False):
        exact = Products(*problem)
    for _ in every_path():
        assert_matches(hessian_of(*problem), exact, 1e-9)


def test_sketch_is_captured_in_a_graph(problem, every_path):
    flat = torch.randn(4, sum(p.numel() for p in problem[1]), device="cuda")

    def sketch():
        operator = hessian_of(*problem)
        block = operator.coordinates.restrict(flat).clone()
        operator.multiply(block, block)
        return operator.compress(block, get_backend("auto", flat.device)).tril()

    for _ in every_path():
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            expected = sketch()
        with torch.cuda.graph(graph, stream=stream):
            captured = sketch()
        graph.replay()
        torch.testing.assert_close(captured, expected)
