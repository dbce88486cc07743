"""The block algebra in plain PyTorch, as the peers that lrsfn is timed against.

`stock` is the method as its authors write it: Gaussian probes and Householder QR. `tuned` is the
fastest that we know without custom kernels: uniform probes and two rounds of Cholesky QR. Both
work in two (r, d) blocks that the caller allocates once.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# (rows, out) -> out, filled with H times each row.
Product = Callable[[Tensor, Tensor], Tensor]


def householder_qr(block: Tensor, spare: Tensor) -> Tensor:
    return torch.linalg.qr(block.T).Q.T


def cholesky_qr(block: Tensor, spare: Tensor) -> Tensor:
    """Two rounds, through `spare` and back. The shift keeps a singular Gram matrix definite."""
    identity = torch.eye(len(block), dtype=torch.float64, device=block.device)
    for rows, out in ((block, spare), (spare, block)):
        gram = (rows @ rows.T).double()
        lower = torch.linalg.cholesky_ex(gram + 1e-6 * gram.trace() * identity).L
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
        torch.mm(inverse.to(rows.dtype), rows, out=out)
    return block


class Peer(NamedTuple):
    fill_probes: Callable[[Tensor], Tensor]
    # (block, spare) -> orthonormal rows. Both may be overwritten, and `spare` is free afterwards.
    orthonormalize: Callable[[Tensor, Tensor], Tensor]

    def basis(self, product: Product, spare: Tensor, block: Tensor) -> Tensor:
        """Orthonormal rows that span H Ω. `spare` is free afterwards."""
        return self.orthonormalize(product(self.fill_probes(spare), block), spare)


STOCK = Peer(Tensor.normal_, householder_qr)
TUNED = Peer(lambda block: block.uniform_(-1, 1), cholesky_qr)
PEERS = {"stock": STOCK, "tuned": TUNED}
stock_basis, tuned_basis = STOCK.basis, TUNED.basis


def woodbury_direction(
    basis: Tensor, products: Tensor, gradient: Tensor, damping: float
) -> tuple[Tensor, Tensor]:
    """The eigenvalues, and −(U|Λ|Uᵀ + γI)⁻¹ gradient, where `products` is H times `basis`."""
    values, vectors = torch.linalg.eigh(basis @ products.T)
    size = values.abs()
    weights = vectors @ (size / (size + damping) * (basis @ gradient @ vectors))
    return values, torch.addmv(gradient, basis.T, weights, beta=-1 / damping, alpha=1 / damping)


@torch.no_grad()
def add_to_parameters(params: Sequence[Tensor], direction: Tensor, rate: float) -> None:
    pieces = direction.split([param.numel() for param in params])
    shaped = [piece.view_as(param) for piece, param in zip(pieces, params, strict=True)]
    torch._foreach_add_(list(params), shaped, alpha=rate)
