"""The cost model. Every choice of path is made here, from shapes alone, so that runs repeat.

Work is counted in multiply-adds of a wide matrix product.
"""

import functools

import torch

# What an operator is expected to be asked for, when that is not known: a sketch of rank 40.
USUAL_PRODUCTS = 80
# A weight below this size is cheaper to carry than to factor.
SMALLEST_COMPACT = 1 << 14
# One element's trip through the cache, and one call into torch.
_ELEMENT, _CALL = 20, 400_000
# Probes, Gram matrices, transforms and projections, per coordinate and row of the block.
_ALGEBRA = 250
# A tensor for a chunk of rows should stay this small on a CPU, so that a few fit in the cache.
_CACHED_ELEMENTS = 3 << 18
# From this size, one row makes a long enough call on a CPU, and vmap's copies only cost.
LOOPED_ELEMENTS = 1 << 14
# Likewise for the work of one row's convolution.
LOOPED_CONVOLUTION = 1 << 22
# oneDNN's matrix product is up to twice as fast as BLAS, but takes 10 µs to start.
SMALLEST_ONEDNN = 1 << 20
# It serves this many shapes of a model's graph: enough for a short last batch and a Hessian batch.
ONEDNN_GRAPHS = 4


@functools.cache
def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether it is there, and faster than BLAS."""
    fast = (
        torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )
    return fast and device.type == "cpu" and dtype == torch.float32


def batched_equivalent(products: int, device: torch.device, dtype: torch.dtype) -> int:
    """Products that come one at a time share nothing, so on BLAS a trace saves them little."""
    return products // 8 if device.type == "cpu" and not has_onednn(device, dtype) else products


def working_elements(device: torch.device) -> int:
    """How many numbers a product may hold beside the block."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 32
    return 1 << 28


def trace_elements(device: torch.device, elements: int) -> int:
    """How many numbers a trace may keep, for a loss whose tensors hold `elements`."""
    # Autograd itself needs two or three times the loss's tensors.
    return max(working_elements(device), 3 * elements)


def operations_in(node_name: str) -> int:
    """How many simple operations a node counts as, by the length of its second derivative."""
    return 10 if "Norm" in node_name or "Convolution" in node_name else 1


def tracing_pays(
    device: torch.device, operations: int, elements: int, weights: int, products: int
) -> bool:
    """Tracing costs a few products, and a fixed time for each operation of the loss."""
    # That time is the host's, and a GPU gets through far more elements meanwhile.
    fixed = 250_000 if device.type == "cpu" else 4_000_000
    return (products - 4) * (elements + 8 * weights) >= fixed * operations


def traced_chunk(
    device: torch.device, calls: int, sizes: list[int], work: int, weights: int, peak: int
) -> int:
    """Rows to run at once: enough to share each call and each read of the `weights` among them.

    `sizes` are the tensors that one row makes, and `peak` is the most that it holds at a time.
    """
    fitting = max(working_elements(device) // max(peak, 1), 1)
    if device.type != "cpu" or not sum(sizes):
        return fitting
    typical = sum(size * size for size in sizes) // sum(sizes)
    shared, own = calls * _CALL + 2 * weights * _ELEMENT, work + sum(sizes) * _ELEMENT
    return max(min(max(_CACHED_ELEMENTS // typical, 20 * shared // own), fitting), 1)


def autograd_chunk(device: torch.device, elements: int, widest: int) -> int:
    """Rows under one vmap, for a loss whose tensors hold `elements` in all. One means a loop."""
    fitting = max(working_elements(device) // (8 * max(elements, 1)), 1)
    if device.type != "cpu":
        return fitting
    return min(_CACHED_ELEMENTS // max(widest, 1), fitting) if widest < 4 * LOOPED_ELEMENTS else 1


def compact_size(rows: int, columns: int, row_span: int, column_span: int) -> int:
    return row_span * rows + column_span * (columns - row_span)


def compact_pays(rows: int, columns: int, row_span: int, column_span: int) -> bool:
    """For a weight whose products have `row_span` fixed rows and `column_span` fixed columns."""
    if rows * columns < SMALLEST_COMPACT or row_span >= columns or column_span >= rows:
        return False
    flat = rows * columns * (2 * (row_span + column_span) + _ALGEBRA)
    products = (row_span + column_span) * row_span * rows
    products += column_span * (column_span + 2 * row_span) * columns
    # Thin products run at about half speed; factoring is shared by all of a sketch's rows.
    factoring = row_span**2 * columns + column_span**2 * rows
    size = compact_size(rows, columns, row_span, column_span)
    return 4 * products + factoring + size * _ALGEBRA < flat


def unfolding_pays(rows: int, columns: int, channels: int) -> bool:
    """Whether to unfold a constant into this matrix, and convolve by a product to `channels`."""
    return channels >= 16 and columns >= 8 and rows * columns <= 1 << 21


def cut_pays(size: int, saved_work: int, rank: int) -> bool:
    """Whether pairing a layer's `size` outputs directly beats the products that carry them on."""
    return saved_work > size * (4 * rank + 4 * _ELEMENT)
