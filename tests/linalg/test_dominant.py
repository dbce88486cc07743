"""By default, `randomized_eigh` is right to 1%, or to the rounding of the largest eigenvalue."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lrsfn
from lrsfn.curvature import Coordinates, Operator
from lrsfn.diagnostics import signed_spectrum
from lrsfn.linalg import block_lanczos
from tests.matrices import F64

INDEX = torch.arange(2000, dtype=F64)
TAIL = (-1) ** INDEX / (1 + INDEX) ** 0.1


def before_tail(*values):
    return torch.cat([torch.tensor(values, dtype=F64), TAIL])


SPECTRA = {
    "flat": TAIL,
    "even": 1 - INDEX / 2000,
    "steep": 0.5**INDEX,
    "identity": torch.ones(2000, dtype=F64),
    "repeated": before_tail(*[3.0] * 30),
    "repeated in steps": before_tail(*[9.0] * 7, *[-4.0] * 13, *[2.0] * 6),
    "clustered": before_tail(*(5 + 1e-6 * INDEX[:25]).tolist()),
    "clustered far above": before_tail(*(1000 + INDEX[:9] / 10).tolist()),
    "opposite pairs": torch.cat([TAIL.abs(), -TAIL.abs()]),
    "a spike over the identity": torch.cat([torch.tensor([1.03]), torch.ones(20000)]).double(),
    "a spike over its opposite": torch.cat([torch.tensor([-1.03]), torch.ones(20000)]).double(),
}


class Diagonal(Operator):
    """Probes are random, so this is as hard as any matrix with the same spectrum."""

    def __init__(self, values):
        super().__init__(Coordinates(len(values)), values.dtype, values.device)
        self.values, self.products = values, 0

    def multiply(self, rows, out):
        self.products += len(rows)
        torch.mul(rows, self.values, out=out)


def assert_dominant(spectrum, rank, **options):
    operator = Diagonal(spectrum)
    pairs = lrsfn.randomized_eigh(operator, rank, **options)
    values, vectors, spectrum = pairs.eigenvalues.double(), pairs.eigenvectors, spectrum.double()
    expected = spectrum.abs().sort(descending=True).values[:rank]
    eps = torch.finfo(vectors.dtype).eps
    allowed = 0.01 * expected + 30 * eps * expected[0]
    assert ((values.abs() - expected).abs() <= allowed).all()
    # Small residuals make the signs right too.
    assert (((spectrum[:, None] - values) * vectors).norm(dim=0) <= allowed).all()
    assert (vectors.double().T @ vectors.double() - torch.eye(rank)).abs().max() < len(
        spectrum
    ) ** 0.5 * 3 * eps
    assert pairs.hessian_products == operator.products


@pytest.mark.parametrize("dtype", [F64, torch.float32])
@pytest.mark.parametrize("rank", [1, 8, 28])
@pytest.mark.parametrize("name", SPECTRA)
def test_hard_spectra(name, rank, dtype):
    assert_dominant(SPECTRA[name].to(dtype), rank)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_any_scale(scale):
    assert_dominant((scale * TAIL).float(), 3)


def test_a_tolerance_finds_every_copy_too():
    assert_dominant(SPECTRA["repeated"], 20, tolerance=1e-4)


@pytest.mark.parametrize("size", [600, 1400])
def test_the_largest_rank(size):
    assert_dominant(((-1) ** INDEX / (1 + INDEX))[:size].float(), 512)


def test_a_basis_that_saves_memory(monkeypatch):
    monkeypatch.setattr(block_lanczos, "_ROOMY_BASIS", 0)
    assert_dominant(TAIL.float(), 20)


def classifier():
    model = nn.Sequential(
        nn.Linear(20, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 5)
    )
    x, y = torch.randn(64, 20), torch.randint(5, (64,))

    def closure():
        return F.cross_entropy(model(x), y)

    hessian = lrsfn.HessianOperator(closure, model.parameters())
    values = torch.linalg.eigvalsh(hessian @ torch.eye(hessian.shape[0]))
    return closure, list(model.parameters()), values[values.abs().argsort(descending=True)]


def test_an_untrained_classifier():
    closure, params, expected = classifier()
    for seed in range(5):
        found = lrsfn.randomized_eigh(lrsfn.HessianOperator(closure, params), 1, seed=seed)
        torch.testing.assert_close(found.eigenvalues, expected[:1], rtol=0.01, atol=0)
    found = signed_spectrum(closure, params, 10).eigenvalues
    torch.testing.assert_close(found, expected[:10], rtol=0.01, atol=0)


@pytest.mark.parametrize("wrap", [torch.autocast("cpu"), lrsfn.finite_differences])
def test_inexact_products_do_not_prolong_the_search(wrap):
    closure, params, expected = classifier()
    found = lrsfn.randomized_eigh(lrsfn.HessianOperator(wrap(closure), params), 4)
    torch.testing.assert_close(found.eigenvalues, expected[:4], rtol=0.01, atol=0)
    assert found.hessian_products < 200
