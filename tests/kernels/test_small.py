"""The r × r kernels, on every backend."""

import pytest
import torch

from tests.matrices import F64, block_with, relative_error, symmetric_with

SPECTRA = {
    "random": lambda n: torch.randn(n, dtype=F64),
    "graded": lambda n: torch.logspace(0, -18, n, dtype=F64) * (-1) ** torch.arange(n),
    "clustered": lambda n: 1 + 1e-13 * torch.randn(n, dtype=F64),
    "opposite": lambda n: (-1.0) ** torch.arange(n),
    "deficient": lambda n: torch.randn(n, dtype=F64) * (torch.arange(n) < n / 3),
    "zero": torch.zeros,
}


def check_eigh(backend, matrix, scale=1.0):
    size = len(matrix)
    poisoned = (matrix * scale).tril() + torch.full_like(matrix, torch.nan).triu(1)
    values, rows = (t.cpu() for t in backend.kernels.eigh(poisoned.to(backend.device)))
    assert (values.abs().diff() <= 0).all()
    assert (rows @ rows.T - torch.eye(size)).abs().max() < 1e-13
    assert (rows.T @ (values[:, None] / scale * rows) - matrix).norm() <= 1e-13 * matrix.norm()


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("size", [1, 2, 13, 129])
def test_eigh(backend, spectrum, size):
    check_eigh(backend, symmetric_with(SPECTRA[spectrum](size)))


@pytest.mark.parametrize("size", [40, 64, 512])
def test_eigh_at_the_limits_of_size(backend, size):
    check_eigh(backend, symmetric_with(SPECTRA["random"](size)))


@pytest.mark.parametrize("scale", [1e-290, 1e290])
def test_eigh_at_the_limits_of_scale(backend, scale):
    check_eigh(backend, symmetric_with(SPECTRA["random"](6)), scale)


def test_eigh_of_structured_matrices(backend):
    grades = torch.logspace(0, -140, 8, dtype=F64)
    dense = symmetric_with(SPECTRA["random"](8))
    path = torch.ones(7, dtype=F64).diag(1) + torch.ones(7, dtype=F64).diag(-1)
    graded = dense * grades * grades[:, None]
    for matrix in (graded, graded.flip(0, 1), path, grades.flip(0).diag(), torch.ones_like(dense)):
        check_eigh(backend, matrix)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_input_shows_in_the_result(backend, poison):
    good = torch.eye(5, dtype=F64, device=backend.device)
    bad = good.clone()
    bad[3, 1] = bad[1, 3] = poison
    rule = good[0, :3].contiguous()
    assert backend.kernels.eigh(bad)[0].isnan().all()
    assert backend.kernels.whiten(bad, 1e-14, -1).isnan().all()
    assert backend.kernels.spectrum(bad, good, rule, False).eigenvalues.isnan().all()
    assert backend.kernels.spectrum(good, bad, rule, False).eigenvalues.isnan().all()


@pytest.mark.parametrize(("size", "rank"), [(1, 1), (9, 9), (9, 4), (9, 0), (70, 33)])
def test_whiten(backend, size, rank):
    block = block_with(torch.logspace(0, -3, rank), size, 100)
    gram = block @ block.T
    whitener = backend.kernels.whiten(gram.to(backend.device), 1e-14, 1e-12).cpu()
    expected = (torch.arange(size) < rank).diag().double()
    assert (whitener @ gram @ whitener.T - expected).abs().max() < 1e-8
    assert not whitener[rank:].any()


@pytest.mark.parametrize("rule", [(0.1, 0, 0), (0, 2, 0), (1e-9, 0, 0.5)])
@pytest.mark.parametrize(("rank", "kept", "size"), [(6, 6, 20), (6, 4, 20), (6, 6, 6)])
def test_spectrum_inverts_the_damped_absolute_hessian(backend, rule, rank, kept, size):
    basis = block_with(torch.linspace(0.5, 1, kept), rank, size)
    hessian = symmetric_with(torch.randn(size))
    rule = torch.tensor(rule, dtype=F64) + torch.tensor([1e-3, 0, 0])
    inputs = (basis @ basis.T, (basis @ hessian @ basis.T).tril(), rule)
    found = backend.kernels.spectrum(*(t.to(backend.device) for t in inputs), rank == size)
    values, rotation, core, damping, complement = (t.cpu() for t in found)

    span = torch.linalg.svd(basis).Vh[:kept]
    wanted, vectors = torch.linalg.eigh(span @ hessian @ span.T)
    vectors, sizes = span.T @ vectors, torch.cat([wanted.abs(), torch.zeros(rank - kept)])
    assert damping == pytest.approx(max(rule[0], rule[1] * sizes.min(), rule[2] * sizes.max()))
    assert relative_error(values[:kept].sort().values, wanted) < 1e-12
    identity, rows = torch.eye(size, dtype=F64), rotation @ basis
    assert relative_error(rows @ hessian @ rows.T, values.diag()) < 1e-12
    damped = (vectors * wanted.abs()) @ vectors.T + damping * identity
    assert relative_error(complement * identity + basis.T @ core @ basis, damped.inverse()) < 1e-11
