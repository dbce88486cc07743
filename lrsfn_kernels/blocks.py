"""Allocation of blocks, and of the small tensors that carry scalars to a kernel."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

# Rows start on 64-byte lines, which both vector loads and Triton's alignment hints need.
_ROW_ALIGNMENT = 32
_NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64, torch.int64: np.int64}


class BlockMemoryError(MemoryError, torch.OutOfMemoryError):
    """A block does not fit on its device."""


def empty_block(rows: int, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised (rows, length) block with aligned rows. Raises BlockMemoryError."""
    # An odd multiple keeps the rows of a power-of-two length out of each other's cache sets.
    stride = (-(-length // _ROW_ALIGNMENT) | 1) * _ROW_ALIGNMENT
    size = rows * stride * dtype.itemsize
    try:
        if device.type != "cpu" or size == 0:
            return torch.empty(rows, stride, dtype=dtype, device=device)[:, :length]
        # The system may grant more than it has, and kill the process on first use.
        if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise MemoryError
        # NumPy asks for huge pages, which make the first touch and strided passes cheaper.
        raw = np.empty(size + 64, np.uint8)
        start = -raw.ctypes.data % 64
        return torch.from_numpy(raw[start : start + size]).view(dtype).view(rows, -1)[:, :length]
    except (MemoryError, torch.OutOfMemoryError):
        # Lightning's and Accelerate's batch-size finders know the error by torch's own words.
        cause = f"{device.type.upper()} out of memory."
        if device.type == "cpu":
            cause = "DefaultCPUAllocator: can't allocate memory"
        raise BlockMemoryError(
            f"a block of {rows} x {length:,} {dtype} values takes {size / 1e9:.1f} GB, which does "
            f"not fit on {device}; lower the rank or train fewer parameters ({cause})"
        ) from None


def is_aligned(tensor: Tensor) -> bool:
    """Kernels need whole elements at their own addresses. A mapped file's tensors may not be."""
    return tensor.data_ptr() % tensor.itemsize == 0


def packed(tensor: Tensor) -> Tensor:
    """`tensor` if it is contiguous and aligned, and otherwise a copy that is."""
    if is_aligned(tensor):
        return tensor.contiguous()
    return tensor.clone(memory_format=torch.contiguous_format)


def small_tensor(
    values: float | Sequence[object], device: torch.device, dtype: torch.dtype = torch.float64
) -> Tensor:
    """Host numbers on `device`, without waiting for the work already queued there."""
    # NumPy converts a short list several times sooner than torch.tensor does.
    host = torch.from_numpy(np.array(values, _NUMPY_TYPES[dtype]))
    return (
        host.pin_memory().to(device, non_blocking=True)
        if device.type == "cuda"
        else host.to(device)
    )


def no_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Keeps matrix products in their own dtype, and costs nothing where autocast is off."""
    enabled = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if enabled else nullcontext()


def probe_key(seed: int, draw: int, device: torch.device) -> Tensor:
    """The key of a seed's `draw`-th set of probes. Seeds are taken modulo 2⁶⁴."""
    return small_tensor([(seed + 2**63) % 2**64 - 2**63, draw], device, torch.int64)
