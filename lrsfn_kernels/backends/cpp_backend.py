"""The primitives in C++, for CPU tensors. The extension checks every buffer."""

from collections.abc import Sequence

import _lrsfn_cpp
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack as share

from lrsfn_kernels.backends.interface import NULL_DIRECTION, Moments, Spectrum


def instruction_sets() -> list[str]:
    """Those that this processor runs, best first."""
    return _lrsfn_cpp.instruction_sets()


_empty = torch.empty(0, dtype=torch.float64, device="cpu").new_empty


class CppBackend:
    name = "cpp"

    def __init__(self, instruction_set: str) -> None:
        self._engine = _lrsfn_cpp.Engine(instruction_set, torch._C.__file__)

    def has_fast_float64(self, device: torch.device) -> bool:
        return True

    def fill_probes(self, rows: Tensor, key: Tensor, first_row: int) -> None:
        self._engine.fill_probes(share(rows), share(key), first_row)

    def row_peaks(self, block: Tensor) -> Tensor:
        peaks = _empty(block.shape[0])
        self._engine.row_peaks(share(block), share(peaks))
        return peaks

    def gram(self, block: Tensor, scales: Tensor, wide: bool) -> Tensor:
        gram = _empty(block.shape[0], block.shape[0])
        self._engine.gram(share(block), share(scales), wide, share(gram))
        return gram

    def transform(self, block: Tensor, matrix: Tensor, scales: Tensor) -> Tensor:
        gram = _empty(*matrix.shape)
        self._engine.transform(share(block), share(matrix), share(scales), share(gram))
        return gram

    def project(self, block: Tensor, rows: Tensor) -> Tensor:
        products = _empty(rows.shape[0], block.shape[0])
        self._engine.project(share(block), share(rows), share(products))
        return products

    def dot(self, left: Tensor, right: Tensor) -> float:
        return self._engine.dot(share(left), share(right))

    def correct(
        self,
        vector: Tensor,
        keep: float,
        right: Tensor,
        shift: Tensor | None,
        core: Tensor,
        left: Tensor,
    ) -> tuple[Tensor, Tensor]:
        out, weights = torch.empty_like(vector), _empty(right.shape[0])
        transposed = core.stride(-1) != 1
        self._engine.correct(
            *(share(vector), keep, share(right), None if shift is None else share(shift)),
            *(share(core.t() if transposed else core), transposed),
            *(share(left), share(weights), share(out)),
        )
        return out, weights

    def whiten(self, gram: Tensor, floor: float, cutoff: float) -> Tensor:
        whitener = _empty(*gram.shape)
        self._engine.whiten(share(gram), floor, cutoff, share(whitener))
        return whitener

    def eigh(self, small: Tensor) -> tuple[Tensor, Tensor]:
        values, vectors = _empty(small.shape[0]), _empty(*small.shape)
        self._engine.eigh(share(small), share(values), share(vectors))
        return values, vectors

    def spectrum(self, gram: Tensor, compressed: Tensor, rule: Tensor, complete: bool) -> Spectrum:
        values, scalars = _empty(gram.shape[0]), _empty(2)
        rotation, core = _empty(*gram.shape), _empty(*gram.shape)
        self._engine.spectrum(
            *map(share, (gram, compressed, rule)),
            NULL_DIRECTION,
            complete,
            *map(share, (values, rotation, core, scalars)),
        )
        return Spectrum(values, rotation, core, *scalars.unbind())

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
        self._engine.update(
            tuple(map(share, targets)),
            *map(share, (rates, block, coefficients, vector)),
            None if scale is None else share(scale),
            None if enabled is None else share(enabled),
        )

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
        self._engine.adam(
            *map(share, (gradient, *moments)),
            sizes,
            tuple(None if factor is None else share(factor) for factor in factors),
            skipped,
            *betas,
            eps,
            None if enabled is None else share(enabled),
        )


def load(device: torch.device) -> CppBackend:
    if device.type != "cpu":
        raise ValueError("it serves CPU tensors only")
    return CppBackend(instruction_sets()[0])
