"""The Gram matrix of a block, from one read of it."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from lrsfn_kernels.backends.triton_backend.chip import Chip
from lrsfn_kernels.backends.triton_backend.project import row_products
from lrsfn_kernels.backends.triton_backend.shapes import (
    GRAM,
    ONE_PROGRAM_RANK,
    TALL_GRAM,
)
from lrsfn_kernels.backends.triton_backend.tiles import (
    add_gram,
    load_scales,
    load_tile,
    store_gram,
    strip_columns,
    zero_tiles,
)


@triton.jit(do_not_specialize=["partials", "rank", "scales", "steps"])
def gram_kernel(
    partials: tensor,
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
    rows = tl.arange(0, TILE)
    factors = ()  # type: tuple
    for i in tl.static_range(COUNT):
        factors += (load_scales(scales, rows + i * TILE, rank, block),)

    totals = zero_tiles(TILE, TILE, COUNT * (COUNT + 1) // 2)
    for step in range(steps):
        columns = strip_columns(step, COLUMNS, 0)
        tiles = ()  # type: tuple
        for i in tl.static_range(COUNT):
            tile = load_tile(block, stride, rows + i * TILE, rank, columns, length)
            tiles += ((tile * factors[i]).to(PRODUCT),)
        totals = add_gram(totals, tiles, COUNT)
    store_gram(partials, totals, rank, TILE, COUNT)


def gram(chip: Chip, block: Tensor, scales: Tensor) -> Tensor:
    rank = len(block)
    if rank > ONE_PROGRAM_RANK:
        return row_products(chip, TALL_GRAM, block, block, scales)
    spans = chip.spans(GRAM, block)
    partials = block.new_empty(spans[-1].slots.stop, rank, rank, dtype=torch.float64)
    for span in spans:
        chip.launch(
            gram_kernel,
            (span.programs,),
            *(partials[span.slots], block[:, span.columns], block.stride(0), rank, scales),
            *(span.length, span.steps),
            PRODUCT=chip.product_type(block.dtype),
            **span.shape.options(),
        )
    return partials.sum(0)
