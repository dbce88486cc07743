"""What is timed: each kernel and the whole chain, as lrsfn and as each peer would run it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import lrsfn_kernels
from bench.peers import PEERS, Peer, add_to_parameters, woodbury_direction
from lrsfn.curvature import Coordinates, Operator
from lrsfn.linalg.preconditioner import Preconditioner
from lrsfn_kernels.blocks import empty_block, probe_key, small_tensor
from lrsfn_kernels.dispatch import get_backend

DAMPING, RATE = 1e-3, 1e-9
PARAMETER_TENSORS = 16


class Case(NamedTuple):
    run: Callable[[], object]
    reset: Callable[[], object] | None = None  # before each run, untimed


class Passes(NamedTuple):
    """The least traffic that a kernel needs, in blocks."""

    read: int = 0
    write: int = 0
    rewrite: int = 0


class SecondPassOnly(Operator):
    """Leaves the probes as they are. The second pass must fill a buffer, so it scales by a vector.

    The `scaling` case times that multiplication, which is the only Hessian product in the chain.
    """

    def __init__(self, diagonal: Tensor) -> None:
        super().__init__(Coordinates(len(diagonal)), diagonal.dtype, diagonal.device)
        self.diagonal = diagonal

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        if out is not rows:
            torch.mul(rows, self.diagonal, out=out)


class Workspace:
    """The buffers of one float32 shape. Each kernel's method maps its contenders to cases."""

    def __init__(self, rank: int, length: int, device: torch.device) -> None:
        self.rank, self.length, self.device = rank, length, device
        self.backend, self.key = get_backend("auto", device), probe_key(0, 0, device)
        # One storage serves as lrsfn's padded block and as the peers' contiguous one.
        self.block = empty_block(rank, length, torch.float32, device)
        self.dense = self.block.as_strided((rank, length), (length, 1))
        self.spare = torch.zeros(rank, length, device=device)
        self.gradient, self.diagonal = torch.randn(2, length, device=device)
        self.params = [piece.clone() for piece in self.gradient.chunk(PARAMETER_TENSORS)]
        self.rates = small_tensor([[1.0, RATE]] * len(self.params), device)
        self.ones = torch.ones(rank, dtype=torch.float64, device=device)

    def refill(self) -> None:
        for rows in (self.block, self.dense):
            self.backend.fill_probes(rows, self.key, 0)

    def _orthogonal(self) -> Tensor:
        return torch.linalg.qr(torch.randn(self.rank, self.rank).double()).Q.contiguous()

    def floors(self) -> dict[str, Case]:
        flat = self.dense.view(-1)
        halves = flat[: len(flat) // 2], flat[-(len(flat) // 2) :]
        return {
            "read": Case(flat.sum),
            "read by dot": Case(lambda: torch.dot(*halves)),
            "write": Case(lambda: flat.fill_(1.0)),
            "rewrite": Case(flat.neg_),
            "scaling": Case(lambda: torch.mul(self.dense, self.diagonal, out=self.spare)),
        }

    def probes(self) -> dict[str, Case]:
        return {"lrsfn": Case(lambda: self.backend.fill_probes(self.block, self.key, 0))} | {
            name: Case(functools.partial(peer.fill_probes, self.dense))
            for name, peer in PEERS.items()
        }

    def gram(self) -> dict[str, Case]:
        wide = self.backend.has_fast_float64(self.device)
        return {
            "lrsfn": Case(lambda: self.backend.gram(self.block, self.ones, wide)),
            "stock": Case(lambda: self.dense @ self.dense.T),
        }

    def transform(self) -> dict[str, Case]:
        matrix = self._orthogonal().to(self.device)
        narrow = matrix.float()
        return {
            "lrsfn": Case(lambda: self.backend.transform(self.block, matrix, self.ones)),
            "stock": Case(lambda: torch.mm(narrow, self.dense, out=self.spare) @ self.spare.T),
        }

    def project(self) -> dict[str, Case]:
        return {
            "lrsfn": Case(lambda: self.backend.project(self.block, self.gradient[None])),
            "stock": Case(lambda: self.dense @ self.gradient),
        }

    def update(self) -> dict[str, Case]:
        coefficients = torch.randn(self.rank + 1, dtype=torch.float64, device=self.device)
        arguments = self.params, self.rates, self.block, coefficients, self.gradient, None, None
        weights = coefficients[:-1].float()

        def stock() -> None:
            add_to_parameters(self.params, torch.addmv(self.gradient, self.dense.T, weights), RATE)

        return {"lrsfn": Case(lambda: self.backend.update(*arguments)), "stock": Case(stock)}

    def orthonormalize(self) -> dict[str, Case]:
        """On the sample of a Hessian whose k-th eigenvalue is 1/k."""
        spectrum = 1 / torch.arange(1.0, self.length + 1, device=self.device)

        def case(run: Callable[[Tensor], object], rows: Tensor) -> Case:
            def reset() -> None:
                self.backend.fill_probes(rows, self.key, 0)
                rows.mul_(spectrum)

            return Case(lambda: run(rows), reset)

        return {"lrsfn": case(lrsfn_kernels.orthonormalize, self.block)} | {
            name: case(lambda rows, peer=peer: peer.orthonormalize(rows, self.spare), self.dense)
            for name, peer in PEERS.items()
        }

    def woodbury_apply(self) -> dict[str, Case]:
        values = torch.randn(self.rank, device=self.device)

        def ours() -> Tensor:
            return lrsfn_kernels.woodbury_apply(self.block, values, self.gradient, DAMPING)

        def stock() -> Tensor:
            shrunk = self.dense @ self.gradient * values.abs() / (values.abs() + DAMPING)
            return (shrunk @ self.dense - self.gradient) / DAMPING

        return {"lrsfn": Case(ours), "stock": Case(stock)}

    def eigh(self) -> dict[str, Case]:
        small = torch.randn(self.rank, self.rank, device=self.device)
        return {
            "lrsfn": Case(lambda: lrsfn_kernels.eigh(small)),
            "stock": Case(lambda: torch.linalg.eigh(small)),
        }

    def spectrum(self) -> dict[str, Case]:
        """The peers take their basis to be exact, so they have nothing to whiten."""
        compressed, gram = self._orthogonal().to(self.device), self.ones.diag()
        gram += 1e-7 * (compressed + compressed.T)
        narrow, rule = compressed.float(), small_tensor([DAMPING, 0.0, 0.0], self.device)

        def stock() -> Tensor:
            values, vectors = torch.linalg.eigh(narrow)
            return vectors * (values.abs() / (values.abs() + DAMPING)) @ vectors.T

        return {
            "lrsfn": Case(lambda: self.backend.spectrum(gram, compressed, rule, False)),
            "stock": Case(stock),
        }

    def chain(self) -> dict[str, Case]:
        """Probes, QR, compression, the small eigenproblem, and the update of the weights."""
        operator = SecondPassOnly(self.diagonal)
        preconditioner = Preconditioner(self.backend, 0, self.device)
        rule = small_tensor([DAMPING, 0.0, 0.0], self.device)

        def ours() -> None:
            preconditioner.refresh(operator, self.rank, rule)
            preconditioner.descent(self.gradient).add_to(self.params, self.rates, self.backend)

        def theirs(peer: Peer) -> None:
            basis = peer.orthonormalize(peer.fill_probes(self.dense), self.spare)
            products = torch.mul(basis, self.diagonal, out=self.spare)
            _, direction = woodbury_direction(basis, products, self.gradient, DAMPING)
            add_to_parameters(self.params, direction, RATE)

        return {"lrsfn": Case(ours)} | {
            name: Case(functools.partial(theirs, peer)) for name, peer in PEERS.items()
        }


KERNELS = {
    "probes": Passes(write=1),
    "gram": Passes(read=1),
    "transform": Passes(rewrite=1),
    "project": Passes(read=1),
    "update": Passes(read=1),
    "orthonormalize": Passes(read=1, rewrite=1),
    "woodbury_apply": Passes(read=2),
    "eigh": Passes(),
    "spectrum": Passes(),
    # The reads: a Gram matrix, the basis and its products, the gradient's projection, the update.
    "chain": Passes(read=5, write=1, rewrite=1),
}
