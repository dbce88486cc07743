"""Matrices with a chosen spectrum, and blocks whose surroundings show stray reads and writes."""

import torch

F64 = torch.float64


def orthonormal_rows(rows, length):
    return torch.linalg.qr(torch.randn(length, rows, dtype=F64)).Q.T


def symmetric_with(eigenvalues, size=None):
    values = torch.as_tensor(eigenvalues, dtype=F64)
    vectors = orthonormal_rows(len(values), size or len(values))
    matrix = vectors.T @ (values[:, None] * vectors)
    return (matrix + matrix.T) / 2


def block_with(singular_values, rows, length):
    values = torch.as_tensor(singular_values, dtype=F64)
    left, right = orthonormal_rows(len(values), rows), orthonormal_rows(len(values), length)
    return left.T @ (values[:, None] * right)


def fenced(values, dtype, device):
    """A misaligned, strided copy of a matrix amid NaN, and a check that the NaN is intact."""
    rows, length = values.shape
    whole = torch.full((rows + 2, length + 3), torch.nan, dtype=dtype, device=device)
    inner = whole[1:-1, 1:-2].copy_(values)
    fence = torch.ones_like(whole, dtype=torch.bool)
    fence[1:-1, 1:-2] = False
    return inner, lambda: bool(whole[fence].isnan().all())


def relative_error(actual, expected):
    expected = expected.cpu().double()
    return float((actual.cpu().double() - expected).norm() / expected.norm())
