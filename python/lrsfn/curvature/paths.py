"""Showing how each parameter's Hessian products are computed."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lrsfn.curvature.costs import USUAL_PRODUCTS
from lrsfn.curvature.evaluation import Loss
from lrsfn.curvature.hessian import HessianOperator
from lrsfn.curvature.selection import DeferredHessian
from lrsfn_kernels.dispatch import get_backend


class ParameterPath(NamedTuple):
    name: str
    shape: tuple[int, ...]
    path: str
    reason: str


class Paths(list[ParameterPath]):
    """Prints as a table."""

    def __str__(self) -> str:
        rows = [ParameterPath._fields, *[tuple(map(str, entry)) for entry in self]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def hessian_paths(closure: Loss, params: nn.Module | Iterable[Tensor]) -> Paths:
    """Each parameter's path in a sketch of rank 40, and why. Pass the model to see names."""
    if isinstance(params, nn.Module):
        named = {name: p for name, p in params.named_parameters() if p.requires_grad}
    else:
        tensors = [params] if isinstance(params, Tensor) else params
        named = {str(index): p for index, p in enumerate(tensors)}  # type: ignore[misc]
    operator = HessianOperator(closure, named.values()).operator
    operator.expect(USUAL_PRODUCTS, compact=True)
    if isinstance(operator, DeferredHessian):
        # A trace may also fail as it runs, so both passes are tried.
        rows = torch.zeros(2, operator.size, dtype=operator.dtype, device=operator.device)
        operator.multiply(rows, torch.empty_like(rows))
        operator.compress(rows, get_backend("auto", operator.device))
    pairs = zip(named.items(), operator.paths, strict=True)
    return Paths(ParameterPath(name, tuple(p.shape), *path) for (name, p), path in pairs)
