"""An inverse Hessian that is dense on a subspace, learnt from pairs (s, y) with H s ≈ y."""

import math
from typing import Any

import torch
from torch import Tensor

from lrsfn.linalg.combination import Combination
from lrsfn_kernels.backends.interface import Backend
from lrsfn_kernels.blocks import empty_block

_KEPT_SHARE = 0.6  # of the rows, when the block is full
_OVERESTIMATE, _PULL = 2.0, 0.3
_OVERSHOOT = 0.1  # below this ideal step size, B is too large already and is not scaled


class SecantModel:
    """B = Qᵀ C Q + σ (I − QᵀQ), for orthonormal rows Q that span the gradients seen.

    Every step and gradient change lies in that span, so a dense quasi-Newton update of B is one of
    the small C, and a pair costs one row instead of two. Coordinates, and C, are float64 on the
    host, and zero past the rows in use.
    """

    def __init__(
        self, capacity: int, size: int, dtype: torch.dtype, device: torch.device, backend: Backend
    ) -> None:
        self._backend = backend
        self._block = empty_block(capacity, size, dtype, device)
        self._inverse = torch.zeros(capacity, capacity, dtype=torch.float64, device="cpu")
        self.reset(1.0)

    @property
    def capacity(self) -> int:
        return self._block.shape[0]

    def reset(self, complement: float) -> None:
        self.rows, self.complement = 0, complement
        self._inverse.zero_()

    def absorb(self, vector: Tensor) -> Tensor:
        """Extend the subspace to hold `vector`, and return its coordinates."""
        rows, project = self.rows, self._backend.project
        basis, coordinates = self._block[:rows], self._inverse.new_zeros(self.capacity)
        coordinates[:rows] = overlaps = project(basis, vector[None])[0]
        if rows == self.capacity:
            return coordinates
        # A gradient lies almost wholly in the span, so one round of Gram-Schmidt is not enough.
        once = self._reject(basis, overlaps, vector)
        twice = self._reject(basis, project(basis, once[None])[0], once)
        before, after = (math.sqrt(project(v[None], v[None]).item()) for v in (once, twice))
        if after > before / 2:
            torch.div(twice, after, out=self._block[rows])
            coordinates[rows], self._inverse[rows, rows] = after, self.complement
            self.rows += 1
        return coordinates

    def _reject(self, basis: Tensor, overlaps: Tensor, vector: Tensor) -> Tensor:
        coefficients = torch.nn.functional.pad(-overlaps, (0, 1), value=1.0)
        return Combination(basis, coefficients, vector).dense(self._backend)

    def solve(self, coordinates: Tensor) -> Tensor:
        """C times coordinates."""
        return self._inverse @ coordinates

    def expand(self, coordinates: Tensor, like: Tensor, scale: Tensor | None) -> Combination:
        coefficients = torch.nn.functional.pad(coordinates[: self.rows], (0, 1))
        return Combination(self._block[: self.rows], coefficients.to(like.device), like, scale)

    def learn(self, step: Tensor, change: Tensor, ideal_size: float | None = None) -> None:
        """Make C change = step. The pair is ignored unless its curvature is positive.

        `ideal_size` is sᵀB⁻¹s / sᵀy, the step size that the line search would best have taken.
        With it the update is self-scaled Broyden, and without it BFGS.
        """
        image = self.solve(change)
        pair = torch.stack((step, image))
        sy, ycy = (pair @ change).tolist()
        if not (0 < sy < math.inf and 0 < ycy < math.inf):
            return
        growth, phi = 1.0, 1.0
        if ideal_size is not None:
            growth, phi = _self_scaling(ideal_size, ycy / sy, self._block.shape[1])
        cross = -growth * phi / sy
        weights = [[(1 - cross * ycy) / sy, cross], [cross, growth * (phi - 1) / ycy]]
        self._inverse.addmm_(pair.T, pair.new_tensor(weights) @ pair, beta=growth)
        self.complement *= growth
        # Along the newest row, sᵀy / y² bounds the inverse curvature. Without a pull towards that,
        # scaling can inflate σ for ever, as each new row starts from it.
        newest = change[self.rows - 1].item() ** 2
        if ideal_size is not None and self.complement * newest > _OVERESTIMATE * sy:
            self.complement *= (_OVERESTIMATE * sy / (self.complement * newest)) ** _PULL

    def lacks(self, rows: int) -> bool:
        """Whether `rows` more could not be held. A block as tall as it is wide holds anything."""
        return self.rows + rows > self.capacity and self.capacity < self._block.shape[1]

    def shrink(self, rows: int, kept: Tensor) -> Tensor:
        """Free `rows` rows. The coordinate vectors `kept` stay in the span, and are returned anew.

        So do the eigenvectors of C that differ most from σ, which is what all others revert to.
        """
        used = self.rows
        inverse = self._inverse[:used, :used]
        values, vectors = torch.linalg.eigh(inverse)
        values = values.clamp_min(values[-1] * 1e-15)
        order = (values / self.complement).log().abs().argsort(descending=True)
        count = min(int(_KEPT_SHARE * self.capacity), self.capacity - rows)
        candidates = torch.cat((kept[:, :used].T, vectors[:, order]), 1)[:, :count]
        rotation = torch.zeros_like(inverse)
        rotation[:count] = torch.linalg.qr(candidates).Q.T
        on_device = rotation.to(self._block.device)
        self._backend.transform(self._block[:used], on_device, on_device.new_ones(used))
        factor = rotation @ vectors * values.sqrt()
        inverse.copy_(factor @ factor.T)
        self.rows = count
        return torch.nn.functional.pad(kept[:, :used] @ rotation.T, (0, self.capacity - used))

    def state_dict(self) -> dict[str, Any]:
        return {
            "basis": self._block[: self.rows].clone(),
            "inverse": self._inverse,
            "complement": self.complement,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows, self.complement = len(state["basis"]), state["complement"]
        self._inverse = state["inverse"].to("cpu", copy=True)
        block = self._block
        self._block = empty_block(len(self._inverse), block.shape[1], block.dtype, block.device)
        self._block[: self.rows] = state["basis"]


def _self_scaling(b: float, h: float, size: int) -> tuple[float, float]:
    """The factor 1/τ on the old inverse and the Broyden parameter φ, after Al-Baali.

    b = sᵀB⁻¹s / sᵀy and h = yᵀBy / sᵀy. The inverse is scaled up but hardly ever down: an update
    mends an inverse that is too large far sooner than one that is too small.
    """
    a = b * h - 1
    if b < _OVERSHOOT or not 1e-10 < a < 1e12:
        return max(b, 1.0), 1.0
    rho = min(1.0, h * (1 - math.sqrt(a / (1 + a))))
    theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
    sigma = 1 + theta * a
    spread = sigma ** (-1 / max(size - 1, 1))
    cap = min(1.0, 1 / b)
    tau = min(cap * spread, sigma) if theta <= 0 else cap * min(spread, 1 / theta)
    return 1 / tau, (1 - theta) / sigma
