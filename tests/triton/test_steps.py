"""Whole optimizer steps through the Triton kernels."""

import pytest
import torch

import lrsfn
from lrsfn_kernels.dispatch import get_backend
from tests.matrices import relative_error
from tests.triton.problems import regression, weights_of


def train(backend, device, dtype, steps, **options):
    model, closure = regression(device, dtype)
    optimizer = lrsfn.LRSFN(model.parameters(), rank=6, seed=1, backend=backend, **options)
    losses = [optimizer.step(closure).detach() for _ in range(steps)]
    assert optimizer.last_step.status == "ok"
    return weights_of(model), torch.stack(losses)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-11), (torch.float32, 1e-4)])
@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.5, "damping": 1.0, "refresh_every": 1, "safeguard": False},
        {"momentum": 0.5, "weight_decay": 0.01, "refresh_every": 2},
    ],
    ids=["paper", "guarded"],
)
def test_steps_follow_the_twin(device, dtype, error, options):
    start = weights_of(regression(device, dtype)[0])
    weights, losses = train("triton", device, dtype, 3, **options)
    expected, _ = train("torch", device, dtype, 3, **options)
    assert relative_error(weights - start, expected - start) < error
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_weights_train(device, dtype):
    _, losses = train("triton", device, dtype, 4, lr=0.5, damping=1.0, safeguard=False)
    assert losses[-1] < 0.9 * losses[0]


def test_a_device_that_it_cannot_serve_is_refused():
    with pytest.raises(RuntimeError, match="triton backend cannot run on meta"):
        get_backend("triton", torch.device("meta"))
