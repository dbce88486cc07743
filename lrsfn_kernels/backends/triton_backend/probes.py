"""Probes from a counter: the hash of `torch_backend.probe_bits`, in 32-bit words."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from lrsfn_kernels.backends.triton_backend.chip import Chip
from lrsfn_kernels.backends.triton_backend.shapes import PROBES
from lrsfn_kernels.backends.triton_backend.tiles import narrow


@triton.jit
def _mix(word: tensor, salt: tensor) -> tensor:
    word = (word ^ (word >> 16)) * 0x21F0AAAD ^ salt
    word = (word ^ (word >> 15)) * 0x735A2D97
    return word ^ (word >> 15)


@triton.jit(do_not_specialize=["length", "first_row", "key", "count"])
def probes_kernel(
    rows: tensor,
    stride: tl.int64,
    length: tl.int64,
    key: tensor,
    first_row: tl.int64,
    count: tl.int32,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    probe = (row + first_row).to(tl.uint32)
    offset, salt = _mix(probe + 0x1B873593, 0), _mix(probe + 0x3C6EF372, 0)
    for word in tl.static_range(4):
        offset = _mix(offset ^ (tl.load(key + word // 2) >> word % 2 * 32).to(tl.uint32), salt)
        salt = _mix(salt, offset)

    # COLUMNS divides 2³², so a strip's columns share their upper word.
    start, lanes = tl.program_id(0).to(tl.int64) * COLUMNS, tl.arange(0, COLUMNS)[None, :]
    counters = start.to(tl.uint32) + offset + lanes.to(tl.uint32)
    bits = _mix(counters, salt ^ (start >> 32).to(tl.uint32))
    values = ((bits >> 8 | 1).to(tl.int32) - (1 << 23)).to(tl.float32) * 2.0**-23
    values = narrow(values, rows.dtype.element_ty)
    addresses = rows + row * stride + start + lanes
    if start + COLUMNS <= length:  # with no mask along the row, the stores are 16 bytes wide
        tl.store(addresses, values, row < count)
    else:
        tl.store(addresses, values, (row < count) & (start + lanes < length))


def fill_probes(chip: Chip, rows: Tensor, key: Tensor, first_row: int) -> None:
    count, length = rows.shape
    shape = chip.fit(PROBES)
    tile = 64 if chip.widen_strips else shape.tile
    chip.launch(
        probes_kernel,
        (-(-length // shape.columns), -(-count // tile)),
        *(rows, rows.stride(0), length, key, first_row, count),
        TILE=tile,
        COLUMNS=shape.columns,
        num_warps=shape.warps,
    )
