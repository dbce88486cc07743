"""What a backend supplies. The algorithms on top are written once, in the parent package.

A *block* is r rows of length d in bfloat16, float32 or float64, with unit stride along a row and
any stride between rows. Its arithmetic type is float64 for float64 and otherwise float32. A *small*
tensor is contiguous float64 on the block's device. Callers check arguments, and align every tensor
to its element size. Only `dot` reads a device value on the host, and each sum runs in an order
fixed by the shapes alone.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

MAX_RANK = 512
BLOCK_DTYPES = (torch.bfloat16, torch.float32, torch.float64)
# A combination of nearly orthonormal rows whose squared length is below this is rounding noise.
NULL_DIRECTION = 1e-2


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Spectrum(NamedTuple):
    """Ritz pairs in a basis Q, and (U|Λ|Uᵀ + γI)⁻¹ = complement · I + Qᵀ core Q."""

    eigenvalues: Tensor  # (r,), by falling magnitude; zero for a null direction
    rotation: Tensor  # (r, r); the eigenvectors are the rows of rotation @ Q, zero if null
    core: Tensor  # (r, r)
    damping: Tensor  # (), γ
    complement: Tensor  # (), 1/γ, or zero when Q spans the whole space


class Moments(NamedTuple):
    """Adam's state, for a flat vector."""

    first: Tensor
    second: Tensor
    steps: Tensor  # float32, one for each piece


class Backend(Protocol):
    name: str

    def has_fast_float64(self, device: torch.device) -> bool:
        """Whether a `gram` with float64 products beats a second float32 round."""

    def fill_probes(self, rows: Tensor, key: Tensor, first_row: int) -> None:
        """Write probe `first_row + i` of the int64 `key` (seed, draw) to `rows[i]`.

        The values are those of `torch_backend.probe_bits`, and uniform in (-1, 1).
        """

    def row_peaks(self, block: Tensor) -> Tensor:
        """The largest magnitude in each row, as a small (r,)."""

    def gram(self, block: Tensor, scales: Tensor, wide: bool) -> Tensor:
        """Z Zᵀ for Z = diag(scales) block, as a small (r, r). Scales are powers of two.

        Products are float64 if `wide`, which is asked only of float32 blocks. Otherwise they have
        the arithmetic type, over short chunks that are summed in float64.
        """

    def transform(self, block: Tensor, matrix: Tensor, scales: Tensor) -> Tensor:
        """block ← matrix (diag(scales) block) in place; returns the Gram of the stored rows."""

    def project(self, block: Tensor, rows: Tensor) -> Tensor:
        """rows blockᵀ as a small (k, r), for any r. `rows` is a block of the arithmetic type."""

    def dot(self, left: Tensor, right: Tensor) -> float:
        """`project` for two contiguous vectors, read on the host."""

    def correct(
        self,
        vector: Tensor,
        keep: float,
        right: Tensor,
        shift: Tensor | None,
        core: Tensor,
        left: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """keep · vector − weights · left, and weights = core (keep · right vector + shift).

        The blocks are alike, with any r. `core` is float64: the leading corner of a small square,
        the transpose of one, or (r,) for a diagonal.
        """

    def whiten(self, gram: Tensor, floor: float, cutoff: float) -> Tensor:
        """W such that W gram Wᵀ = I, for a semidefinite `gram` whose diagonal is about 1 or less.

        A direction with a Rayleigh quotient below `floor` is stretched by only 1/√floor. One at or
        below `cutoff` gets a zero row, after all others; a negative cutoff keeps every direction.
        All of W is NaN if any of `gram` is not finite.
        """

    def eigh(self, small: Tensor) -> tuple[Tensor, Tensor]:
        """Eigenvalues by falling magnitude, and eigenvectors as rows, from the lower triangle.

        Right at any scale. The eigenvalues are NaN if any of that triangle is not finite.
        """

    def spectrum(self, gram: Tensor, compressed: Tensor, rule: Tensor, complete: bool) -> Spectrum:
        """Whiten `gram` = QQᵀ, decompose `compressed` = QHQᵀ and form the Woodbury core.

        Only the lower triangle of `compressed` is read. Directions below `NULL_DIRECTION` are
        dropped. γ = max(rule[0], rule[1] |λ_r|, rule[2] |λ_1|). `complete` says that Q spans the
        whole space. The eigenvalues are NaN if an input is not finite.
        """

    def update(
        self,
        targets: Sequence[Tensor],
        rates: Tensor,
        block: Tensor,
        coefficients: Tensor,
        vector: Tensor,
        scale: Tensor | None,
        enabled: Tensor | None,
    ) -> None:
        """targets[t] ← rates[t, 0] targets[t] + rates[t, 1] (its piece of p), in one pass.

        p = scale ⊙ (coefficients[:r] block + coefficients[r] vector), for any r from zero up.
        The targets are contiguous, of any floating types and sizes, and laid end to end they have
        d elements. `vector` and `scale` are contiguous, of the arithmetic type. A target is not
        read if its rates[t, 0] is zero. Nothing is written if the boolean `enabled` is false.
        """

    def adam(
        self,
        gradient: Tensor,
        moments: Moments,
        sizes: Sequence[int],
        factors: Sequence[Tensor | None],
        skipped: frozenset[int],
        betas: tuple[float, float],
        eps: float,
        enabled: Tensor | None,
    ) -> None:
        """gradient ← −S adam(S gradient) in place, and `moments` advance by one step.

        Each piece of `sizes` elements is a matrix whose rows are as long as its factor F's, and S
        multiplies those rows by I − FᵀF. A piece with no factor takes plain Adam. The `skipped`
        pieces must be zero, and their moments stay as they are; all do if `enabled` is false.
        """
