"""Tensors that hold ordinary values in unusual memory."""

import torch


def misaligned(tensor):
    """A copy one byte past an aligned address, where a mapped file's tensors can lie."""
    if tensor.numel() == 0 or tensor.itemsize == 1:
        return tensor.clone()
    memory = bytearray(tensor.nbytes + 1)
    shifted = torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)
    assert shifted.data_ptr() % tensor.itemsize == 1
    return shifted.copy_(tensor)


def broadcast(tensor):
    """Its first slice, repeated with a stride of zero."""
    return tensor[:1].clone().expand_as(tensor) if tensor.ndim else tensor.clone()
