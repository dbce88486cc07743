"""The primitives in plain torch: the twin of the compiled kernels, for any device with float64."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from lrsfn_kernels.backends.interface import NULL_DIRECTION, Moments, Spectrum, arithmetic_dtype
from lrsfn_kernels.blocks import no_autocast, small_tensor

_WORD = 0xFFFFFFFF
# Temporaries hold this many elements: within the cache on a CPU, few launches elsewhere.
_CPU_SLAB, _DEVICE_SLAB = 1 << 19, 1 << 24
# A CPU's matrix product keeps one running sum, whose error grows with its length.
_CPU_SUM = 8192


def _mix(word: Tensor, salt: Tensor | int = 0) -> Tensor:
    """A bijective 32-bit hash, held in int64. The factors are below 2³¹, so nothing overflows."""
    word = (word ^ (word >> 16)) * 0x21F0AAAD & _WORD ^ salt
    word = (word ^ (word >> 15)) * 0x735A2D97 & _WORD
    return word ^ (word >> 15)


def probe_bits(key: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The 32 random bits of each (row, column) under `key`; every backend computes these."""
    offset, salt = _mix(rows + 0x1B873593), _mix(rows + 0x3C6EF372)
    for word in (key[0], key[0] >> 32, key[1], key[1] >> 32):
        offset = _mix(offset ^ (word & _WORD), salt)
        salt = _mix(salt, offset)
    return _mix((columns + offset[:, None]) & _WORD, salt[:, None] ^ (columns >> 32))


