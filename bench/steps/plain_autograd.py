"""The peers' side of a step: one graph per sketch, and products in a loop or under vmap."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.peers import Peer, Product, add_to_parameters, woodbury_direction
from bench.steps.workloads import Workload


def products(workload: Workload, chunk: int) -> Product:
    """`chunk` rows go under each vmap; 1 is a plain loop."""
    params = workload.params
    with sdpa_kernel(SDPBackend.MATH):
        slopes = torch.autograd.grad(workload.hessian_loss(), params, create_graph=True)
    sizes = [param.numel() for param in params]

    def pieces(row: Tensor) -> list[Tensor]:
        weights = [part.view_as(p) for part, p in zip(row.split(sizes), params, strict=True)]
        found = torch.autograd.grad(slopes, params, weights, retain_graph=True)
        return [part.reshape(-1) for part in found]

    def multiply(rows: Tensor, out: Tensor) -> Tensor:
        for source, target in zip(rows.split(chunk), out.split(chunk), strict=True):
            if chunk == 1:
                torch.cat(pieces(source[0]), out=target[0])
            else:
                torch.cat(torch.func.vmap(pieces)(source), 1, out=target)
        return out

    return multiply


def gradient(workload: Workload) -> Tensor:
    slopes = torch.autograd.grad(workload.loss(), workload.params)
    return torch.cat([slope.reshape(-1) for slope in slopes])


def step(
    workload: Workload, peer: Peer, chunk: int, blocks: Tensor, rate: float, damping: float
) -> Tensor:
    """One step in the two `blocks`. Returns the eigenvalues."""
    slope, multiply = gradient(workload), products(workload, chunk)
    basis = peer.basis(multiply, *blocks)
    values, direction = woodbury_direction(basis, multiply(basis, blocks[0]), slope, damping)
    add_to_parameters(workload.params, direction, rate)
    return values
