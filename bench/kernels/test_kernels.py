"""Every kernel and the whole chain, on a GPU if there is one. `report.py` makes the tables."""

import os
import re
from pathlib import Path

import pytest
import torch

import lrsfn
from bench.kernels.cases import KERNELS, Workspace
from bench.kernels.sizes import LENGTHS, RANKS, shape_id
from bench.peers import PEERS

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
WITH_TUNED_PEER = ("probes", "orthonormalize", "chain")
CONTENDERS = [("floors", name) for name in ("read", "read by dot", "write", "rewrite", "scaling")]
CONTENDERS += [
    (kernel, contender)
    for kernel in KERNELS
    for contender in ("lrsfn", "stock", "tuned")[: 3 if kernel in WITH_TUNED_PEER else 2]
]
# Householder QR holds the sample, the products, its own result and a transposed copy.
PEAK_BLOCKS = 4.5


def memory():
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_properties(DEVICE).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def finished(run):
    def timed():
        run()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    return timed


def rounds_for(elements, contender):
    """The fastest round counts, so a first one that compiles or allocates does no harm."""
    if DEVICE.type == "cpu" and elements > 3 * 10**8 and contender in PEERS:
        return 1  # it may take many seconds, and the peers' buffers are already touched
    return min(max(10**8 // elements, 3), 50)


@pytest.fixture(
    scope="module",
    params=[(rank, length) for length in LENGTHS for rank in RANKS],
    ids=lambda shape: shape_id(*shape),
)
def workspace(request):
    rank, length = request.param
    if PEAK_BLOCKS * 4 * rank * length > memory():
        pytest.skip("the peers do not fit in memory")
    torch.manual_seed(0)
    workspace = Workspace(rank, length, DEVICE)
    yield workspace
    vars(workspace).clear()  # pytest keeps the object until the next one has been made


@pytest.mark.parametrize(("kernel", "contender"), CONTENDERS)
def test_time(benchmark, workspace, kernel, contender):
    rank, length = workspace.rank, workspace.length
    small = kernel in KERNELS and not any(KERNELS[kernel])
    if small and length != LENGTHS[0]:
        pytest.skip("does not depend on the length")
    workspace.refill()
    case = getattr(workspace, kernel)()[contender]
    benchmark.group = f"{kernel} {rank} x {length}"
    benchmark.extra_info.update(kernel=kernel, contender=contender, rank=rank, length=length)
    benchmark.extra_info.update(backend=workspace.backend.name, threads=torch.get_num_threads())
    if DEVICE.type == "cuda":
        benchmark.extra_info.update(gpu=torch.cuda.get_device_name(DEVICE))
    rounds = rounds_for(rank * length, contender)
    setup = finished(case.reset or (lambda: None))
    benchmark.pedantic(finished(case.run), setup=setup, rounds=rounds)


def peak_bytes(run):
    """The most memory in use during `run`, above that in use before it."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before

    def resident_peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak to what is in use
    before = resident_peak()
    run()
    return resident_peak() - before


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
def test_peak_memory_of_a_step(benchmark):
    rank, length = 40, 4_000_000
    weights = torch.randn(length, device=DEVICE, requires_grad=True)
    curvature = 1 / torch.arange(1.0, length + 1, device=DEVICE)

    def loss():
        return (curvature * weights.square()).sum()

    optimizer = lrsfn.LRSFN([weights], rank=rank, refresh_every=1)
    model = peak_bytes(lambda: torch.autograd.grad(loss(), weights))
    step = finished(lambda: optimizer.step(loss))
    blocks = (peak_bytes(lambda: benchmark.pedantic(step, rounds=2)) - model) / (4 * rank * length)
    benchmark.extra_info.update(rank=rank, length=length, peak_blocks=blocks)
