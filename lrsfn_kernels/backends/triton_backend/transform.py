"""block ← matrix (diag(scales) block), in place.

A program owns every row of its strips. Each element is loaded by one thread, and each store depends
on every load of its column, so no barrier is needed. One would also stop Triton from prefetching.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from lrsfn_kernels.backends.triton_backend.chip import Chip
from lrsfn_kernels.backends.triton_backend.gram import gram
from lrsfn_kernels.backends.triton_backend.shapes import (
    FUSED_GRAM_RANK,
    ONE_PROGRAM_RANK,
    TALL_DEPTH,
    TALL_TRANSFORM,
    TRANSFORM,
    shape_for,
)
from lrsfn_kernels.backends.triton_backend.tiles import (
    add_gram,
    add_product,
    as_operand,
    load_scales,
    load_tile,
    locate,
    narrow,
    store_gram,
    strip_columns,
    zero_tiles,
)


@triton.jit(do_not_specialize=["rank", "matrix", "scales", "steps"])
def transform_kernel(
    partials: tensor,
    block: tensor,
    stride: tl.int64,
    rank: tl.int32,
    matrix: tensor,
    scales: tensor,
    length: tl.int64,
    steps: tl.int32,
    PRODUCT: tl.constexpr,
    TILE: tl.constexpr,
    COUNT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `partials`, also sums the Gram matrix of the rows as they are stored."""
    rows = tl.arange(0, TILE)
    factors, weights = (), ()  # type: tuple, tuple
    for i in tl.static_range(COUNT):
        factors += (load_scales(scales, rows + i * TILE, rank, block),)
        for j in tl.static_range(COUNT):
            weight = load_tile(matrix, rank, rows + i * TILE, rank, rows + j * TILE, rank)
            weights += (weight.to(PRODUCT),)

    totals = zero_tiles(TILE, TILE, COUNT * (COUNT + 1) // 2)
    for step in range(steps):
        columns = strip_columns(step, COLUMNS, 0)
        tiles = ()  # type: tuple
        for j in tl.static_range(COUNT):
            tile = load_tile(block, stride, rows + j * TILE, rank, columns, length)
            tiles += ((tile * factors[j]).to(PRODUCT),)
        stored = ()  # type: tuple
        for i in tl.static_range(COUNT):
            mixed = tl.full((TILE, COLUMNS), 0.0, PRODUCT)
            for j in tl.static_range(COUNT):
                mixed = add_product(mixed, weights[i * COUNT + j], tiles[j])
            rounded = narrow(mixed, block.dtype.element_ty)
            addresses, inside = locate(block, stride, rows + i * TILE, rank, columns, length)
            tl.store(addresses, rounded, inside)
            stored += (as_operand(rounded).to(PRODUCT),)
        if partials is not None:
            totals = add_gram(totals, stored, COUNT)
    if partials is not None:
        store_gram(partials, totals, rank, TILE, COUNT)


@triton.jit(do_not_specialize=["rank", "matrix", "scales", "steps"])
def tall_transform_kernel(
    block: tensor,
    stride: tl.int64,
    rank: tl.int32,
    matrix: tensor,
    scales: tensor,
    length: tl.int64,
    steps: tl.int32,
    PRODUCT: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """For a matrix too large to keep on the chip: it streams from the L2 cache for each strip."""
    rows, columns = tl.arange(0, TILE), strip_columns(0, COLUMNS, 0)
    mixed = tl.full((TILE, COLUMNS), 0.0, PRODUCT)
    for step in range(steps):
        inner = step * DEPTH + tl.arange(0, DEPTH)
        tile = load_tile(block, stride, inner, rank, columns, length)
        tile *= load_scales(scales, inner, rank, block)
        weight = load_tile(matrix, rank, rows, rank, inner, rank)
        mixed = add_product(mixed, weight.to(PRODUCT), tile.to(PRODUCT))
    addresses, inside = locate(block, stride, rows, rank, columns, length)
    tl.store(addresses, narrow(mixed, block.dtype.element_ty), inside)


def _transform_tall(chip: Chip, block: Tensor, matrix: Tensor, scales: Tensor) -> None:
    rank, length = block.shape
    shape = chip.fit(shape_for(TALL_TRANSFORM, rank))
    chip.launch(
        tall_transform_kernel,
        (-(-length // shape.columns),),
        *(block, block.stride(0), rank, matrix, scales, length),
        chip.loop_bound(-(-rank // TALL_DEPTH)),
        PRODUCT=chip.product_type(block.dtype),
        DEPTH=TALL_DEPTH,
        TILE=shape.tile,
        COLUMNS=shape.columns,
        num_warps=shape.warps,
        num_stages=shape.stages,
    )


def transform(chip: Chip, block: Tensor, matrix: Tensor, scales: Tensor) -> Tensor:
    rank = len(block)
    if rank > ONE_PROGRAM_RANK:
        _transform_tall(chip, block, matrix, scales)
        return gram(chip, block, torch.ones_like(scales))
    spans = chip.spans(TRANSFORM, block)
    fused = rank <= FUSED_GRAM_RANK
    partials = matrix.new_empty(spans[-1].slots.stop, rank, rank) if fused else None
    for span in spans:
        chip.launch(
            transform_kernel,
            (span.programs,),
            None if partials is None else partials[span.slots],
            *(block[:, span.columns], block.stride(0), rank, matrix, scales),
            *(span.length, span.steps),
            PRODUCT=chip.product_type(block.dtype),
            **span.shape.options(),
        )
    return gram(chip, block, torch.ones_like(scales)) if partials is None else partials.sum(0)
