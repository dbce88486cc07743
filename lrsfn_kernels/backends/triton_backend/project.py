"""Products between the rows of two blocks. Each program sums its strips into a slot of its own."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from lrsfn_kernels.backends.triton_backend.chip import Chip
from lrsfn_kernels.backends.triton_backend.shapes import PROJECT, Shapes
from lrsfn_kernels.backends.triton_backend.tiles import (
    add_product,
    load_scales,
    load_tile,
    locate,
    strip_columns,
    zero_tiles,
)


@triton.jit(do_not_specialize=["partials", "height", "rank", "scales", "steps"])
def project_kernel(
    partials: tensor,
    left: tensor,
    left_stride: tl.int64,
    height: tl.int32,
    block: tensor,
    stride: tl.int64,
    rank: tl.int32,
    scales: tensor,
    length: tl.int64,
    steps: tl.int32,
    PRODUCT: tl.constexpr,
    TILE: tl.constexpr,
    COUNT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Programs that read the same strips are launched together, so that they share the L2 cache.
    groups = (rank + TILE * COUNT - 1) // (TILE * COUNT)
    left_rows = tl.program_id(0) // groups * TILE + tl.arange(0, TILE)
    rows = tl.program_id(0) % groups * TILE * COUNT + tl.arange(0, TILE)
    totals = zero_tiles(TILE, TILE, COUNT)
    for step in range(steps):
        columns = strip_columns(step, COLUMNS, 1)
        vectors = load_tile(left, left_stride, left_rows, height, columns, length)
        if scales is not None:
            vectors *= load_scales(scales, left_rows, height, left)
        sums = ()  # type: tuple
        for i in tl.static_range(COUNT):
            tile = load_tile(block, stride, rows + i * TILE, rank, columns, length)
            if scales is not None:
                tile *= load_scales(scales, rows + i * TILE, rank, block)
            sums += (add_product(totals[i], vectors.to(PRODUCT), tl.trans(tile.to(PRODUCT))),)
        totals = sums

    slot = partials + tl.program_id(1).to(tl.int64) * height * rank
    for i in tl.static_range(COUNT):
        addresses, inside = locate(slot, rank, left_rows, height, rows + i * TILE, rank)
        tl.store(addresses, totals[i], inside)


def row_products(
    chip: Chip, shapes: Shapes, left: Tensor, block: Tensor, scales: Tensor | None
) -> Tensor:
    """left blockᵀ, with the rows of both multiplied by `scales`."""
    height, rank = len(left), len(block)
    if height == 0 or rank == 0:
        return block.new_empty(height, rank, dtype=torch.float64)
    spans = chip.spans(shapes, block, left)
    partials = block.new_empty(spans[-1].slots.stop, height, rank, dtype=torch.float64)
    for span in spans:
        chip.launch(
            project_kernel,
            (span.sharers, span.programs),
            *(partials[span.slots], left[:, span.columns], left.stride(0), height),
            *(block[:, span.columns], block.stride(0), rank, scales, span.length, span.steps),
            PRODUCT=chip.product_type(block.dtype),
            **span.shape.options(),
        )
    return partials.sum(0)


def project(chip: Chip, block: Tensor, rows: Tensor) -> Tensor:
    if len(rows) == 1:  # its stride is arbitrary, and must not cost the block its wide loads
        rows = rows.as_strided(rows.shape, (0, 1))
    return row_products(chip, PROJECT, rows, block, None)
