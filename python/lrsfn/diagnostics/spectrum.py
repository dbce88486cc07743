"""The Hessian's dominant eigenvalues, and what they say about the rank to use."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from lrsfn.curvature import HessianOperator, Replay
from lrsfn.curvature.evaluation import Loss
from lrsfn.linalg.randomized import randomized_eigh

# The paper's problems suit the method where the spectrum falls by two orders within the rank.
ENOUGH_DECAY = 100


@dataclass(frozen=True)
class SignedSpectrum:
    eigenvalues: Tensor  # by falling magnitude
    dimension: int

    @property
    def decay(self) -> Tensor:
        """|λ₁| / |λᵣ| for each r. Zero eigenvalues give infinity."""
        sizes = self.eigenvalues.abs()
        return (sizes[0] / sizes).where(sizes > 0, float("inf"))

    @property
    def negative(self) -> int:
        """How many of the eigenvalues are negative, beyond rounding."""
        return int((self.eigenvalues < -1e-5 * self.eigenvalues[0].abs()).sum())

    @property
    def suggested_rank(self) -> int | None:
        """The least r with |λᵣ| ≤ |λ₁| / 100, if one was found."""
        beyond = (self.decay >= ENOUGH_DECAY).nonzero()
        return int(beyond[0]) + 1 if len(beyond) else None

    @property
    def heavy_tailed(self) -> bool:
        return self.suggested_rank is None

    def __str__(self) -> str:
        count = len(self.eigenvalues)
        facts = (
            f"The top {count} of {self.dimension:,} eigenvalues start at {self.eigenvalues[0]:.3g} "
            f"and fall by a factor of {self.decay[-1]:.3g}; {self.negative} are negative."
        )
        if self.heavy_tailed:
            return (
                f"{facts} The tail is heavy: a rank below {count} leaves curvature of "
                f"{self.eigenvalues[-1].abs():.3g} or more to the damping. Keep damping='auto', or "
                "use FullBatchLRSFN or NewtonCG."
            )
        return f"{facts} rank={self.suggested_rank} covers a factor of {ENOUGH_DECAY}."


def signed_spectrum(
    closure: Loss,
    params: Iterable[Tensor],
    count: int = 80,
    *,
    tolerance: float | None = None,
    seed: int | None = None,
) -> SignedSpectrum:
    """The `count` eigenvalues of largest magnitude, right to 1% or to a `tolerance`.

    The method and its cost are those of `randomized_eigh`.
    """
    with Replay().again():
        hessian = HessianOperator(closure, [p for p in params if p.requires_grad])
    pairs = randomized_eigh(hessian, count, tolerance=tolerance, seed=seed)
    return SignedSpectrum(pairs.eigenvalues.cpu(), hessian.shape[0])