def _slabs(block: Tensor) -> Iterator[slice]:
    rows = max(len(block), 1)
    on_cpu = block.device.type == "cpu"
    width = max(min(_CPU_SLAB // rows, _CPU_SUM) if on_cpu else _DEVICE_SLAB // rows, 1)
    for start in range(0, block.shape[1], width):
        yield slice(start, min(start + width, block.shape[1]))


def _dots(left: Tensor, right: Tensor) -> Tensor:
    """left rightᵀ in float64, which the user's TF32 and autocast settings cannot touch."""
    return left.double() @ right.double().T


def woodbury(values: Tensor, rotation: Tensor, damping: Tensor, complete: bool) -> Spectrum:
    """The spectrum of these Ritz pairs under this damping."""
    size = values.abs()
    complement = torch.zeros_like(damping) if complete else 1 / damping
    gain = 1 / (size + damping) if complete else -size / (size + damping) / damping
    return Spectrum(values, rotation, rotation.T @ (gain[:, None] * rotation), damping, complement)


class Composed:
    """The primitives that follow from `project` and `update`, for a backend that has those."""

    def dot(self: Any, left: Tensor, right: Tensor) -> float:
        return self.project(left[None], right[None]).item()

    def correct(
        self: Any,
        vector: Tensor,
        keep: float,
        right: Tensor,
        shift: Tensor | None,
        core: Tensor,
        left: Tensor,
    ) -> tuple[Tensor, Tensor]:
        sums = self.project(right, vector[None])[0] * keep
        if shift is not None:
            sums += shift
        weights = core @ sums if core.ndim == 2 else core * sums
        out, overwrite = torch.empty_like(vector), small_tensor([[0.0, 1.0]], vector.device)
        coefficients = torch.nn.functional.pad(-weights, (0, 1), value=keep)
        self.update([out], overwrite, left, coefficients, vector, None, None)
        return out, weights


class TorchBackend(Composed):
    name = "torch"

    def has_fast_float64(self, device: torch.device) -> bool:
        return True

    def fill_probes(self, rows: Tensor, key: Tensor, first_row: int) -> None:
        indices = torch.arange(first_row, first_row + len(rows), device=rows.device)
        for slab in _slabs(rows):
            bits = probe_bits(key, indices, torch.arange(slab.start, slab.stop, device=rows.device))
            # Odd multiples of 2⁻²³: exact in float32, symmetric, never zero.
            rows[:, slab] = ((bits >> 8 | 1) - (1 << 23)).float() * 2.0**-23

    def row_peaks(self, block: Tensor) -> Tensor:
        return torch.maximum(block.amax(1), -block.amin(1)).double()

    def gram(self, block: Tensor, scales: Tensor, wide: bool) -> Tensor:
        gram = scales.new_zeros(len(block), len(block))
        for slab in _slabs(block):
            scaled = block[:, slab] * scales[:, None]
            gram += _dots(scaled, scaled)
        return gram

    def transform(self, block: Tensor, matrix: Tensor, scales: Tensor) -> Tensor:
        gram = torch.zeros_like(matrix)
        for slab in _slabs(block):
            block[:, slab] = matrix @ (block[:, slab] * scales[:, None])
            stored = block[:, slab].double()
            gram += _dots(stored, stored)
        return gram

    def project(self, block: Tensor, rows: Tensor) -> Tensor:
        products = block.new_zeros(len(rows), len(block), dtype=torch.float64)
        for slab in _slabs(block):
            products += _dots(rows[:, slab], block[:, slab])
        return products

    def whiten(self, gram: Tensor, floor: float, cutoff: float) -> Tensor:
        values, vectors = self.eigh(gram)
        values = values.abs()
        stretch = torch.where(values <= cutoff, 0.0, values.clamp_min(floor).rsqrt())
        return stretch[:, None] * vectors

    def eigh(self, small: Tensor) -> tuple[Tensor, Tensor]:
        lower = small.tril()
        peak = lower.abs().max()
        unit = torch.where(peak > 0, peak, 1.0)
        values, vectors = torch.linalg.eigh((lower / unit).nan_to_num(0.0))
        order = values.abs().argsort(descending=True, stable=True)
        return torch.where(peak.isfinite(), values[order] * unit, torch.nan), vectors.T[order]

    def spectrum(self, gram: Tensor, compressed: Tensor, rule: Tensor, complete: bool) -> Spectrum:
        whitener = self.whiten(gram, NULL_DIRECTION, NULL_DIRECTION)
        symmetric = compressed.tril() + compressed.tril(-1).T
        values, vectors = self.eigh(whitener @ symmetric @ whitener.T)
        rotation, size = vectors @ whitener, values.abs()
        damping = rule[0].maximum(rule[1] * size[-1]).maximum(rule[2] * size[0])
        return woodbury(values, rotation, damping, complete)

    @torch.no_grad()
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
        step = torch.empty_like(vector)
        for slab in _slabs(block):
            combined = coefficients[:-1] @ block[:, slab].double()
            step[slab] = combined.addcmul_(vector[slab], coefficients[-1])
        if scale is not None:
            step *= scale
        pieces = step.split([target.numel() for target in targets])
        for target, piece, (keep, rate) in zip(targets, pieces, rates, strict=True):
            old = target.view(-1)
            new = torch.where(keep == 0, 0.0, old.to(arithmetic_dtype(block.dtype)) * keep)
            new = (new + rate * piece).to(old.dtype)
            old.copy_(new if enabled is None else torch.where(enabled, new, old))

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
        def shrink(flat: Tensor) -> None:
            for piece, factor in zip(flat.split_with_sizes(sizes), factors, strict=True):
                if factor is not None:
                    rows, factor = piece.view(-1, factor.shape[1]), factor.to(flat.dtype)
                    rows.addmm_(rows @ factor.T, factor, alpha=-1)

        def active(pieces: Sequence[Tensor]) -> list[Tensor]:
            return [piece for index, piece in enumerate(pieces) if index not in skipped]

        with no_autocast(gradient.device):
            shrink(gradient)
            # A step of length one from zero is the direction.
            direction = torch.zeros_like(gradient)
            adam(
                active(direction.split_with_sizes(sizes)),
                active(gradient.split_with_sizes(sizes)),
                active(moments.first.split_with_sizes(sizes)),
                active(moments.second.split_with_sizes(sizes)),
                [],
                active(moments.steps.unbind()),
                fused=True,
                found_inf=None if enabled is None else (~enabled).float(),
                amsgrad=False,
                beta1=betas[0],
                beta2=betas[1],
                lr=1.0,
                weight_decay=0.0,
                eps=eps,
                maximize=False,
            )
            shrink(gradient.copy_(direction))
