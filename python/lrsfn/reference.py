"""The method, literal and slow, to check everything else against. It imports nothing of lrsfn.

Matrices follow the paper: vectors are columns. Results have the dtype of the inputs.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Loss = Callable[[Tensor], Tensor]  # of one flat vector of weights


def probes(size: int, rank: int, seed: int, draw: int = 0) -> Tensor:
    """Ω, (size, rank) in float64: the probes of the `draw`-th sketch under `seed`."""
    word = 2**32

    def mix(x: int, salt: int = 0) -> int:
        x = ((x ^ (x >> 16)) * 0x21F0AAAD % word) ^ salt
        x = (x ^ (x >> 15)) * 0x735A2D97 % word
        return x ^ (x >> 15)

    columns = []
    for j in range(rank):
        offset, salt = mix(j + 0x1B873593), mix(j + 0x3C6EF372)
        for part in (seed, seed >> 32, draw, draw >> 32):
            offset = mix(offset ^ (part % word), salt)
            salt = mix(salt, offset)
        bits = (mix((i + offset) % word, salt ^ (i >> 32)) for i in range(size))
        columns.append([((b >> 8) | 1) / 2**23 - 1 for b in bits])
    return torch.tensor(columns, dtype=torch.float64, device="cpu").T


def eigh_by_magnitude(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh((matrix + matrix.T) / 2)
    order = values.abs().argsort(descending=True)
    return values[order], vectors[:, order]


def randomized_eigh(hessian: Tensor, omega: Tensor) -> tuple[Tensor, Tensor]:
    """Λ and U by the double pass: Q = orth(HΩ), QᵀHQ = VΛVᵀ, U = QV."""
    basis = torch.linalg.qr(hessian @ omega).Q
    values, vectors = eigh_by_magnitude(basis.T @ (hessian @ basis))
    return values, basis @ vectors


def woodbury_direction(values: Tensor, vectors: Tensor, gradient: Tensor, damping: float) -> Tensor:
    """p = −(U|Λ|Uᵀ + γI)⁻¹ g = −(g − U diag(|λ| / (|λ| + γ)) Uᵀ g) / γ"""
    shrink = values.abs() / (values.abs() + damping)
    return -(gradient - vectors @ (shrink * (vectors.T @ gradient))) / damping


def saddle_free_direction(hessian: Tensor, gradient: Tensor, damping: float = 0.0) -> Tensor:
    """p = −(|H| + γI)⁻¹ g, with every eigenpair."""
    values, vectors = eigh_by_magnitude(hessian)
    return -vectors @ (vectors.T @ gradient / (values.abs() + damping))


def step(
    loss: Loss,
    weights: Tensor,
    omega: Tensor,
    lr: float,
    damping: float,
    hessian_loss: Loss | None = None,
) -> Tensor:
    """The weights after one step of Low Rank Saddle Free Newton, through a dense Hessian."""
    gradient = torch.autograd.functional.jacobian(loss, weights)
    hessian = torch.autograd.functional.hessian(hessian_loss or loss, weights)
    values, vectors = randomized_eigh(hessian, omega.to(weights))
    return weights + lr * woodbury_direction(values, vectors, gradient, damping)
