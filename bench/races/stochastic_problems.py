"""Mini-batch problems on Fashion-MNIST."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from bench.races.deterministic_problems import tanh_network


@dataclass
class Task:
    model: nn.Module
    loss: Callable[[Tensor, Tensor], Tensor]  # of images and labels
    error: Callable[[Tensor, Tensor], Tensor]


def classifier(model: nn.Module) -> Task:
    return Task(
        model,
        lambda images, labels: F.cross_entropy(model(images), labels),
        lambda images, labels: (model(images).argmax(1) != labels).float().mean(),
    )


def logistic() -> Task:
    return classifier(nn.Linear(784, 10))


def mlp() -> Task:
    hidden = (nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU())
    return classifier(nn.Sequential(*hidden, nn.Linear(64, 10)))


def cnn() -> Task:
    first, second = nn.Conv2d(1, 16, 4, 2, 1), nn.Conv2d(16, 16, 4, 2, 1)
    features = (nn.Unflatten(1, (1, 28, 28)), first, nn.ReLU(), second, nn.ReLU(), nn.Flatten())
    return classifier(nn.Sequential(*features, nn.Linear(784, 10)))


def autoencoder() -> Task:
    model = tanh_network(784, 128, 64, 32, 16, 32, 64, 128, 784)

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        return F.mse_loss(model(images), images)

    return Task(model, loss, loss)


# Defaults were chosen on the first two alone.
TUNING = {make.__name__: make for make in (logistic, autoencoder)}
HELD_OUT = {make.__name__: make for make in (mlp, cnn)}
