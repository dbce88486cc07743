"""How far the gradients and Hessians of batches stray from their means."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lrsfn.arguments import integer
from lrsfn.curvature import Coordinates, Layout, Operator, Replay, evaluate
from lrsfn.curvature.evaluation import hessian_of
from lrsfn.diagnostics.spectrum import SignedSpectrum
from lrsfn.diagnostics.stability import Stability
from lrsfn.linalg.lanczos import extreme_eigenvalues
from lrsfn.linalg.randomized import Eigenpairs, randomized_eigh
from lrsfn_kernels.blocks import no_autocast, probe_key
from lrsfn_kernels.dispatch import get_backend

_LANCZOS_STEPS = 12
_TOLERANCE = 1e-2


def _apply(operator: Operator, rows: Tensor) -> Tensor:
    out = rows.new_empty(rows.shape)
    operator.multiply(rows, out)
    return out


class _Mean(Operator):
    def __init__(self, samples: Sequence[Operator]) -> None:
        super().__init__(samples[0].coordinates, samples[0].dtype, samples[0].device)
        self.samples = samples

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        total = functools.reduce(Tensor.add_, (_apply(sample, rows) for sample in self.samples))
        torch.div(total, len(self.samples), out=out)


class _Absolute(Operator):
    """U|Λ|Uᵀ"""

    def __init__(self, pairs: Eigenpairs, rank: int) -> None:
        self.values, self.vectors = pairs.eigenvalues[:rank], pairs.eigenvectors[:, :rank]
        super().__init__(Coordinates(len(self.vectors)), self.values.dtype, self.values.device)

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        out.copy_(rows @ self.vectors * self.values.abs() @ self.vectors.T)


class _SquaredError(_Mean):
    """Σ (Aᵢ − A)² / (m − 1), for an A that was estimated from the same m samples."""

    def __init__(self, samples: Sequence[Operator], centre: Operator) -> None:
        super().__init__(samples)
        self.centre = centre

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        central = _apply(self.centre, rows)
        squares, errors = torch.zeros_like(central), torch.zeros_like(central)
        for sample in self.samples:
            error = _apply(sample, rows) - central
            squares += _apply(sample, error)
            errors += error
        torch.div(squares - _apply(self.centre, errors), len(self.samples) - 1, out=out)


def _in_joint_basis(mean: _Absolute, sample: _Absolute) -> Tensor:
    """Both matrices, signed and then absolute, in an orthonormal basis of their eigenvectors."""
    triangle = torch.linalg.qr(torch.cat((mean.vectors, sample.vectors), 1).double(), "r").R
    vectors = torch.stack(triangle.chunk(2, 1))
    values = torch.stack((mean.values, sample.values))[:, None]
    return (vectors * torch.stack((values, values.abs())) @ vectors.mT).cpu()


def _gradient(closure: Callable[[], Tensor], layout: Layout) -> Tensor:
    # A list of closures leaves .grad alone, even if they call backward.
    evaluation = evaluate([closure], layout)
    assert evaluation is not None and evaluation.gradient is not None
    return evaluation.gradient


def measure_stability(
    loss: Callable[[Any], Tensor],
    params: Iterable[Tensor],
    batches: Iterable[Any],
    batch_size: int,
    rank: int = 20,
    seed: int = 0,
) -> Stability:
    """Estimate the constants of the stability analysis at the current weights.

    `loss(batch)` is the mean loss of a batch, and each of the m `batches` has `batch_size`
    independent examples. All m graphs are held at once, with m · rank vectors. Each batch costs
    some tens of Hessian products, and about ten more for each unit of rank.
    """
    integer(1).check("batch_size", batch_size)
    integer(1).check("rank", rank)
    layout = Layout(p for p in params if p.requires_grad)
    closures = [functools.partial(loss, batch) for batch in batches]
    count, rank = len(closures), min(rank, layout.size)
    integer(2).check("the number of batches", count)
    with Replay().again():
        gradients = torch.stack([_gradient(closure, layout) for closure in closures])
    if not gradients.isfinite().all():
        raise ValueError("a batch's gradient is not finite; check the data and the weights")
    variance, mean_square = float(gradients.var(0).sum()), float(gradients.mean(0).square().sum())
    with Replay().again():
        hessians = [hessian_of(closure, layout) for closure in closures]

    def deviation(variance: Operator) -> float:
        backend, key = get_backend("auto", layout.device), probe_key(seed, 0, layout.device)
        largest = extreme_eigenvalues(variance, _LANCZOS_STEPS, backend, key)[0]
        return math.sqrt(batch_size * abs(float(largest)))

    with torch.no_grad(), no_autocast(layout.device):
        whole = randomized_eigh(_Mean(hessians), rank + 1, tolerance=_TOLERANCE, seed=seed)
        centre = _Absolute(whole, rank)
        # The optimizer sees each batch through a plain sketch, whose error is part of the noise.
        plain = functools.partial(randomized_eigh, power_iterations=0, seed=seed)
        sketches = [_Absolute(plain(hessian, rank), rank) for hessian in hessians]
        return Stability(
            SignedSpectrum(whole.eigenvalues.cpu(), layout.size),
            # The mean of m batches still holds 1/m of their variance.
            math.sqrt(max(mean_square - variance / count, 0.0)),
            math.sqrt(batch_size * variance),
            deviation(_SquaredError(hessians, _Mean(hessians))),
            deviation(_SquaredError(sketches, centre)),
            rank,
            batch_size,
            torch.stack([_in_joint_basis(centre, sketch) for sketch in sketches]),
        )
