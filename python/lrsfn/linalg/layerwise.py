"""A low-rank |H| for each weight matrix, shared by all of its rows.

A layer's Hessian is close to a Kronecker product B ⊗ A, where A is the covariance of its inputs.
One stiff input direction is then stiff for every output, and would take a flat basis as many
vectors as there are outputs. The layer's part Y of a product Hω has E[YᵀY] ∝ A², so the right
singular pairs of one or two products estimate A's dominant pairs, already without their signs.
"""

import math
from typing import Any, Self

import torch
from torch import Tensor

from lrsfn.curvature import Layout, Operator
from lrsfn.linalg.sketch import sample_range
from lrsfn_kernels.backends.interface import Backend
from lrsfn_kernels.block_qr import orthonormalize_rows
from lrsfn_kernels.blocks import empty_block, no_autocast, probe_key

PROBES = 2
MEMORY = 0.7  # the weight of the last estimate of A², against 1 for the new products
RESOLUTION = 1e-3  # smaller values, beside the first, are rounding in their float32 squares


class LayerwisePreconditioner:
    """For each matrix, a factor F with I − FᵀF = √γ (V|Λ|Vᵀ + γI)^(−1/2), where γ = |λ_r|."""

    def __init__(self, layout: Layout, backend: Backend, seed: int, narrowest: int = 4) -> None:
        self._layout, self._backend = layout, backend
        widths = [math.prod(p.shape[1:]) if p.numel() else 0 for p in layout.params]
        # The length of the rows of each parameter that gets a factor.
        self.widths = {index: width for index, width in enumerate(widths) if width >= narrowest}
        self._key = probe_key(seed, 0, layout.device)
        self.factors: list[Tensor | None] = [None] * len(layout.params)
        self.roots: list[Tensor | None] = [None] * len(layout.params)  # each |Λ| Vᵀ

    def inherit(self, index: int, old: Self, place: int) -> None:
        """Take over the estimate that `old` holds for the same parameter."""
        if (root := old.roots[place]) is not None and root.shape[1] == self.widths.get(index):
            self.roots[index] = root.to(self._key.device)

    def sample(self, operator: Operator) -> Tensor:
        """Products for `absorb`, from an operator in flat coordinates."""
        products = empty_block(PROBES, operator.size, operator.dtype, operator.device)
        sample_range(operator, products, self._backend, self._key)
        self._key[1] += 1
        return products

    def absorb(self, products: Tensor, rank: int, dtype: torch.dtype) -> None:
        factors, roots = list(self.factors), list(self.roots)
        with no_autocast(products.device):
            pieces = products.split_with_sizes(self._layout.sizes, 1)
            for index, width in self.widths.items():
                if rank > 1:
                    rows = pieces[index].reshape(-1, width)
                    factor, root = self._estimate(rows, roots[index], min(rank, width // 2))
                    factors[index], roots[index] = factor.to(dtype), root.to(dtype)
        self.factors, self.roots = factors, roots

    def solve(self, vector: Tensor) -> Tensor:
        """γ (V|Λ|Vᵀ + γI)⁻¹ on the rows of each matrix: the identity outside V."""
        solved = vector.clone()
        with no_autocast(vector.device):
            pieces = solved.split_with_sizes(self._layout.sizes)
            for index, width in self.widths.items():
                if (factor := self.factors[index]) is not None:
                    rows = pieces[index].view(-1, width)
                    # The factor's rows are orthogonal, so this is (I − FᵀF)².
                    weights = (rows @ factor.T).mul_(factor.square().sum(1) - 2)
                    rows.addmm_(weights, factor)
        return solved

    def _estimate(self, rows: Tensor, root: Tensor | None, rank: int) -> tuple[Tensor, Tensor]:
        """Subspace iteration on the new rows and the old estimate, started from the old."""
        tiny = torch.finfo(rows.dtype).tiny
        rows = rows / rows.abs().max().clamp_min(tiny)
        rows = rows / rows.norm().clamp_min(tiny)
        basis = rows.new_empty(rank, rows.shape[1])
        self._backend.fill_probes(basis, self._key, PROBES)
        if root is not None and len(root) == rank:
            root = root.to(rows.dtype)
            rows = torch.cat((rows, root * MEMORY**0.5))
            # Some noise lets in the directions that the old estimate lacks.
            basis = torch.nn.functional.normalize(root).add_(basis, alpha=rows.shape[1] ** -0.5)
        for _ in range(2):
            basis = basis @ rows.T
            orthonormalize_rows(basis, self._backend)
            basis = basis @ rows
            orthonormalize_rows(basis, self._backend)
        image = (basis @ rows.T).double()
        squares, rotation = self._backend.eigh(image @ image.T)
        sizes, vectors = squares.abs().sqrt()[:, None], rotation @ basis.double()
        # The next estimate starts from these, so rounding must not choose their signs.
        vectors *= vectors.gather(1, vectors.abs().argmax(1, keepdim=True)).sign()
        resolved = sizes > RESOLUTION * sizes[0]
        damping = torch.where(resolved, sizes, 1.0).min()
        shrink = torch.where(resolved, 1 - (damping / (sizes + damping)).sqrt(), 0.0)
        return shrink.sqrt() * vectors, sizes * vectors

    def state_dict(self) -> dict[str, Any]:
        return {"key": self._key, "factors": self.factors, "roots": self.roots}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._key.copy_(state["key"])
        self.factors, self.roots = (
            [None if t is None else t.to(self._key.device, copy=True) for t in state[name]]
            for name in ("factors", "roots")
        )
