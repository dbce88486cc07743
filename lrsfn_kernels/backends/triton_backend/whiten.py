"""Whitening by symmetric elimination with complete pivoting: r steps, all in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from lrsfn_kernels.backends.triton_backend.chip import Chip
from lrsfn_kernels.backends.triton_backend.shapes import SMALL, shape_for
from lrsfn_kernels.backends.triton_backend.square import is_finite, load_square, store_rows


@triton.jit
def whitener_of(gram: tensor, rank: tensor, floor: tensor, cutoff: tensor) -> tl.tuple:
    """The rows of W, and their places in pivot order. Row operations E keep `gram` = E G Eᵀ."""
    lanes = tl.arange(0, gram.shape[0])
    rows, columns = lanes[:, None], lanes[None, :]
    finite = is_finite(gram)
    gram = tl.where(finite, gram, 0.0)
    combinations = tl.where(rows == columns, 1.0, 0.0).to(tl.float64)
    diagonal = tl.sum(gram * combinations, 0)
    stretches = tl.full(lanes.shape, 0.0, tl.float64)
    places = tl.where(lanes < rank, -1, lanes)
    step, kept = rank * 0, rank > 0
    while step < rank:
        largest = tl.max(tl.where(places < 0, diagonal, -float("inf")))
        chosen = tl.min(tl.where((places < 0) & (diagonal == largest), lanes, rank))
        combination = tl.sum(tl.where(rows == chosen, combinations, 0.0), 0)
        squared_length = tl.sum(combination * combination)
        kept &= largest > cutoff * squared_length
        inverse = tl.where(kept, 1 / tl.maximum(largest, floor * squared_length), 0.0)
        stretches = tl.where(lanes == chosen, tl.sqrt(inverse), stretches)
        places = tl.where(lanes == chosen, step, places)

        # Below the floor the couplings are rounding, and eliminating them would amplify it.
        coupling = tl.where(places < 0, tl.sum(tl.where(rows == chosen, gram, 0.0), 0), 0.0)
        multiples = coupling * tl.where(largest < floor * squared_length, 0.0, inverse)
        gram -= multiples[:, None] * coupling[None, :]
        diagonal -= multiples * coupling
        combinations -= multiples[:, None] * combination[None, :]
        step += 1
    return tl.where(finite, stretches[:, None] * combinations, float("nan")), places


@triton.jit(do_not_specialize=["whitener", "gram", "rank"])
def whiten_kernel(
    whitener: tensor,
    gram: tensor,
    rank: tl.int32,
    floor: tl.float64,
    cutoff: tl.float64,
    SIZE: tl.constexpr,
) -> None:
    rows, places = whitener_of(load_square(gram, rank, SIZE), rank, floor, cutoff)
    store_rows(whitener, rows, places, rank)


def whiten(chip: Chip, gram: Tensor, floor: float, cutoff: float) -> Tensor:
    shape, whitener = shape_for(SMALL, len(gram)), torch.empty_like(gram)
    arguments = whitener, gram, len(gram), float(floor), float(cutoff)
    chip.launch(whiten_kernel, (1,), *arguments, SIZE=shape.tile, num_warps=shape.warps)
    return whitener
