"""What only a GPU can show: races, waits for the host, streams, graphs and 64-bit offsets."""

from contextlib import contextmanager

import pytest
import torch

import lrsfn
import lrsfn_kernels
from lrsfn.curvature import DenseOperator
from lrsfn.linalg.preconditioner import Preconditioner
from lrsfn_kernels.backends.torch_backend import TorchBackend, probe_bits
from lrsfn_kernels.blocks import empty_block, probe_key, small_tensor
from lrsfn_kernels.dispatch import get_backend
from tests.matrices import F64, relative_error, symmetric_with
from tests.triton.problems import regression, weights_of


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def chain(device, rank):
    """Weights, and a function that sketches a fixed Hessian anew and moves them."""
    torch.manual_seed(0)
    backend = get_backend("triton", device)
    operator = DenseOperator(symmetric_with(1 / torch.arange(1, 501)).float().to(device))
    gradient, weights = torch.randn(500).to(device), torch.zeros(500, device=device)
    rule, rates = small_tensor([0.1, 0, 0], device), small_tensor([[1, 1], [1, 1]], device)
    preconditioner = Preconditioner(backend, 0, device)

    def step():
        preconditioner.refresh(operator, rank, rule)
        preconditioner.descent(gradient).add_to(list(weights.split([123, 377])), rates, backend)

    return weights, step


def weights_after(steps, device, rank):
    weights, step = chain(device, rank)
    for _ in range(steps):
        step()
    return weights


def test_auto_picks_triton(gpu):
    assert lrsfn_kernels.active_backend(torch.empty(1, device=gpu)) == "triton"


@pytest.mark.parametrize("rank", [8, 40, 64])
@pytest.mark.parametrize("safeguard", [False, True])
def test_a_step_never_waits_for_the_host(gpu, rank, safeguard):
    model, closure = regression(gpu, width=64)
    optimizer = lrsfn.LRSFN(
        model.parameters(), lr=0.1, rank=rank, damping=1.0, refresh_every=1, safeguard=safeguard
    )
    optimizer.step(closure)
    before = weights_of(model)
    with no_waiting():
        optimizer.step(closure)
    assert optimizer.last_step.status == "ok"
    assert not torch.equal(weights_of(model), before)


@pytest.mark.parametrize("rank", [8, 40, 64])
def test_the_chain_replays_from_a_graph(gpu, rank):
    weights, step = chain(gpu, rank)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    graph.replay()
    graph.replay()
    assert relative_error(weights, weights_after(3, gpu, rank)) < 1e-5


def test_a_whole_step_replays_from_a_graph(gpu):
    results = []
    for captured in (False, True):
        model, closure = regression(gpu, width=64)
        optimizer = lrsfn.LRSFN(model.parameters(), refresh_every=1)
        # Capture needs its warm-up on a stream other than the default.
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            for _ in range(2 if captured else 5):
                optimizer.step(closure)
        torch.cuda.synchronize()
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step(closure)
            for _ in range(3):
                graph.replay()
        assert optimizer.last_step.status == "ok"
        results.append(weights_of(model))
    assert relative_error(*results) < 1e-4


def test_kernels_queue_on_the_current_stream(gpu):
    expected = weights_after(1, gpu, 40)
    weights, step = chain(gpu, 40)
    weights.fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)  # a kernel on any other stream would overtake the zeroing
        weights.zero_()
        step()
    torch.cuda.synchronize()
    assert relative_error(weights, expected) < 1e-5


def test_kernels_run_where_the_tensors_are(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    elsewhere = weights_after(1, torch.device("cuda", 1), 40)
    assert relative_error(elsewhere, weights_after(1, gpu, 40)) < 1e-5
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("rank", [8, 32, 40, 64, 128, 512])
def test_long_blocks_are_right_and_repeat_bit_for_bit(gpu, rank):
    source = empty_block(rank, 1_000_003, torch.float32, gpu).normal_()
    block, results = empty_block(*source.shape, torch.float32, gpu), []
    for _ in range(3):
        results.append(lrsfn_kernels.orthonormalize(block.copy_(source)).clone())
    assert all(torch.equal(result, results[0]) for result in results)
    assert (TorchBackend().project(block, block).cpu() - torch.eye(rank)).abs().max() < 1e-6
    overlaps = TorchBackend().project(block, source)
    assert relative_error(overlaps @ block[:, -5000:].double(), source[:, -5000:]) < 1e-5


@pytest.mark.parametrize("size", [16, 31, 40, 64])
def test_jacobi_repeats_bit_for_bit(gpu, size):
    matrix = symmetric_with(torch.randn(size)).to(gpu)
    vectors = [lrsfn_kernels.eigh(matrix)[1] for _ in range(50)]
    assert all(torch.equal(each, vectors[0]) for each in vectors)


@pytest.mark.parametrize(("rank", "length"), [(40, 2**26 + 5), (1, 2**31 + 4101)])
def test_blocks_past_two_to_the_31_elements(gpu, rank, length):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info(gpu)[0] < 4 * (rank + 2) * length + 2**31:
        pytest.skip("needs more GPU memory")
    backend, twin, key = get_backend("triton", gpu), TorchBackend(), probe_key(1, 2, gpu)
    block = empty_block(rank, length, torch.float32, gpu)
    backend.fill_probes(block, key, 0)
    end = slice(length - 5000, length)
    bits = probe_bits(key, torch.arange(rank).to(gpu), torch.arange(end.start, end.stop).to(gpu))
    assert torch.equal(block[:, end], ((bits >> 8 | 1) - 2**23) * 2.0**-23)

    ones = torch.ones(rank, dtype=F64, device=gpu)
    gram, before = twin.gram(block, ones, True), block[:, end].clone()
    assert relative_error(backend.gram(block, ones, True), gram) < 1e-10
    assert relative_error(backend.project(block, block[-1:]), gram[-1:]) < 1e-6
    assert relative_error(backend.transform(block, (2 * ones).diag(), ones), 4 * gram) < 1e-6
    assert torch.equal(block[:, end], 2 * before)

    target = torch.full((length,), torch.nan, device=gpu)
    rates, coefficients = small_tensor([[0, 1]], gpu), torch.cat([ones, ones[:1]])
    backend.update([target], rates, block, coefficients, block[0], None, None)
    assert relative_error(target[end], 2 * (before.sum(0) + before[0])) < 1e-6
    assert target.sum().isfinite()
