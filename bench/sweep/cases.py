"""Each public function and optimizer, beside the same work in plain PyTorch."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import lrsfn
import lrsfn_kernels
from bench.newton import plain
from bench.peers import TUNED, add_to_parameters, woodbury_direction

RANK, BATCH, DAMPING = 8, 16, 3.0
# So small a rate keeps every timing at the same weights.
RATE = 1e-12
MOST_TENSORS, LARGEST_DENSE = 1000, 1000

Run = Callable[[], object]


class Model:
    """A residual tanh network of about `size` weights, in 4 tensors or in 1,000."""

    def __init__(self, size: int, many: bool, dtype: torch.dtype) -> None:
        depth = min(MOST_TENSORS, size) // 2 if many else 2
        width = round(math.sqrt(size / depth + 0.25) - 0.5)
        torch.manual_seed(0)
        self.layers = [nn.Linear(width, width, dtype=dtype) for _ in range(depth)]
        self.params = [p for layer in self.layers for p in layer.parameters()]
        self.size, self.dtype = sum(p.numel() for p in self.params), dtype
        self.inputs, self.targets = torch.randn(2, BATCH, width, dtype=dtype)

    def loss(self) -> Tensor:
        x = self.inputs
        for layer in self.layers:
            x = x.add(layer(x).tanh(), alpha=2 / len(self.layers))
        return (x - self.targets).to(torch.get_default_dtype()).square().mean()

    def backward(self) -> Tensor:
        for p in self.params:
            p.grad = None
        (loss := self.loss()).backward()
        return loss


def _sketch(model: Model) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient, a basis and its products. vmap wins until a row leaves the cache."""
    gradient, product = plain.derivatives(model.loss, model.params)

    def multiply(rows: Tensor, out: Tensor) -> Tensor:
        if model.size < 10**7:
            return out.copy_(torch.vmap(product)(rows))
        for row, target in zip(rows, out, strict=True):
            target.copy_(product(row))
        return out

    spare, block = torch.empty(2, RANK, model.size)
    basis = TUNED.basis(multiply, spare, block)
    return gradient, basis, multiply(basis, spare)


def paper_step(model: Model) -> tuple[Run, Run]:
    def theirs() -> None:
        gradient, *sketch = _sketch(model)
        add_to_parameters(model.params, woodbury_direction(*sketch, gradient, DAMPING)[1], RATE)

    optimizer = lrsfn.LRSFN(model.params, RATE, RANK, DAMPING, refresh_every=1, safeguard=False)
    return partial(optimizer.step, model.loss), theirs


def eigenpairs(model: Model) -> tuple[Run, Run]:
    def theirs() -> Tensor:
        _, basis, products = _sketch(model)
        return torch.linalg.eigh(basis @ products.T).eigenvectors.T @ basis

    def ours() -> object:
        hessian = lrsfn.HessianOperator(model.loss, model.params)
        return lrsfn.randomized_eigh(hessian, RANK, oversampling=0, power_iterations=0)

    return ours, theirs


def one_product(model: Model) -> tuple[Run, Run]:
    vector = torch.randn(model.size)
    return (
        lambda: lrsfn.HessianOperator(model.loss, model.params) @ vector,
        lambda: plain.derivatives(model.loss, model.params)[1](vector),
    )


def adam(model: Model, rank: int) -> tuple[Run, Run]:
    """A step between refreshes. With a rank it does more than AdamW, and this shows how much."""
    ours = lrsfn.AdamLRSFN(model.params, RATE, rank=rank)
    theirs = torch.optim.AdamW(model.params, RATE, fused=True)
    for optimizer in (ours, theirs):
        optimizer.step(model.backward)
    return partial(ours.step, model.backward), partial(theirs.step, model.backward)


def full_batch(model: Model) -> tuple[Run, Run]:
    """Twenty iterations from the start. They cost more than LBFGS's, and get much further."""
    start = [p.detach().clone() for p in model.params]
    exact = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}

    def run(kind: type, **options: object) -> None:
        kind(model.params, **options).step(model.backward)
        with torch.no_grad():
            torch._foreach_copy_(model.params, start)

    return partial(run, lrsfn.FullBatchLRSFN), partial(run, torch.optim.LBFGS, **exact)


def method(
    model: Model, name: str, peer: Callable[..., Tensor], **options: float
) -> tuple[Run, Run]:
    sampled = [model.loss] if name == "NewtonSGI" else []
    optimizer = plain.counterpart(name, model.params, lr=RATE, **options)

    def theirs() -> None:
        add_to_parameters(model.params, peer(model.loss, model.params, *sampled, **options), RATE)

    return partial(optimizer.step, model.loss, *sampled), theirs


def orthonormalize(model: Model) -> tuple[Run, Run]:
    source = torch.rand(RANK, model.size, dtype=model.dtype)
    block, spare = torch.empty_like(source), torch.empty(2, RANK, model.size)
    return (
        lambda: lrsfn_kernels.orthonormalize(block.copy_(source)),
        lambda: TUNED.orthonormalize(spare[0].copy_(source), spare[1]),
    )


def woodbury_apply(model: Model) -> tuple[Run, Run]:
    basis, values = torch.rand(RANK, model.size, dtype=model.dtype), torch.randn(RANK)
    gradient = torch.rand(model.size, dtype=model.dtype)

    def theirs() -> Tensor:
        shrunk = (basis @ gradient * values.abs() / (values.abs() + DAMPING)).to(model.dtype)
        return torch.addmv(gradient, basis.T, shrunk, beta=-1 / DAMPING, alpha=1 / DAMPING)

    return partial(lrsfn_kernels.woodbury_apply, basis, values, gradient, DAMPING), theirs


def _method(name: str, peer: Callable[..., Tensor], **options: float) -> dict[str, Callable]:
    return {name: partial(method, name=name, peer=peer, **options)}


# These see no tensors but their own.
KERNELS = {"orthonormalize": orthonormalize, "woodbury_apply": woodbury_apply}
DENSE = _method("Newton", plain.newton) | _method(
    "SaddleFreeNewton", plain.saddle_free_newton, damping=DAMPING
)
CASES: dict[str, Callable[[Model], tuple[Run, Run]]] = {
    "LRSFN": paper_step,
    "randomized_eigh": eigenpairs,
    "H @ v": one_product,
    "AdamLRSFN, rank=0": partial(adam, rank=0),
    "AdamLRSFN": partial(adam, rank=16),
    "FullBatchLRSFN": full_batch,
    **_method("CurvatureScaledGD", plain.curvature_scaled_gd, lanczos_steps=RANK),
    **_method("LanczosSFN", plain.lanczos_sfn, rank=RANK, damping=DAMPING),
    **_method("NewtonCG", plain.newton_cg, cg_steps=RANK, damping=DAMPING, forcing=0.0),
    **_method("NewtonSGI", plain.newton_sgi, inner_steps=4, inner_lr=0.01),
    **DENSE,
    **KERNELS,
}
