"""The primitives that pass over a block, on every backend."""

import pytest
import torch

from lrsfn import reference
from lrsfn_kernels.backends.interface import arithmetic_dtype
from lrsfn_kernels.blocks import probe_key
from lrsfn_kernels.dispatch import get_backend
from tests.matrices import F64, fenced, relative_error

SHAPES = [(1, 1), (3, 2), (7, 67), (40, 1025), (65, 130), (11, 40_001), (512, 70)]
DTYPES = [torch.float32, F64, torch.bfloat16]
SUM_ERROR = {torch.float32: 1e-6, torch.bfloat16: 1e-6, F64: 1e-14}


@pytest.fixture(params=SHAPES, ids=str)
def shape(request, backend):
    if backend.interpreted and request.param == (11, 40_001):
        return 11, 4_099
    return request.param


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def block(backend, shape, dtype):
    block, fence_is_intact = fenced(torch.randn(shape, dtype=F64), dtype, backend.device)
    yield block
    assert fence_is_intact()


def exact_gram(rows):
    # torch.sum adds pairwise; a matrix product's running sum is less accurate than the kernels.
    return torch.stack([(row * rows).sum(1) for row in rows])


def powers_of_two(block):
    return (2.0 ** torch.randint(-3, 4, (len(block),))).to(block.device, F64)


def test_probes_match_the_twin_bit_for_bit(backend, block):
    cpu = torch.device("cpu")
    expected = torch.empty(block.shape, dtype=block.dtype)
    get_backend("torch", cpu).fill_probes(expected, probe_key(2**63 + 5, 2**33, cpu), 3)
    backend.kernels.fill_probes(
        block.fill_(torch.nan), probe_key(2**63 + 5, 2**33, block.device), 3
    )
    assert torch.equal(block.cpu(), expected)


def test_probes_match_the_reference(backend):
    rows = torch.empty(5, 50, dtype=F64, device=backend.device)
    backend.kernels.fill_probes(rows, probe_key(-7, 2, backend.device), 0)
    assert torch.equal(rows.cpu(), reference.probes(50, 5, seed=-7, draw=2).T)


def test_probes_are_uniform_and_uncorrelated_across_rows_draws_seeds_and_columns():
    cpu, length = torch.device("cpu"), 1 << 16
    rows = torch.empty(3, 16, length, dtype=F64)
    for part, key in zip(rows, [(0, 0), (0, 1), (1, 0)], strict=True):
        get_backend("cpp", cpu).fill_probes(part, probe_key(*key, cpu), 0)
    rows = rows.flatten(0, 1)
    rows = torch.cat([rows, rows.roll(1, 1)])
    assert (rows.corrcoef() - torch.eye(96)).abs().max() < 5 / length**0.5
    counts = rows[:48].histc(64, -1, 1)
    assert (counts / counts.mean() - 1).abs().max() < 5 / counts.mean() ** 0.5


def test_row_peaks(backend, block):
    assert torch.equal(backend.kernels.row_peaks(block), block.double().abs().amax(1))


def test_gram(backend, block):
    scales = powers_of_two(block)
    scaled = block.double() * scales[:, None]
    for wide in {False, block.dtype == torch.float32}:
        gram = backend.kernels.gram(block, scales, wide)
        assert relative_error(gram, exact_gram(scaled)) < SUM_ERROR[F64 if wide else block.dtype]


