"""A dense Hessian from plain autograd, and the comparison of every operator method with it."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lrsfn.curvature import Layout, evaluate
from lrsfn_kernels.blocks import empty_block
from lrsfn_kernels.dispatch import get_backend


class Products:
    """`rows @ Products(...)` is rows H, one autograd call per row."""

    def __init__(self, closure, params):
        self.params, self.live = params, [p for p in params if p.requires_grad]
        with sdpa_kernel(SDPBackend.MATH):
            self.gradient = self._flat_gradient(closure(), create_graph=True)

    def _flat_gradient(self, *value, **options):
        found = torch.autograd.grad(value[0], self.live, *value[1:], allow_unused=True, **options)
        found = {p: slope for p, slope in zip(self.live, found, strict=True) if slope is not None}
        return torch.cat([found.get(p, torch.zeros_like(p)).reshape(-1) for p in self.params])

    def __rmatmul__(self, rows):
        if not self.gradient.requires_grad:
            return torch.zeros_like(rows)
        return torch.stack([self._flat_gradient(self.gradient, v, retain_graph=True) for v in rows])


def dense_hessian(closure, params):
    return torch.eye(sum(p.numel() for p in params)) @ Products(closure, params)


def hessian_of(closure, params, compact=True):
    hessian = evaluate(closure, Layout(params), curvature=True).hessian
    hessian.expect(80 if compact else 1, compact)
    return hessian


def assert_close(found, expected, tolerance):
    assert (found.double() - expected).norm() <= tolerance * expected.norm()


def assert_matches(operator, hessian, tolerance=1e-11, rank=5):
    """Products apart, in place and one at a time, the compression, and the coordinates."""
    coordinates, device = operator.coordinates, operator.device
    generator = torch.Generator().manual_seed(0)
    flat = torch.randn(rank, operator.dimension, generator=generator).to(device, operator.dtype)
    expected = flat.double() @ hessian
    block = empty_block(rank, operator.size, operator.dtype, device)
    block.copy_(coordinates.restrict(flat))
    original = block.clone()
    assert_close(coordinates.restrict(coordinates.lift(block)), original.double(), tolerance)

    compressed = operator.compress(block, get_backend("auto", device))
    assert_close(compressed.tril(), (expected @ flat.double().T).tril(), 10 * tolerance)
    products = torch.full_like(original, torch.nan)
    operator.multiply(block, products)
    assert torch.equal(block, original)
    assert_close(coordinates.lift(products), expected, tolerance)
    operator.multiply(block[:1], block[:1])
    operator.multiply(block[1:], block[1:])
    assert_close(coordinates.lift(block), expected, tolerance)


def kinds(operator):
    return [path.kind for path in operator.paths]
