"""With default settings the loss falls, whatever its scale and however poor the Hessian batch."""

import functools
import gc

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import lrsfn

DIGITS = load_digits()
IMAGES, LABELS = torch.tensor(DIGITS.data[:512] / 16).float(), torch.tensor(DIGITS.target[:512])
OPTIMIZERS = [lrsfn.LRSFN, lrsfn.AdamLRSFN, lrsfn.FullBatchLRSFN]


def classifier():
    model = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))
    return model, lambda rows: cross_entropy(model(IMAGES[rows]), LABELS[rows])


def regression():
    """On 8 samples its Hessian has rank 8."""
    model = nn.Linear(64, 1)
    return model, lambda rows: mse_loss(model(IMAGES[rows])[:, 0], LABELS[rows].float())


@pytest.mark.parametrize("optimizer_type", OPTIMIZERS)
@pytest.mark.parametrize("problem", [classifier, regression])
def test_the_loss_falls_in_every_run(optimizer_type, problem):
    full_batch, everything = optimizer_type is lrsfn.FullBatchLRSFN, torch.arange(512)
    for seed in range(20):
        torch.manual_seed(seed)
        (model, loss), scale = problem(), 10.0 ** (2 * (seed % 5) - 4)
        optimizer, before = optimizer_type(model.parameters()), loss(everything)

        def scaled(rows, loss=loss, scale=scale):
            return scale * loss(rows)

        for _ in range(2 if full_batch else 60):
            rows = everything if full_batch else torch.randint(512, (32,))
            optimizer.step(functools.partial(scaled, rows), functools.partial(scaled, rows[:8]))
        assert loss(everything) < (1 if optimizer_type is lrsfn.AdamLRSFN else 0.5) * before, seed


@pytest.mark.parametrize("optimizer_type", OPTIMIZERS)
def test_memory_is_flat_over_a_thousand_steps(optimizer_type):
    model, loss = classifier()
    options = {"max_iter": 1, "history_size": 32} if optimizer_type is lrsfn.FullBatchLRSFN else {}
    optimizer, held = optimizer_type(model.parameters(), **options), []
    for steps in (100, 900):
        for _ in range(steps):
            optimizer.step(functools.partial(loss, torch.randint(512, (32,))))
        gc.collect()
        tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor and not t.is_sparse]
        held.append((len(tensors), sum(t.numel() for t in tensors)))
        del tensors
    assert held[1][0] <= held[0][0] + 2
    assert held[1][1] <= 1.01 * held[0][1]
