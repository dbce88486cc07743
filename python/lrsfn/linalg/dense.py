"""An operator as a matrix, for problems small enough to factor."""

import torch
from torch import Tensor

from lrsfn.curvature import Operator

# Forming H takes d products and factoring it d³ operations: about ten seconds a step on one core.
MAX_DENSE_SIZE = 5000


def dense_matrix(operator: Operator) -> Tensor:
    """Costs one product per row."""
    rows = torch.eye(operator.size, dtype=operator.dtype, device=operator.device)
    operator.multiply(rows, rows)
    return rows


def eigh_by_magnitude(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues by falling magnitude and eigenvectors as rows, at any size."""
    values, vectors = torch.linalg.eigh(matrix)
    order = values.abs().argsort(descending=True)
    return values[order], vectors.T[order]
