"""Block algebra for Low Rank Saddle Free Newton, on plain tensors."""

from lrsfn_kernels.dispatch import active_backend
from lrsfn_kernels.functional import eigh, orthonormalize, woodbury_apply

__all__ = ["active_backend", "eigh", "orthonormalize", "woodbury_apply"]
