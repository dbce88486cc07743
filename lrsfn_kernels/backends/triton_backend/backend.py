"""The backend interface over the kernels of this package."""

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from lrsfn_kernels.backends.interface import Spectrum
from lrsfn_kernels.backends.torch_backend import Composed, TorchBackend
from lrsfn_kernels.backends.triton_backend.chip import Chip
from lrsfn_kernels.backends.triton_backend.eigh import eigh
from lrsfn_kernels.backends.triton_backend.gram import gram
from lrsfn_kernels.backends.triton_backend.probes import fill_probes
from lrsfn_kernels.backends.triton_backend.project import project
from lrsfn_kernels.backends.triton_backend.shapes import ONE_PROGRAM_RANK
from lrsfn_kernels.backends.triton_backend.spectrum import spectrum
from lrsfn_kernels.backends.triton_backend.transform import transform
from lrsfn_kernels.backends.triton_backend.update import update
from lrsfn_kernels.backends.triton_backend.whiten import whiten

_TWIN = TorchBackend()


class TritonBackend(Composed):
    name = "triton"

    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self.fill_probes = functools.partial(fill_probes, chip)
        self.transform = functools.partial(transform, chip)
        self.project = functools.partial(project, chip)
        self.update = functools.partial(update, chip)
        # Two thin matrix products a layer around torch's own fused Adam.
        self.adam = _TWIN.adam

    def has_fast_float64(self, device: torch.device) -> bool:
        return self._chip.fast_float64

    def row_peaks(self, block: Tensor) -> Tensor:
        # torch's reduction already takes a single pass.
        return torch.linalg.vector_norm(block, math.inf, dim=1).double()

    def gram(self, block: Tensor, scales: Tensor, wide: bool) -> Tensor:
        return gram(replace(self._chip, fast_float64=True) if wide else self._chip, block, scales)

    def whiten(self, gram: Tensor, floor: float, cutoff: float) -> Tensor:
        if len(gram) > ONE_PROGRAM_RANK:
            return _TWIN.whiten(gram, floor, cutoff)
        return whiten(self._chip, gram, floor, cutoff)

    def eigh(self, small: Tensor) -> tuple[Tensor, Tensor]:
        return _TWIN.eigh(small) if len(small) > ONE_PROGRAM_RANK else eigh(self._chip, small)

    def spectrum(self, gram: Tensor, compressed: Tensor, rule: Tensor, complete: bool) -> Spectrum:
        if len(gram) > ONE_PROGRAM_RANK:
            return _TWIN.spectrum(gram, compressed, rule, complete)
        return spectrum(self._chip, gram, compressed, rule, complete)
