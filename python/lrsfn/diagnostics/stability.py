"""The paper's bounds on a stable step, from measured noise and curvature."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lrsfn.arguments import FRACTION, NON_NEGATIVE, POSITIVE, integer
from lrsfn.diagnostics.spectrum import SignedSpectrum


@dataclass(frozen=True)
class StepBound:
    """Theorem 1, for a direction p(w): lr < min((1 + ζ) / |λ₁(∇p)|, (1 − ζ) / E‖noise in p‖)."""

    jacobian_radius: float  # |λ₁(∇p)|
    direction_error: float  # a bound on the expected Monte Carlo error of p
    zeta: float = 0.5
    # False if ∇p has a positive eigenvalue, along which deviations grow at any step.
    contracts: bool = True
    constants: tuple[float, ...] = ()  # C₀, C₁ and C₂ of Proposition 3

    def __post_init__(self) -> None:
        NON_NEGATIVE.check("jacobian_radius", self.jacobian_radius)
        NON_NEGATIVE.check("direction_error", self.direction_error)
        FRACTION.check("zeta", self.zeta)

    @property
    def geometry(self) -> float:
        return (1 + self.zeta) / self.jacobian_radius if self.jacobian_radius else math.inf

    @property
    def noise(self) -> float:
        return (1 - self.zeta) / self.direction_error if self.direction_error else math.inf

    @property
    def lr(self) -> float:
        return min(self.geometry, self.noise)

    @property
    def binding(self) -> str:
        return "noise" if self.noise < self.geometry else "geometry"

    def __str__(self) -> str:
        text = (
            f"lr < {self.lr:.3g}: {self.binding} binds (geometry allows {self.geometry:.3g}, "
            f"noise {self.noise:.3g})."
        )
        return text if self.contracts else f"{text} Deviations still grow along negative curvature."


@dataclass(frozen=True)
class Stability:
    """What `measure_stability` found. Deviations are for one example."""

    spectrum: SignedSpectrum  # of the mean Hessian, to one beyond the rank
    gradient_norm: float  # ‖∇F‖
    gradient_deviation: float  # v
    hessian_deviation: float  # σ
    absolute_deviation: float  # σ_abs, of the rank-r |H|
    rank: int
    batch_size: int
    # For each batch, the mean's rank-r Hessian and the batch's, signed and then absolute, in an
    # orthonormal basis of both their ranges: (batches, 2, 2, k, k).
    pairs: Tensor = field(repr=False)

    def sgd(self, batch_size: int, zeta: float = 0.5) -> StepBound:
        """Theorem 2."""
        integer(1).check("batch_size", batch_size)
        largest = abs(float(self.spectrum.eigenvalues[0]))
        error = self.gradient_deviation / math.sqrt(batch_size)
        return StepBound(largest, error, zeta, not self.spectrum.negative)

    def lrsfn(
        self, damping: float, batch_size: int, hessian_batch_size: int, zeta: float = 0.5
    ) -> StepBound:
        """Theorem 4, with ∇p = −(U|Λ|Uᵀ + γI)⁻¹ H: third derivatives are left out."""
        POSITIVE.check("damping", damping)
        sizes = self.spectrum.eigenvalues.abs().tolist()
        radius = max(sizes[0] / (sizes[0] + damping), sum(sizes[self.rank :]) / damping)
        identity = torch.eye(self.pairs.shape[-1], dtype=torch.float64, device="cpu")
        error, constants = self._direction_error(
            self.pairs[:, 1] + damping * identity,
            1 / damping,
            self.absolute_deviation,
            batch_size,
            hessian_batch_size,
        )
        return StepBound(radius, error, zeta, not self.spectrum.negative, constants)

    def newton(self, batch_size: int, hessian_batch_size: int, zeta: float = 0.5) -> StepBound:
        """Theorem 4, with ∇p = −I: third derivatives are left out."""
        if self.rank < self.spectrum.dimension:
            raise ValueError(
                f"Newton's bound needs every eigenvalue, and {self.rank} were measured; pass "
                f"rank={self.spectrum.dimension} to measure_stability"
            )
        if (torch.linalg.matrix_rank(self.pairs[:, 0], hermitian=True) < self.rank).any():
            raise ValueError(
                "a Hessian is singular, so Newton's method has no stable step; measure with larger "
                "batches, or use the bound of lrsfn(damping, ...)"
            )
        error, constants = self._direction_error(
            self.pairs[:, 0],
            1 / abs(float(self.spectrum.eigenvalues[-1])),
            self.hessian_deviation,
            batch_size,
            hessian_batch_size,
        )
        return StepBound(1.0, error, zeta, True, constants)

    def _direction_error(
        self, pairs: Tensor, inverse: float, deviation: float, batch_size: int, hessian_size: int
    ) -> tuple[float, tuple[float, ...]]:
        """Proposition 3, for a matrix A whose inverse has at most the norm `inverse`."""
        integer(1).check("batch_size", batch_size)
        if not integer(self.batch_size).holds(hessian_size):
            raise ValueError(
                f"hessian_batch_size={hessian_size!r} is not allowed; pass an integer from "
                f"{self.batch_size}, or measure with smaller batches"
            )
        mean, sampled = pairs.unbind(1)
        error = (sampled - mean) * math.sqrt(self.batch_size / hessian_size)

        def amplification(share: float) -> float:
            """E‖(I + share E A⁻¹)⁻¹‖. Outside the basis that matrix is the identity."""
            norms = torch.linalg.matrix_norm(torch.linalg.solve(mean + share * error, mean), 2)
            whole = mean.shape[-1] == self.spectrum.dimension
            return float(norms.clamp_min(0 if whole else 1).mean())

        constants = (
            self.gradient_deviation * inverse,
            deviation / 2 * inverse**2 * (1 + amplification(1.0)),
            deviation**2 / 4 * inverse**3 * amplification(0.5),
        )
        root = math.sqrt(batch_size)
        gradient = math.hypot(self.gradient_norm, self.gradient_deviation / root)
        from_hessian = constants[1] / math.sqrt(hessian_size) + constants[2] / hessian_size
        return constants[0] / root + from_hessian * gradient, constants
