"""M = U|Λ|Uᵀ + γI, from a sketch that is refreshed now and then."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lrsfn.curvature import Coordinates, Operator
from lrsfn.linalg import sketch
from lrsfn.linalg.combination import Combination
from lrsfn_kernels.backends.interface import Backend, Spectrum
from lrsfn_kernels.backends.torch_backend import woodbury
from lrsfn_kernels.blocks import empty_block, probe_key

LEAST_HELD = 0.1


class Preconditioner:
    """Holds one block Q. The eigenvectors U = rotation · Q are never formed."""

    def __init__(self, backend: Backend, seed: int, device: torch.device) -> None:
        self.backend = backend
        # The draw advances on the device, so a replayed CUDA graph gets new probes.
        self._key = probe_key(seed, 0, device)
        self._storage = self.basis = torch.empty(0, 0, device=device)
        self._coordinates, self._complete = Coordinates(0), False
        self.spectrum: Spectrum | None = None

    def refresh(
        self, operator: Operator, rank: int, rule: Tensor, tolerance: float | None = None
    ) -> int:
        """Sketch `operator`, and return the products spent. `rule` is as in `Backend.spectrum`.

        With a `tolerance`, `rank` is an upper limit.
        """
        operator.expect(2 * rank)
        rank = min(rank, operator.size)
        # An interrupted sketch leaves no preconditioner, rather than half of one.
        self.spectrum, self._coordinates = None, operator.coordinates
        self._reserve(rank, operator.size, operator.dtype)
        self._complete = rank == operator.dimension and tolerance is None
        if rank == operator.size and tolerance is None:
            self.spectrum = sketch.decompose_whole(operator, self.basis, self.backend, rule)
            return rank
        if tolerance is None:
            sketch.sample_range(operator, self.basis, self.backend, self._key)
        else:
            rank = sketch.sample_range_to_tolerance(
                operator, self.basis, self.backend, self._key, tolerance
            )
            self.basis = self.basis[:rank]
        self.spectrum = sketch.decompose(operator, self.basis, self.backend, rule)
        self._key[1] += 1
        return 2 * rank

    def blank_unless_finite(self, may_wait: bool) -> None:
        """Every number of a sketch that is not finite becomes zero, its damping too."""
        assert self.spectrum is not None
        spoilt = ~self.spectrum.eigenvalues[0].isfinite()
        if may_wait and not spoilt:
            return
        for value in (self.basis, *self.spectrum, *self._coordinates.factors()):
            value.masked_fill_(spoilt, 0)

    def drop_if_missed(self, gradient: Tensor, norm: Tensor) -> None:
        """Null the directions if they are dear to apply and hold little of a later `gradient`.

        Factored coordinates cost about as much as a gradient, and span one batch's activations.
        """
        assert self.spectrum is not None
        if self._coordinates.factors():
            rotation = self.spectrum.rotation
            held = (rotation @ self._overlaps(gradient)[1]).square().sum()
            rotation.masked_fill_(held < LEAST_HELD * norm.square(), 0)

    def limit_flat_step(self, gradient: Tensor, norm: Tensor, radius: Tensor) -> None:
        """Raise γ until the part of `gradient` that meets no curvature moves at most `radius`."""
        assert self.spectrum is not None
        values, rotation, _, damping, _ = self.spectrum
        curved = (rotation @ self._overlaps(gradient)[1]) * (values.abs() > damping)
        flat = (norm.square() - curved.square().sum()).clamp_min(0).sqrt()
        self.spectrum = woodbury(values, rotation, damping.maximum(flat / radius), self._complete)

    def _overlaps(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        compact = self._coordinates.restrict(gradient)
        return compact, self.backend.project(self.basis, compact[None])[0]

    def descent(self, gradient: Tensor, norm: Tensor | None = None) -> Combination:
        """−M⁻¹ gradient, for one pass over the basis now and one when the result is used.

        Given the gradient's `norm`, the result carries a bound on its elements.
        """
        assert self.spectrum is not None
        compact, overlaps = self._overlaps(gradient)
        weights = self.spectrum.core @ overlaps
        complement = self.spectrum.complement[None]
        bound = None
        if norm is not None:
            # No row of the basis is longer than about 1.
            bound = 2 * weights.abs().sum() + complement[0] * norm.clamp_min(1.0)
        coefficients = -torch.cat((weights, complement))
        return replace(self._combine(coefficients, gradient, compact), bound=bound)

    def root_core(self, damping: Tensor) -> Tensor:
        """K such that √γ M^(−1/2) = I − Qᵀ K Q, for this γ in place of the sketch's own."""
        assert self.spectrum is not None
        values, rotation = self.spectrum[:2]
        shrink = 1 - (damping / (values.abs() + damping)).sqrt()
        return rotation.T @ (shrink[:, None] * rotation)

    def flatten(self, vector: Tensor, core: Tensor, out: Tensor) -> Tensor:
        """out ← (I − Qᵀ core Q) vector"""
        compact, overlaps = self._overlaps(vector)
        coefficients = torch.nn.functional.pad(core @ -overlaps, (0, 1), value=1.0)
        return self._combine(coefficients, vector, compact).dense(self.backend, out)

    def _combine(self, coefficients: Tensor, vector: Tensor, compact: Tensor) -> Combination:
        """coefficients[:-1] Q + coefficients[-1] vector, in flat coordinates."""
        if self._coordinates.is_identity:
            return Combination(self.basis, coefficients, vector)
        padded = torch.nn.functional.pad(coefficients[:-1], (0, 1))
        correction = Combination(self.basis, padded, compact).dense(self.backend)
        lifted = self._coordinates.lift(correction)[None]
        return Combination(
            lifted, torch.nn.functional.pad(coefficients[-1:], (1, 0), value=1.0), vector
        )

    def _reserve(self, rows: int, length: int, dtype: torch.dtype) -> None:
        held = self._storage
        if rows > held.shape[0] or length > held.shape[1] or dtype != held.dtype:
            # The old block goes first, so that there are never two.
            self._storage = self.basis = held = held.new_empty(0, 0)
            self._storage = empty_block(rows, length, dtype, held.device)
        self.basis = self._storage[:rows, :length]

    def state_dict(self) -> dict[str, Any]:
        if self.spectrum is None:
            return {"key": self._key}
        return {
            "key": self._key,
            "basis": self.basis,
            "coordinates": self._coordinates.state_dict(),
            "spectrum": self.spectrum._asdict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = self._key.device
        self._key.copy_(state["key"])
        if "basis" in state:
            rows, length = state["basis"].shape
            self._reserve(rows, length, state["basis"].dtype)
            self.basis.copy_(state["basis"])
            self._coordinates = Coordinates.from_state_dict(state["coordinates"], device)
            self.spectrum = Spectrum(
                **{name: value.to(device, copy=True) for name, value in state["spectrum"].items()}
            )
