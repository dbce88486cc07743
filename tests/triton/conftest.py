import dataclasses

import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture
def device():
    """A GPU if there is one, and otherwise the CPU, through the interpreter."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("needs a CUDA device")
    return device


@pytest.fixture
def backend_for(device):
    """Builds the backend as if for a chip with other properties."""
    from lrsfn_kernels.backends.triton_backend.backend import TritonBackend
    from lrsfn_kernels.backends.triton_backend.chip import describe

    return lambda **changes: TritonBackend(dataclasses.replace(describe(device), **changes))
