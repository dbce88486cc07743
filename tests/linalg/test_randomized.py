import pytest
import torch

import lrsfn
from lrsfn import validate
from lrsfn_kernels.backends.cpp_backend import CppBackend
from tests.matrices import F64, relative_error, symmetric_with

INDEX = torch.arange(120, dtype=F64)
SIGNS = (-1) ** INDEX


def rebuilt(pairs):
    values, vectors = pairs
    return (vectors * values) @ vectors.T


@pytest.mark.parametrize("passes", [None, 0])
@pytest.mark.parametrize("size", [3, 12, 80])
def test_a_low_rank_matrix_is_recovered_and_the_vectors_stay_orthonormal(size, passes):
    matrix = symmetric_with([-4, 2, 1], size)
    pairs = lrsfn.randomized_eigh(matrix, 6, power_iterations=passes)
    rank = min(6, size)
    torch.testing.assert_close(
        pairs.eigenvalues, torch.tensor([-4, 2, 1, 0, 0, 0], dtype=F64)[:rank]
    )
    torch.testing.assert_close(
        pairs.eigenvectors.T @ pairs.eigenvectors, torch.eye(rank, dtype=F64)
    )
    assert relative_error(rebuilt(pairs), matrix) < 1e-13


@pytest.mark.parametrize("passes", [None, 0])
def test_the_zero_matrix(passes):
    values, vectors = lrsfn.randomized_eigh(torch.zeros(90, 90), 5, power_iterations=passes)
    assert not values.any()
    torch.testing.assert_close(vectors.T @ vectors, torch.eye(5))


@pytest.mark.parametrize("values", [0.7**INDEX, (1 + INDEX) ** -2, (1 + INDEX) ** -1])
@pytest.mark.parametrize("rank", [5, 15, 40])
def test_the_error_follows_the_trailing_eigenvalues(values, rank):
    """Equations 12 and 13 of the paper, with one pair of constants for every spectrum."""
    matrix = symmetric_with(values * SIGNS)
    errors = torch.stack(
        [
            matrix - rebuilt(lrsfn.randomized_eigh(matrix, rank, power_iterations=0, seed=s))
            for s in range(8)
        ]
    )
    assert 0.999 * values[rank] <= torch.linalg.matrix_norm(errors, 2).mean() <= 3 * values[rank]
    assert torch.linalg.matrix_norm(errors).mean() <= values[rank:].sum()


def test_oversampling_and_power_iterations_shrink_the_reported_residuals():
    matrix, worst = symmetric_with(SIGNS / (1 + INDEX)), []
    for extra, powers in [(0, 0), (15, 0), (15, 3)]:
        found = lrsfn.randomized_eigh(
            matrix, 5, oversampling=extra, power_iterations=powers, residuals=True
        )
        values, vectors = found
        torch.testing.assert_close(
            found.residual_norms, (matrix @ vectors - vectors * values).norm(dim=0)
        )
        assert found.hessian_products == (powers + 2) * (5 + extra) + 5
        worst.append(found.residual_norms.norm())
    assert worst[0] > worst[1] > 20 * worst[2]


def test_a_networks_hessian():
    model = torch.nn.Sequential(
        torch.nn.Linear(20, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1)
    ).double()
    x = torch.randn(2, 20, dtype=F64)
    hessian = lrsfn.HessianOperator(lambda: model(x).square().mean(), model.parameters())
    dense = hessian @ torch.eye(hessian.shape[0], dtype=F64)
    for rank in (60, 150):
        pairs = lrsfn.randomized_eigh(hessian, rank)
        assert pairs.eigenvectors.shape == (len(dense), rank)
        assert relative_error(rebuilt(pairs), dense) < 1e-10


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        (torch.eye(3), {"rank": 0}, "rank=0"),
        (torch.eye(600), {"rank": 513}, "to 512"),
        (torch.eye(3), {"rank": 1, "oversampling": -1}, "oversampling"),
        (torch.ones(3, 3).tril(), {"rank": 1}, "not symmetric"),
        (torch.ones(3, 4), {"rank": 1}, "square"),
        (torch.eye(30) * torch.inf, {"rank": 1}, "not finite"),
        ([[1.0]], {"rank": 1}, "HessianOperator or a tensor"),
    ],
)
def test_bad_input_is_named(matrix, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lrsfn.randomized_eigh(matrix, **options)


def test_validate_passes_and_notices_an_inaccurate_kernel(monkeypatch, capsys):
    arguments = ["--backend", "cpp", "--seeds", "5"]
    assert validate.main(arguments) == 0
    project = CppBackend.project
    monkeypatch.setattr(CppBackend, "project", lambda *args: project(*args) * (1 + 1e-4))
    assert validate.main(arguments) == 1
    assert "FAILED" in capsys.readouterr().out
