import importlib.util
import os
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

from lrsfn.curvature.selection import TRACER_FAILED, DeferredHessian
from lrsfn_kernels.backends import cpp_backend
from lrsfn_kernels.dispatch import get_backend

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


class Target(NamedTuple):
    kernels: object
    device: torch.device

    @property
    def interpreted(self):
        return self.kernels.name == "triton" and self.device.type == "cpu"


@pytest.fixture(params=[*cpp_backend.instruction_sets(), "torch", "triton"])
def backend(request):
    """Each backend and instruction set that this machine runs, with the device it serves."""
    cpu = torch.device("cpu")
    if request.param == "torch":
        return Target(get_backend("torch", cpu), cpu)
    if request.param != "triton":
        return Target(cpp_backend.CppBackend(request.param), cpu)
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else cpu
    return Target(get_backend("triton", device), device)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def tracer_must_not_fail():
    """The fallback would hide the tracer's faults, so one that autograd makes good fails a test."""
    attempt = DeferredHessian._attempt

    def strict(self, work):
        result = attempt(self, work)
        if self.paths[0].reason.startswith(TRACER_FAILED):
            pytest.fail(self.paths[0].reason)
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DeferredHessian, "_attempt", strict)
        yield
