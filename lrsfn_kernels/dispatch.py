"""Which backend serves a device."""

import functools
import importlib
import warnings

import torch
from torch import Tensor

from lrsfn_kernels.backends.interface import Backend
from lrsfn_kernels.backends.torch_backend import TorchBackend

BACKEND_NAMES = ("auto", "cpp", "triton", "torch")
_COMPILED_FOR = {"cpu": "cpp", "cuda": "triton"}
_REMEDIES = {
    "cpp": "reinstall lrsfn with a C++17 compiler on the path",
    "triton": "install triton>=3.6 and a C compiler",
}


@functools.cache
def get_backend(name: str, device: torch.device) -> Backend:
    """The named backend for `device`. Only "auto" falls back to torch, and it warns once."""
    if name not in BACKEND_NAMES:
        raise ValueError(f"backend={name!r} is unknown; choose one of {BACKEND_NAMES}")
    compiled = _COMPILED_FOR.get(device.type, "torch") if name == "auto" else name
    if compiled == "torch":
        return TorchBackend()
    try:
        return importlib.import_module(f"lrsfn_kernels.backends.{compiled}_backend").load(device)
    except Exception as error:
        native = _COMPILED_FOR.get(device.type) == compiled
        remedy = _REMEDIES[compiled] if native else 'use backend="auto"'
        message = f"the {compiled} backend cannot run on {device} ({error}); {remedy}"
        if name != "auto":
            raise RuntimeError(message) from error
        warnings.warn(f"{message}. Using the slower torch backend.", RuntimeWarning, stacklevel=2)
        return TorchBackend()


def active_backend(tensor: Tensor) -> str:
    """The backend that "auto" picks for this tensor: "cpp", "triton" or "torch"."""
    return get_backend("auto", tensor.device).name
