"""The primitives as Triton kernels. Triton is imported only when the backend is loaded."""

import torch

from lrsfn_kernels.backends.interface import Backend


def load(device: torch.device) -> Backend:
    """The backend for a CUDA device, or for the CPU under TRITON_INTERPRET=1."""
    from lrsfn_kernels.backends.triton_backend.backend import TritonBackend
    from lrsfn_kernels.backends.triton_backend.chip import describe

    backend = TritonBackend(describe(device))
    # Triton builds its launcher with a C compiler at the first launch. Let that fail here.
    row = torch.empty(1, 32, dtype=torch.float32, device=device)
    backend.fill_probes(row, row.new_zeros(2, dtype=torch.int64), 0)
    return backend