@pytest.mark.parametrize("triangular", [False, True])
def test_transform(backend, block, triangular):
    rank, scales = len(block), powers_of_two(block)
    matrix = torch.randn(rank, rank, dtype=F64)
    if triangular:
        matrix = matrix.tril()[:, torch.randperm(rank)].contiguous()
        matrix[rank // 2 + 1 :] = 0
    matrix = matrix.to(block.device)
    expected = matrix @ (block.double() * scales[:, None])
    gram = backend.kernels.transform(block, matrix, scales)
    assert relative_error(block, expected) < max(
        SUM_ERROR[block.dtype], torch.finfo(block.dtype).eps
    )
    assert relative_error(gram, exact_gram(block.double())) < SUM_ERROR[block.dtype]


@pytest.mark.parametrize("count", [1, 2, 9])
def test_project(backend, block, count):
    values = torch.randn(count, block.shape[1], dtype=F64)
    rows, _ = fenced(values, arithmetic_dtype(block.dtype), block.device)
    error = backend.kernels.project(block, rows) - rows.double() @ block.double().T
    assert error.norm() < SUM_ERROR[block.dtype] * rows.norm() * block.double().norm()


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_dot(backend, dtype):
    left, right = torch.rand(2, 3001, dtype=dtype, device=backend.device)
    exact = (left.double() * right).sum().item()
    assert backend.kernels.dot(left, right) == pytest.approx(exact, rel=SUM_ERROR[dtype], abs=0)


@pytest.mark.parametrize("rows", [0, 1, 2, 21])
@pytest.mark.parametrize("form", ["corner", "transposed", "diagonal"])
def test_correct(backend, dtype, rows, form):
    right, left = torch.randn(2, rows, 1030, device=backend.device).to(dtype)
    vector = torch.randn(1030, dtype=arithmetic_dtype(dtype), device=backend.device)
    square = torch.randn(30, 30, dtype=F64, device=backend.device)
    corner, shift = square[:rows, :rows], square[-1, :rows]
    core = {"corner": corner, "transposed": corner.T, "diagonal": square[0, :rows]}[form]
    out, weights = backend.kernels.correct(vector, -0.3, right, shift, core, left)
    sums = -0.3 * right.double() @ vector.double() + shift
    exact = (core.diag() if form == "diagonal" else core) @ sums
    assert (weights - exact).norm() <= SUM_ERROR[dtype] * core.norm() * 1030
    expected = -0.3 * vector.double() - weights @ left.double()
    assert relative_error(out, expected) < SUM_ERROR[dtype]


@pytest.mark.parametrize("scaled", [False, True])
def test_update(backend, block, scaled):
    (rank, length), device = block.shape, block.device
    cuts = [0, 0, length // 7, length // 3, length // 2, length]
    types = [torch.float32, torch.float16, torch.bfloat16, F64, arithmetic_dtype(block.dtype)]
    spans = list(zip(cuts, cuts[1:], strict=False))
    targets = [torch.randn(b - a).to(device, t) for (a, b), t in zip(spans, types, strict=True)]
    targets[-1].fill_(torch.nan)
    rates = torch.tensor([[1, 1], [1, -2], [0.9, 0.5], [1, 3], [0, 2]], dtype=F64, device=device)
    coefficients = torch.randn(rank + 1, dtype=F64).to(device)
    vector, scale = torch.randn(2, length).to(device, arithmetic_dtype(block.dtype))
    step = coefficients[:-1] @ block.double() + coefficients[-1] * vector.double()
    step = step * scale if scaled else step
    expected = [
        keep * target.double().nan_to_num() + rate * step[a:b]
        for target, (keep, rate), (a, b) in zip(targets, rates, spans, strict=True)
    ]
    backend.kernels.update(
        targets, rates, block, coefficients, vector, scale if scaled else None, None
    )
    for target, wanted in zip(targets, expected, strict=True):
        tolerance = max(torch.finfo(target.dtype).eps, SUM_ERROR[block.dtype])
        assert (target - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize("enabled", [False, True])
def test_update_obeys_its_flag_and_needs_no_rows(backend, enabled):
    device = backend.device
    target, vector = torch.ones(9, device=device), torch.arange(9.0, device=device)
    ones = torch.ones(1, 2, dtype=F64, device=device)
    flag = torch.tensor(enabled, device=device)
    backend.kernels.update([target], ones, vector[None][:0], ones[0, :1], vector, None, flag)
    assert torch.equal(target, 1 + vector * enabled)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_targets_round_to_nearest_even(backend, half):
    every = torch.arange(-(2**15), 2**15, 7 if backend.interpreted else 1).short().view(half)
    exact = every[every.isfinite() & (every.float().abs() > 1e-30)]
    upper = (exact.view(torch.int16) + 1).view(half).float().clamp(-3e38, 3e38)
    ties = exact.float() / 2 + upper / 2
    values = torch.cat([ties, ties * 1.0001, ties * 0.9999]).to(backend.device)
    one = torch.ones(1, dtype=F64, device=backend.device)
    target = torch.empty_like(values, dtype=half)
    for rates in ([[0.0, 1.0]], [[1.0, 0.0]]):
        rates = torch.tensor(rates, dtype=F64, device=backend.device)
        backend.kernels.update([target], rates, values[None][:0], one, values, None, None)
        assert torch.equal(target, values.to(half))
