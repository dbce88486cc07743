"""The Woodbury apply fused with the weight update: one launch for all targets of one dtype."""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from lrsfn_kernels.backends.triton_backend.chip import Chip
from lrsfn_kernels.backends.triton_backend.shapes import UPDATE
from lrsfn_kernels.backends.triton_backend.tiles import narrow, widen
from lrsfn_kernels.blocks import small_tensor

# For one target: its first program, its address in elements from the launch's first target, its
# first column, its size, and its row of `rates`.
Entry = tuple[int, int, int, int, int]
_FIELDS = tl.constexpr(5)

# A CUDA graph replays the address of a table, so a table that one has seen is never freed.
_captured_tables: list[Tensor] = []


# Targets start at any column, so loads are 4 bytes a thread and no argument's alignment matters.
@triton.jit(
    do_not_specialize=[
        *("origin", "entries", "rates", "block", "stride", "rank"),
        *("coefficients", "vector", "steps"),
    ],
    do_not_specialize_on_alignment=["scale", "enabled"],
)
def update_kernel(
    origin: tensor,
    table: tensor,
    entries: tl.int32,
    rates: tensor,
    block: tensor,
    stride: tl.int64,
    rank: tl.int32,
    coefficients: tensor,
    vector: tensor,
    scale: tensor,
    enabled: tensor,
    steps: tl.int32,
    PRODUCT: tl.constexpr,
    COUNT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    low, high = program * 0, program * 0 + entries
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * _FIELDS) <= program
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    entry = table + low * _FIELDS
    start, lanes = (program - tl.load(entry)) * COLUMNS, tl.arange(0, COLUMNS)
    width = tl.minimum(tl.load(entry + 3) - start, COLUMNS).to(tl.int32)
    if enabled is not None:
        width = tl.where(tl.load(enabled) != 0, width, 0)
    columns, inside = tl.load(entry + 2) + start + lanes, lanes < width

    direction = tl.full((COLUMNS,), 0.0, PRODUCT)
    addresses = block + columns
    for step in range(steps):
        for i in tl.static_range(COUNT):  # unrolled, to keep COUNT rows in flight
            present = step * COUNT + i < rank
            weight = tl.load(coefficients + step * COUNT + i, present, other=0.0).to(PRODUCT)
            row = tl.load(addresses, lanes < tl.where(present, width, 0), other=0.0)
            direction += weight * widen(row)
            addresses += stride
    direction += tl.load(coefficients + rank).to(PRODUCT) * tl.load(vector + columns, inside)
    if scale is not None:
        direction *= tl.load(scale + columns, inside)

    pair = rates + 2 * tl.load(entry + 4)
    keep, rate = tl.load(pair), tl.load(pair + 1)
    targets = origin + tl.load(entry + 1) + start + lanes
    old = widen(tl.load(targets, lanes < tl.where(keep != 0, width, 0), other=0.0))
    tl.store(targets, narrow(keep * old + rate * direction, origin.dtype.element_ty), inside)


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.lru_cache(maxsize=64)
def _cached_table(entries: tuple[Entry, ...], device: torch.device) -> Tensor:
    if _is_capturing(device):  # the copy would be recorded, not made
        raise RuntimeError(
            "these tensors are updated for the first time while a CUDA graph is being captured; "
            "run the same step once before the capture"
        )
    return small_tensor(entries, device, torch.int64)


def _table(entries: tuple[Entry, ...], device: torch.device) -> Tensor:
    table = _cached_table(entries, device)
    if _is_capturing(device):
        _captured_tables.append(table)
    elif device.type == "cuda":  # the cache may drop it while another stream still reads it
        table.record_stream(torch.cuda.current_stream(device))
    return table


def update(
    chip: Chip,
    targets: Sequence[Tensor],
    rates: Tensor,
    block: Tensor,
    coefficients: Tensor,
    vector: Tensor,
    scale: Tensor | None,
    enabled: Tensor | None,
) -> None:
    shape = chip.fit(UPDATE)
    groups: dict[torch.dtype, list[tuple[int, int, Tensor]]] = {}
    column = 0
    for index, target in enumerate(targets):
        if size := target.numel():
            groups.setdefault(target.dtype, []).append((index, column, target))
            column += size

    for dtype, group in groups.items():
        origin = group[0][2]
        base, entries, programs = origin.data_ptr(), [], 0
        for index, column, target in group:
            address, size = (target.data_ptr() - base) // dtype.itemsize, target.numel()
            entries.append((programs, address, column, size, index))
            programs += -(-size // shape.columns)
        chip.launch(
            update_kernel,
            (programs,),
            *(origin, _table(tuple(entries), block.device), len(entries), rates),
            *(block, block.stride(0), len(block), coefficients, vector, scale, enabled),
            chip.loop_bound(-(-len(block) // shape.tiles)),
            PRODUCT=chip.product_type(block.dtype),
            COUNT=shape.tiles,
            COLUMNS=shape.columns,
            num_warps=shape.warps,
        )
