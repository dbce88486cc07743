"""Steering glibc's heap, which holds a CPU's tensors. Elsewhere this does nothing."""

import ctypes
import functools

import torch


@functools.cache
def keep() -> None:
    """glibc returns freed memory to the system beyond twice the largest block yet freed.

    Freeing one large block raises that mark, which spares each chunk its page faults.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def release() -> None:
    """Return free pages to the system. Using them again costs page faults."""
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
