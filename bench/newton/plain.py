"""The methods in plain PyTorch, with no checks. Each returns the step for a unit learning rate."""

from collections.abc import Callable

import torch
from torch import Tensor

import lrsfn

Loss = Callable[[], Tensor]
Product = Callable[[Tensor], Tensor]


def counterpart(name: str, params: list[Tensor], **options: float) -> torch.optim.Optimizer:
    """lrsfn's optimizer, set to take the same step as the function here."""
    unpreconditioned = {"layer_rank": 0} if name == "NewtonCG" else {}
    return getattr(lrsfn, name)(params, search=None, **options, **unpreconditioned)


def _flat(tensors: tuple[Tensor, ...]) -> Tensor:
    """Weights of half precision get float32 algebra."""
    return torch.cat([t.reshape(-1) for t in tensors]).to(torch.get_default_dtype())


def derivatives(loss: Loss, params: list[Tensor]) -> tuple[Tensor, Product]:
    slopes = torch.autograd.grad(loss(), params, create_graph=True)
    sizes = [p.numel() for p in params]

    def product(vector: Tensor) -> Tensor:
        parts = vector.to(params[0].dtype).split(sizes)
        pieces = [part.view_as(p) for part, p in zip(parts, params, strict=True)]
        return _flat(torch.autograd.grad(slopes, params, pieces, retain_graph=True))

    return _flat(slopes).detach(), product


def _hessian(product: Product, size: int) -> Tensor:
    return torch.vmap(product, chunk_size=64)(torch.eye(size))


def newton(loss: Loss, params: list[Tensor]) -> Tensor:
    gradient, product = derivatives(loss, params)
    return torch.linalg.solve(_hessian(product, len(gradient)), -gradient)


def saddle_free_newton(loss: Loss, params: list[Tensor], damping: float) -> Tensor:
    gradient, product = derivatives(loss, params)
    values, vectors = torch.linalg.eigh(_hessian(product, len(gradient)))
    return vectors @ (-gradient @ vectors / (values.abs() + damping))


def _lanczos(
    product: Product, start: Tensor, steps: int, orthogonal: bool
) -> tuple[Tensor, Tensor]:
    basis, small = torch.empty(steps, len(start)), torch.zeros(steps + 1, steps + 1)
    residual, length = start, start.norm()
    for index in range(steps):
        newest = torch.div(residual, length, out=basis[index])
        residual = product(newest)
        small[index, index] = residual @ newest
        residual -= small[index, index] * newest
        if index:
            residual -= length * basis[index - 1]
        if orthogonal:
            residual.addmv_(basis[: index + 1].T, basis[: index + 1] @ residual, alpha=-1)
        small[index + 1, index] = length = residual.norm()
    return basis, small[:-1, :-1]


def curvature_scaled_gd(loss: Loss, params: list[Tensor], lanczos_steps: int) -> Tensor:
    gradient, product = derivatives(loss, params)
    _, small = _lanczos(product, torch.rand_like(gradient) - 0.5, lanczos_steps, False)
    return gradient / -torch.linalg.eigvalsh(small).abs().max()


def lanczos_sfn(loss: Loss, params: list[Tensor], rank: int, damping: float) -> Tensor:
    gradient, product = derivatives(loss, params)
    basis, small = _lanczos(product, gradient, rank, True)
    values, vectors = torch.linalg.eigh(small)
    return vectors @ (vectors[0] * -gradient.norm() / (values.abs() + damping)) @ basis


def newton_cg(
    loss: Loss, params: list[Tensor], cg_steps: int, damping: float, forcing: float
) -> Tensor:
    gradient, product = derivatives(loss, params)
    step, residual, direction = torch.zeros_like(gradient), -gradient, -gradient
    first = remaining = residual @ residual
    for _ in range(cg_steps):
        image = product(direction).add_(direction, alpha=damping)
        if (bend := direction @ image) <= 0 or remaining <= forcing**2 * first:
            break
        step.addcmul_(direction, remaining / bend)
        residual.addcmul_(image, -remaining / bend)
        previous, remaining = remaining, residual @ residual
        direction.mul_(remaining / previous).add_(residual)
    return step


def newton_sgi(
    loss: Loss, params: list[Tensor], hessian_loss: Loss, inner_steps: int, inner_lr: float
) -> Tensor:
    gradient = _flat(torch.autograd.grad(loss(), params))
    step = -inner_lr * gradient
    for _ in range(inner_steps):
        step.sub_(derivatives(hessian_loss, params)[1](step).add_(gradient), alpha=inner_lr)
    return step
