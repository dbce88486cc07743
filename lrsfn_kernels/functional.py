"""The public kernels: checked arguments in, plain tensors out."""

import math

import torch
from torch import Tensor

from lrsfn_kernels.backends.interface import BLOCK_DTYPES, MAX_RANK, arithmetic_dtype
from lrsfn_kernels.block_qr import orthonormalize_rows
from lrsfn_kernels.blocks import is_aligned, packed
from lrsfn_kernels.dispatch import get_backend

_FLOAT_DTYPES = (torch.float16, *BLOCK_DTYPES)


def _check(name: str, tensor: object, dimensions: int, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a dense torch.Tensor")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; convert it to one of {dtypes}")
    if tensor.ndim != dimensions:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {dimensions}-D")
    if dimensions == 2 and len(tensor) > MAX_RANK:
        raise ValueError(
            f"{name} has {len(tensor)} rows and the limit is {MAX_RANK}; "
            "vectors are rows here, so a (d, r) matrix needs transposing"
        )


def _as_block(tensor: Tensor) -> Tensor:
    """`tensor` if the kernels can take its rows where they lie, and otherwise a copy."""
    has_rows = tensor.stride(1) == 1 and tensor.stride(0) >= tensor.shape[1]
    return tensor if has_rows and is_aligned(tensor) else packed(tensor)


def orthonormalize(block: Tensor, *, backend: str = "auto") -> Tensor:
    """Overwrite the (r, d) `block` with orthonormal rows for its numerical range, then zero rows.

    Rank is judged after scaling each row to unit length. Returns `block`.
    """
    _check("block", block, 2, BLOCK_DTYPES)
    if block.requires_grad:
        raise ValueError("block requires grad but is overwritten; pass block.detach().clone()")
    kernels = get_backend(backend, block.device)
    if block.numel() > 0:
        rows = _as_block(block)
        orthonormalize_rows(rows, kernels)
        if rows is not block:
            block.copy_(rows)
        torch.autograd.graph.increment_version(block)
    return block


def eigh(small: Tensor, *, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Eigenvalues by falling magnitude, and eigenvectors as columns, from the lower triangle."""
    _check("small", small, 2, _FLOAT_DTYPES)
    if small.shape[0] != small.shape[1] or len(small) == 0:
        raise ValueError(f"small has shape {tuple(small.shape)}; it must be square and not empty")
    kernels = get_backend(backend, small.device)
    values, rows = kernels.eigh(packed(small.detach().double()))
    if small.device.type == "cpu" and values[0].isnan():
        raise ValueError("small holds NaN or infinity; pass finite values")
    return values.to(small.dtype), rows.T.to(small.dtype)


def woodbury_apply(
    basis: Tensor,
    eigenvalues: Tensor,
    gradient: Tensor,
    damping: float,
    *,
    backend: str = "auto",
) -> Tensor:
    """p = −(Uᵀ|Λ|U + γI)⁻¹ g, for a `basis` U of r orthonormal or zero rows of length d.

    Takes two passes over the basis. The result has the gradient's dtype.
    """
    _check("basis", basis, 2, BLOCK_DTYPES)
    for name, tensor, length in zip(
        ("eigenvalues", "gradient"), (eigenvalues, gradient), basis.shape, strict=True
    ):
        _check(name, tensor, 1, _FLOAT_DTYPES)
        if len(tensor) != length:
            raise ValueError(
                f"{name} has {len(tensor)} elements; a basis of shape {tuple(basis.shape)} "
                f"needs {length}"
            )
        if tensor.device != basis.device:
            raise ValueError(f"{name} is on {tensor.device}; move it to the basis's {basis.device}")
    arithmetic = arithmetic_dtype(basis.dtype)
    if gradient.dtype.itemsize > arithmetic.itemsize:
        raise TypeError(f"gradient is {gradient.dtype} but basis is {basis.dtype}; convert one")
    if not 0 < damping < math.inf:
        raise ValueError(f"damping={damping!r} must be a positive, finite number")

    kernels = get_backend(backend, basis.device)
    basis, vector = _as_block(basis.detach()), packed(gradient.detach().to(arithmetic))
    size = eigenvalues.detach().double().abs()
    shrink = size.div_(size + damping)
    direction, _ = kernels.correct(vector, -1 / damping, basis, None, shrink, basis)
    return direction.to(gradient.dtype)
