import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lrsfn_kernels
from lrsfn import validate
from lrsfn_kernels.block_qr import orthonormalize_rows
from tests.matrices import F64, block_with, fenced

ERROR = {torch.float32: 4e-6, F64: 1e-13}


def without_fast_float64(kernels):
    narrow = copy.copy(kernels)
    narrow.has_fast_float64 = lambda device: False
    return narrow


@pytest.fixture(params=["float32", "float32 products", "float64"])
def check(request, backend):
    """Orthonormalizes a block, and checks its rank, its orthogonality and its span."""
    dtype = F64 if request.param == "float64" else torch.float32
    narrow = request.param == "float32 products"
    kernels = without_fast_float64(backend.kernels) if narrow else backend.kernels

    def run(values, rank):
        block, fence_is_intact = fenced(values, dtype, backend.device)
        before = block.cpu().double().clone()
        orthonormalize_rows(block, kernels)
        assert fence_is_intact()
        assert_basis_of(block.cpu().double(), before, rank, ERROR[dtype])

    run.dtype = dtype
    return run


def assert_basis_of(basis, block, rank, error):
    assert not basis[rank:].any()
    assert (basis @ basis.T - (torch.arange(len(basis)) < rank).diag().double()).abs().max() < error
    block = (block / block.abs().amax(1, keepdim=True)).nan_to_num()
    assert ((block - block @ basis.T @ basis).norm(dim=1) <= error * block.norm(dim=1)).all()


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (5, 5), (9, 4), (40, 1031), (70, 200)], ids=str)
def test_random_blocks(check, shape):
    check(torch.randn(shape, dtype=F64), min(shape))


def test_ill_conditioned_block(check):
    check(
        block_with(torch.logspace(0, -12 if check.dtype == F64 else -5, 20, dtype=F64), 20, 500), 20
    )


@pytest.mark.parametrize("rank", [0, 1, 11])
def test_rank_deficient_block(check, rank):
    check(block_with(torch.logspace(0, -3, rank), 24, 500), rank)


def test_repeated_and_zero_rows(check):
    block = torch.randn(3, 99, dtype=F64)[[0, 1, 0, 2, 2, 1]]
    block[1] = 0
    check(block, 3)


@pytest.mark.parametrize(("low", "high"), [(-1, -1), (1, 1), (-1, 1)])
def test_badly_scaled_block(check, low, high):
    limit = 305 if check.dtype == F64 else 37
    scales = torch.logspace(low * limit, high * limit, 8, dtype=F64)
    check(torch.randn(8, 300, dtype=F64) * scales[:, None], 8)


def test_subnormal_block(check):
    check(torch.randn(4, 50, dtype=F64) * torch.finfo(check.dtype).tiny / 1000, 4)


@given(st.integers(1, 80), st.integers(1, 80), st.integers(1, 3000), st.sampled_from(list(ERROR)))
def test_any_shape_and_rank(rows, rank, length, dtype):
    rank = min(rank, rows, length)
    torch.manual_seed(length)
    block = block_with(torch.logspace(0, -2, rank), rows, length).to(dtype)
    basis = lrsfn_kernels.orthonormalize(block.clone())
    assert_basis_of(basis.double(), block.double(), rank, ERROR[dtype])


@pytest.mark.parametrize("rank", [512, 200])
def test_the_largest_rank(rank):
    block = torch.randn(512, rank) @ torch.randn(rank, 2000)
    assert_basis_of(
        lrsfn_kernels.orthonormalize(block.clone()).double(), block.double(), rank, 4e-6
    )


def test_bfloat16_block():
    block = (torch.randn(12, 5) @ torch.randn(5, 2000)).bfloat16()
    assert_basis_of(lrsfn_kernels.orthonormalize(block.clone()).double(), block.double(), 5, 2e-2)


@pytest.mark.parametrize("narrow", [False, True])
def test_accuracy_contract(backend, narrow):
    kernels = without_fast_float64(backend.kernels) if narrow else backend.kernels
    cases, seeds = (validate.CASES[2::4], 1) if backend.interpreted else (validate.CASES, 20)
    for case in cases:
        assert validate.judge(kernels, backend.device, case, seeds).holds, case
