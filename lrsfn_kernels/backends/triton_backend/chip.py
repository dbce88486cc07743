"""The device that kernels run on, and how a pass over a block is spread across it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lrsfn_kernels.backends.triton_backend.shapes import Shape, Shapes, shape_for

# Other chips run float64 at 1/32 of their float32 rate or less.
FAST_FLOAT64 = ((8, 0), (9, 0), (10, 0))
# Left to itself, ptxas may spill to save registers. Triton's default for fused multiply-adds
# depends on its version.
COMPILER_OPTIONS = {"maxnreg": 255, "enable_fp_fusion": True}
# Triton loads 16 bytes at a time only if the address, the stride and the bound of the mask are all
# multiples of this.
_ALIGNMENT = 16
# From this length on, wide loads save more than a second launch for the ragged end costs.
SPLIT_LENGTH = 1 << 18
# A program's partial sums should be small beside the strips that it reads.
_FEWEST_STEPS = 8
# The interpreter's cost is per operation, whatever the size of a tile.
_INTERPRETED_COLUMNS = 1024


class Span(NamedTuple):
    """One launch of a pass: program p takes strips p, p + programs, ... of these columns."""

    shape: Shape
    columns: slice
    slots: slice  # of the partial sums, one for each program
    programs: int
    sharers: int  # programs on each strip, when one cannot hold all pairs of rows
    length: int
    steps: Any


def _is_aligned(block: Tensor) -> bool:
    return block.data_ptr() % _ALIGNMENT == 0 and block.stride(0) % _ALIGNMENT == 0


@dataclass(frozen=True)
class Chip:
    device: torch.device
    processors: int
    fast_float64: bool
    widen_strips: bool = False  # for the interpreter

    def product_type(self, dtype: torch.dtype) -> Any:
        return tl.float64 if self.fast_float64 or dtype == torch.float64 else tl.float32

    def fit(self, shape: Shape) -> Shape:
        return shape._replace(columns=_INTERPRETED_COLUMNS) if self.widen_strips else shape

    def loop_bound(self, count: int) -> Any:
        """`count` for a kernel's `range`; Triton 3.6 cannot interpret a run-time bound."""
        return tl.constexpr(count) if triton.knobs.runtime.interpret else count

    def spans(self, shapes: Shapes, block: Tensor, left: Tensor | None = None) -> list[Span]:
        """The launches of a pass over `block`, and over the rows of `left` beside it."""
        rank, length = block.shape
        edge = length - length % _ALIGNMENT
        aligned = _is_aligned(block) and (left is None or _is_aligned(left))
        wide = (block.dtype == torch.bfloat16 and shapes.bfloat16) or shapes.aligned
        if aligned and edge == length:
            parts = [(wide, 0, length)]
        elif aligned and length >= SPLIT_LENGTH:
            parts = [(wide, 0, edge), (shapes.unaligned, edge, length)]
        else:
            parts = [(shapes.unaligned, 0, length)]

        spans, slot = [], 0
        for table, start, stop in parts:
            shape = self.fit(shape_for(table, rank).for_itemsize(block.itemsize))
            sharers = 1 if left is None else -(-len(left) // shape.tile) * -(-rank // shape.rows)
            strips = -(-(stop - start) // shape.columns)
            resident = self.processors * shape.resident // sharers
            programs = max(min(strips // _FEWEST_STEPS, resident), 1)
            steps = self.loop_bound(-(-strips // programs))
            columns, slots = slice(start, stop), slice(slot, slot + programs)
            spans.append(Span(shape, columns, slots, programs, sharers, stop - start, steps))
            slot += programs
        return spans

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        # Triton launches on the current stream of the current device, wherever the tensors are.
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            kernel[grid](*arguments, **options, **COMPILER_OPTIONS)


def describe(device: torch.device) -> Chip:
    if triton.knobs.runtime.interpret:
        if device.type != "cpu":
            raise RuntimeError("TRITON_INTERPRET=1 is set, which serves only CPU tensors")
        return Chip(device, processors=1, fast_float64=True, widen_strips=True)
    if device.type != "cuda":
        raise RuntimeError("it needs a CUDA device, or TRITON_INTERPRET=1 on the CPU")
    properties = torch.cuda.get_device_properties(device)
    capability = (properties.major, properties.minor)
    if capability < (8, 0):
        raise RuntimeError(f"Triton needs compute capability 8.0, and this GPU has {capability}")
    return Chip(device, properties.multi_processor_count, capability in FAST_FLOAT64)
