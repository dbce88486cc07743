"""Whitening, the eigenproblem and the Woodbury core in one launch."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from lrsfn_kernels.backends.interface import NULL_DIRECTION, Spectrum
from lrsfn_kernels.backends.triton_backend.chip import Chip
from lrsfn_kernels.backends.triton_backend.eigh import diagonalize, new_scratch
from lrsfn_kernels.backends.triton_backend.shapes import SMALL, shape_for
from lrsfn_kernels.backends.triton_backend.square import load_square, load_symmetric, store_rows
from lrsfn_kernels.backends.triton_backend.tiles import add_product
from lrsfn_kernels.backends.triton_backend.whiten import whitener_of


@triton.jit
def _product(left: tensor, right: tensor) -> tensor:
    return add_product(tl.full(left.shape, 0.0, tl.float64), left, right)


@triton.jit(do_not_specialize=["gram", "compressed", "rule", "rank", "complete"])
def spectrum_kernel(
    eigenvalues: tensor,
    rotation: tensor,
    core: tensor,
    scalars: tensor,
    gram: tensor,
    compressed: tensor,
    rule: tensor,
    rank: tl.int32,
    complete: tl.int32,
    null: tl.float64,
    scratch: tensor,
    SIZE: tl.constexpr,
) -> None:
    whitener, _ = whitener_of(load_square(gram, rank, SIZE), rank, null, null)
    half = _product(whitener, load_symmetric(compressed, rank, SIZE))
    values, rows, places = diagonalize(_product(half, tl.trans(whitener)), whitener, rank, scratch)
    tl.store(eigenvalues + places, values, places < rank)
    store_rows(rotation, rows, places, rank)

    size = tl.abs(values)
    by_smallest = tl.load(rule + 1) * tl.sum(tl.where(places == rank - 1, size, 0.0))
    by_largest = tl.load(rule + 2) * tl.sum(tl.where(places == 0, size, 0.0))
    relative = tl.maximum(by_smallest, by_largest)
    damping = tl.where(tl.load(rule) > relative, tl.load(rule), relative)  # keeps a NaN
    tl.store(scalars, damping)
    tl.store(scalars + 1, tl.where(complete != 0, 0.0, 1 / damping))
    gain = tl.where(complete != 0, 1 / (size + damping), -size / (size + damping) / damping)
    gain = tl.where(places < rank, gain, 0.0)
    store_rows(core, _product(tl.trans(rows), gain[:, None] * rows), tl.arange(0, SIZE), rank)


def spectrum(
    chip: Chip, gram: Tensor, compressed: Tensor, rule: Tensor, complete: bool
) -> Spectrum:
    rank, shape = len(gram), shape_for(SMALL, len(gram))
    values, scalars = gram.new_empty(rank), gram.new_empty(2)
    rotation, core = gram.new_empty(rank, rank), gram.new_empty(rank, rank)
    chip.launch(
        spectrum_kernel,
        (1,),
        *(values, rotation, core, scalars, gram, compressed, rule, rank, int(complete)),
        *(NULL_DIRECTION, new_scratch(gram, shape.tile)),
        SIZE=shape.tile,
        num_warps=shape.warps,
    )
    return Spectrum(values, rotation, core, scalars[0], scalars[1])
