import pytest
import torch

import lrsfn
from tests.matrices import F64, symmetric_with

INDEX = torch.arange(300, dtype=F64)
SPECTRA = {
    "slow and indefinite": (-1) ** INDEX / (1 + INDEX) ** 0.2,
    "so flat that it restarts": 2 - INDEX / 3000,
    "steep": 0.1**INDEX,
    "low rank": torch.tensor([-4.0, 2, 1], dtype=F64),
    "repeated": torch.tensor([3.0] * 4 + [2.0] * 4 + [1.0] * 100, dtype=F64),
    "zero": torch.zeros(1, dtype=F64),
}


@pytest.mark.parametrize("dtype, tolerance", [(F64, 1e-9), (torch.float32, 1e-4)])
@pytest.mark.parametrize("name", SPECTRA)
def test_the_tolerance_is_met(name, dtype, tolerance):
    matrix = symmetric_with(SPECTRA[name].tolist(), 300)
    pairs = lrsfn.randomized_eigh(matrix.to(dtype), 6, tolerance=tolerance)
    values, vectors = (tensor.double() for tensor in pairs)
    expected = torch.nn.functional.pad(SPECTRA[name], (0, 6))[:6]
    rounding = 30 * torch.finfo(dtype).eps
    allowed = tolerance * expected.abs() + rounding * expected[0].abs()
    assert ((values - expected).abs() <= allowed).all()
    assert ((matrix @ vectors - vectors * values).norm(dim=0) <= allowed).all()
    assert (vectors.T @ vectors - torch.eye(6)).abs().max() < rounding


def test_a_small_matrix_is_decomposed_whole():
    pairs = lrsfn.randomized_eigh(symmetric_with([3, -2, 1], 20), 2, tolerance=0.5)
    torch.testing.assert_close(pairs.eigenvalues, torch.tensor([3, -2], dtype=F64))
    assert pairs.hessian_products == 20


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="tolerance=0"):
        lrsfn.randomized_eigh(torch.eye(300), 2, tolerance=0)
    with pytest.raises(ValueError, match="not finite"):
        lrsfn.randomized_eigh(torch.eye(300) * torch.nan, 2, tolerance=0.1)
