"""The passes with a GPU's own strips and several programs, against the torch twin."""

import pytest
import torch

from lrsfn import validate
from lrsfn_kernels.backends.interface import arithmetic_dtype
from lrsfn_kernels.backends.torch_backend import TorchBackend
from lrsfn_kernels.backends.triton_backend import shapes
from lrsfn_kernels.blocks import empty_block, probe_key
from tests.matrices import F64, relative_error

TWIN = TorchBackend()


def check_passes(backend, device, rank, length, dtype=torch.float32):
    whole = empty_block(rank + 1, length + 32, dtype, device).fill_(torch.nan)
    block = whole[:rank, :length].copy_(torch.randn(rank, length))
    rows = empty_block(18, length, arithmetic_dtype(dtype), device).normal_()
    scales = (2.0 ** torch.randint(-3, 4, (rank,))).to(device, F64)
    matrix = torch.randn(rank, rank, dtype=F64).to(device)
    error = 1e-14 if dtype == F64 else 1e-6

    gram = backend.gram(block, scales, False)
    assert relative_error(gram, TWIN.gram(block, scales, False)) < error
    assert relative_error(backend.project(block, rows), TWIN.project(block, rows)) < error
    expected = matrix @ (block * scales[:, None])
    gram = backend.transform(block, matrix, scales)
    assert relative_error(block, expected) < max(error, torch.finfo(dtype).eps)
    assert relative_error(gram, TWIN.gram(block, torch.ones_like(scales), False)) < error
    assert whole[rank].isnan().all() and whole[:, length:].isnan().all()


@pytest.mark.parametrize("fast_float64", [True, False])
@pytest.mark.parametrize("rank", [5, 17, 40, 64])
@pytest.mark.parametrize("length", [80, 43], ids=["aligned", "unaligned"])
def test_each_shape(backend_for, device, rank, length, fast_float64):
    check_passes(backend_for(widen_strips=False, fast_float64=fast_float64), device, rank, length)


@pytest.mark.parametrize("dtype", [torch.bfloat16, F64], ids=str)
def test_other_types(backend_for, device, dtype):
    check_passes(backend_for(widen_strips=False), device, 40, 48, dtype)


@pytest.mark.parametrize("rank", [65, 130, 257])
def test_tall_blocks(backend_for, device, rank):
    check_passes(backend_for(widen_strips=False), device, rank, 80 if rank < 256 else 32)


def test_programs_share_a_long_block_and_its_ragged_end(backend_for, device, monkeypatch):
    monkeypatch.setattr("lrsfn_kernels.backends.triton_backend.chip.SPLIT_LENGTH", 16)
    monkeypatch.setattr("lrsfn_kernels.backends.triton_backend.chip._FEWEST_STEPS", 1)
    check_passes(backend_for(widen_strips=False, processors=1), device, 20, 32 * 9 + 21)


def test_probes_over_several_strips(backend_for, device):
    rows = empty_block(2, 9001, torch.float32, device).fill_(torch.nan)
    expected, key = torch.empty_like(rows), probe_key(-3, 7, device)
    backend_for(widen_strips=False).fill_probes(rows, key, 500)
    TWIN.fill_probes(expected, key, 500)
    assert torch.equal(rows, expected)


@pytest.mark.parametrize("fast_float64", [True, False])
def test_update_finds_each_of_many_targets(backend_for, device, fast_float64):
    sizes = [1, 0, 513, 3, 1024, 0, 0, 7, 511, 2, 40]
    # Views of one buffer in reverse order, so that addresses fall and there are gaps to guard.
    buffer = torch.randn(len(sizes), 1100).to(device)
    expected = buffer.clone()
    length = sum(sizes)
    rates = torch.randn(len(sizes), 2, dtype=F64).to(device)
    block, vector = torch.randn(9, length).to(device), torch.randn(length).to(device)
    rest = rates, block, torch.randn(10, dtype=F64).to(device), vector, None, None
    backend = backend_for(widen_strips=False, fast_float64=fast_float64)
    for kernels, storage in ((backend, buffer), (TWIN, expected)):
        kernels.update([storage[-1 - t, 1 : 1 + size] for t, size in enumerate(sizes)], *rest)
    torch.testing.assert_close(buffer, expected)


@pytest.mark.parametrize("case", [validate.CASES[2], validate.CASES[6]], ids=str)
def test_accuracy_contract_without_fast_float64(backend_for, device, case):
    assert validate.judge(backend_for(fast_float64=False), device, case, seeds=2).holds


def test_no_element_of_an_in_place_tile_is_loaded_by_two_threads():
    """Triton spreads a tile over the threads, and repeats it if there are more of those."""
    depths = [(shape.tile, shape) for table in shapes.TRANSFORM for shape in table]
    depths += [(shapes.TALL_DEPTH, shape) for shape in shapes.TALL_TRANSFORM]
    for rows, shape in depths:
        assert rows * shape.for_itemsize(8).columns >= 32 * shape.warps


def test_row_offsets_past_two_to_the_31(backend_for, device):
    """The stride fits in 32 bits and the last row's offset does not. Few pages are touched."""
    backend, key = backend_for(widen_strips=False), probe_key(0, 0, device)
    block = torch.empty_strided((3, 48), (2**30 + 16, 1), dtype=torch.bfloat16, device=device)
    twin = torch.empty(3, 48, dtype=torch.bfloat16, device=device)
    ones, vector = torch.ones(4, dtype=F64, device=device), torch.ones(48, device=device)

    def results(kernels, rows):
        kernels.fill_probes(rows, key, 0)
        gram, target = kernels.gram(rows, ones[:3], False), torch.zeros_like(vector)
        kernels.transform(rows, ones[:3].diag().roll(1, 0), ones[:3])
        kernels.update([target], ones[None, :2], rows, ones.cumsum(0), vector, None, None)
        return gram, kernels.project(rows, vector[None]), target, rows

    torch.testing.assert_close(results(backend, block), results(TWIN, twin))
