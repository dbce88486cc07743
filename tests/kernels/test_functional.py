import subprocess
import sys
import warnings

import pytest
import torch

from lrsfn_kernels import active_backend, eigh, orthonormalize, woodbury_apply
from lrsfn_kernels.blocks import empty_block
from lrsfn_kernels.dispatch import get_backend
from tests.awkward import misaligned
from tests.matrices import F64, orthonormal_rows, relative_error, symmetric_with


@pytest.mark.parametrize(
    ("dtype", "error"), [(F64, 1e-13), (torch.float32, 1e-6), (torch.bfloat16, 1e-2)]
)
def test_woodbury_apply_solves_the_damped_system(backend, dtype, error):
    basis, gradient = orthonormal_rows(4, 90), torch.randn(90, dtype=F64)
    values = torch.tensor([5, -3, 0.5, 0], dtype=F64)
    matrix = basis.T @ (values.abs()[:, None] * basis) + 0.1 * torch.eye(90, dtype=F64)
    arguments = (t.to(backend.device, dtype) for t in (basis, values, gradient))
    direction = woodbury_apply(*arguments, 0.1, backend=backend.kernels.name)
    assert direction.dtype == dtype
    assert relative_error(direction, -torch.linalg.solve(matrix, gradient)) < error


def test_eigh_gives_columns_by_magnitude_in_the_input_dtype():
    matrix = symmetric_with([1, -3, 2]).float()
    values, vectors = eigh(matrix)
    torch.testing.assert_close(values, torch.tensor([-3.0, 2, 1]))
    torch.testing.assert_close(matrix @ vectors, vectors * values)


def test_orthonormalize_overwrites_a_transposed_view():
    columns = torch.randn(50, 4)
    orthonormalize(columns.T)
    torch.testing.assert_close(columns.T @ columns, torch.eye(4))


@pytest.mark.parametrize("dtype", [F64, torch.float32, torch.bfloat16])
def test_misaligned_tensors_give_the_same_bits(dtype):
    block, small = torch.randn(4, 90).to(dtype), symmetric_with([1, -3, 2, 5]).to(dtype)
    shifted = misaligned(block)
    assert orthonormalize(shifted) is shifted
    assert torch.equal(shifted, orthonormalize(block))
    assert all(map(torch.equal, eigh(misaligned(small)), eigh(small)))
    arguments = block, small[0], torch.randn(90).to(dtype)
    found = woodbury_apply(*map(misaligned, arguments), 0.1)
    assert torch.equal(found, woodbury_apply(*arguments, 0.1))


ONES = torch.ones(2, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: orthonormalize([[1.0]]), "dense torch.Tensor"),
        (lambda: orthonormalize(ONES.long()), "dtype torch.int64"),
        (lambda: orthonormalize(ONES[0]), "must be 2-D"),
        (lambda: orthonormalize(torch.ones(513, 2)), "limit is 512"),
        (lambda: orthonormalize(ONES.clone().requires_grad_()), "detach"),
        (lambda: orthonormalize(ONES * torch.inf), "finite"),
        (lambda: orthonormalize(ONES.double() * torch.nan), "finite"),
        (lambda: orthonormalize(ONES, backend="gpu"), "choose one of"),
        (lambda: eigh(ONES), "square"),
        (lambda: eigh(torch.full((2, 2), torch.nan)), "finite"),
        (lambda: woodbury_apply(ONES, ONES[0], ONES[0], 1), "needs 2"),
        (lambda: woodbury_apply(ONES, ONES[:, 0], ONES[0].double(), 1), "convert one"),
        (lambda: woodbury_apply(ONES, ONES[:, 0], ONES[0].to("meta"), 1), "move it"),
        (lambda: woodbury_apply(ONES, ONES[:, 0], ONES[0], 0), "positive"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_block_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match="lower the rank"):
        empty_block(512, 10**11, torch.float32, torch.device("cpu"))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_batch_size_finders_know_a_block_that_cannot_fit(device, monkeypatch):
    accelerate = pytest.importorskip("accelerate.utils.memory")
    lightning = pytest.importorskip("lightning.pytorch.utilities.memory")

    def exhausted(*shape, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "empty", exhausted)
    with pytest.raises(torch.OutOfMemoryError, match="lower the rank") as caught:
        empty_block(512, 10**11, torch.float32, torch.device(device))
    assert isinstance(caught.value, MemoryError)
    assert accelerate.should_reduce_batch_size(caught.value)
    assert lightning.is_oom_error(caught.value)


def test_other_devices_get_the_twin():
    assert active_backend(torch.empty(1, device="meta")) == "torch"


def test_without_the_extension_auto_warns_once_and_a_named_backend_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "lrsfn_kernels.backends.cpp_backend", None)
    get_backend.cache_clear()
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert active_backend(ONES) == active_backend(ONES) == "torch"
        assert ["reinstall" in str(warning.message) for warning in caught] == [True]
        with pytest.raises(RuntimeError, match="reinstall"):
            orthonormalize(ONES.clone(), backend="cpp")
    finally:
        get_backend.cache_clear()


def test_triton_is_not_imported_for_cpu_work():
    code = (
        "import sys, torch, lrsfn, lrsfn_kernels; lrsfn_kernels.eigh(torch.eye(2));"
        "sys.exit('lrsfn_kernels.backends.triton_backend' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
