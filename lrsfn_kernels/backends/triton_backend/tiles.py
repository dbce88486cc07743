"""Pieces that the kernels share: number formats, and strips held as tuples of tiles."""

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def widen(values: tensor) -> tensor:
    """Stored values in their arithmetic type."""
    if values.dtype == tl.bfloat16:
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        values = bits.to(tl.float32, bitcast=True)
    elif values.dtype == tl.float16:
        values = values.to(tl.float32)
    return values


@triton.jit
def as_operand(stored: tensor) -> tensor:
    """`widen` for a tile that goes into a product."""
    values = widen(stored)
    if stored.dtype == tl.bfloat16:
        # Triton 3.6 cannot lower a float64 product that it traces to a 16-bit load; a sum of one
        # term hides the load.
        values = tl.sum(values[:, :, None], 2)
    return values


@triton.jit
def narrow(values: tensor, STORED: tl.constexpr) -> tensor:
    """Round to nearest, ties to even. The interpreter would truncate to bfloat16."""
    if tl.bfloat16 == STORED:
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        values = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        values = values.to(STORED)
    return values


@triton.jit
def add_product(total: tensor, left: tensor, right: tensor) -> tensor:
    """total + left right, never in TF32. Float32 products may be summed into a float64 total."""
    if left.dtype == total.dtype:
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)
    else:
        total += tl.dot(left, right, input_precision="ieee").to(total.dtype)
    return total


@triton.jit
def strip_columns(step: tensor, COLUMNS: tl.constexpr, AXIS: tl.constexpr) -> tensor:
    """Neighbouring programs take neighbouring strips, so that they share pages of memory."""
    strip = step * tl.num_programs(AXIS).to(tl.int64) + tl.program_id(AXIS)
    return strip * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def locate(
    matrix: tensor, stride: tensor, rows: tensor, height: tensor, columns: tensor, width: tensor
) -> tl.tuple:
    """The addresses of a tile, and which of them lie inside the matrix."""
    addresses = matrix + rows.to(tl.int64)[:, None] * stride + columns[None, :]
    return addresses, (rows < height)[:, None] & (columns < width)[None, :]


@triton.jit
def load_scales(scales: tensor, rows: tensor, rank: tensor, block: tensor) -> tensor:
    """A column of factors in the block's arithmetic type."""
    factors = tl.load(scales + rows, rows < rank, other=0.0)
    return factors.to(tl.float64 if block.dtype.element_ty == tl.float64 else tl.float32)[:, None]


@triton.jit
def load_tile(
    block: tensor, stride: tensor, rows: tensor, rank: tensor, columns: tensor, length: tensor
) -> tensor:
    addresses, inside = locate(block, stride, rows, rank, columns, length)
    return as_operand(tl.load(addresses, inside, other=0.0))


@triton.jit
def zero_tiles(HEIGHT: tl.constexpr, WIDTH: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    tiles = ()  # type: tuple
    for _ in tl.static_range(COUNT):
        tiles += (tl.full((HEIGHT, WIDTH), 0.0, tl.float64),)
    return tiles


@triton.jit
def add_gram(totals: tl.tuple, tiles: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    """Add a strip's products to the tiles of a lower triangle, listed row by row."""
    sums = ()  # type: tuple
    for i in tl.static_range(COUNT):
        for j in tl.static_range(i + 1):
            sums += (add_product(totals[i * (i + 1) // 2 + j], tiles[i], tl.trans(tiles[j])),)
    return sums


@triton.jit
def store_gram(
    partials: tensor, totals: tl.tuple, rank: tensor, TILE: tl.constexpr, COUNT: tl.constexpr
) -> None:
    """Write both triangles of this program's (rank, rank) slot."""
    slot = partials + tl.program_id(0) * rank * rank
    for i in tl.static_range(COUNT):
        for j in tl.static_range(i + 1):
            rows = i * TILE + tl.arange(0, TILE)[:, None]
            columns = j * TILE + tl.arange(0, TILE)[None, :]
            total = totals[i * (i + 1) // 2 + j]
            tl.store(slot + rows * rank + columns, total, (rows < rank) & (columns <= rows))
            tl.store(slot + columns * rank + rows, total, (rows < rank) & (columns < rows))
