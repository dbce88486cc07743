"""Working memory for the second pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lrsfn_kernels.blocks import empty_block


def scratch_rows(block: Tensor, length: int) -> int:
    """How many rows of `length` fit in a quarter of the block, or in a size too small to matter."""
    return min(max(max(block.numel() // 4, 1 << 23) // max(length, 1), 1), len(block))


class Scratch:
    """A CPU pays a page fault for all new memory. A GPU's allocator has a cache of its own."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._kept: list[Tensor] = []

    def blocks(self, shapes: Sequence[tuple[int, int]], keep: int) -> list[Tensor]:
        """Uninitialised blocks, which the next call reuses if they hold at most `keep` numbers."""
        if [block.shape for block in self._kept] == list(shapes):
            return self._kept
        self._kept = []
        blocks = [empty_block(*shape, self._dtype, self._device) for shape in shapes]
        if self._device.type == "cpu" and sum(block.numel() for block in blocks) <= keep:
            self._kept = blocks
        return blocks
