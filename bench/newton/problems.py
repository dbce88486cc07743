"""Two classifiers of Fashion-MNIST images, as functions of a list of weights."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench import fashion_mnist


@dataclass
class Classifier:
    """Linear layers with tanh between them, and a penalty on the weights."""

    widths: tuple[int, ...]
    examples: int
    penalty: float = 1e-3

    def __post_init__(self) -> None:
        images, labels = (part[: self.examples] for part in fashion_mnist.load(train=False))
        side = round(self.widths[0] ** 0.5)
        self.images = F.adaptive_avg_pool2d(images.view(-1, 1, 28, 28), side).flatten(1)
        self.labels = labels

    def start(self, seed: int) -> list[Tensor]:
        torch.manual_seed(seed)
        return [p for sizes in pairwise(self.widths) for p in nn.Linear(*sizes).parameters()]

    def loss(self, params: list[Tensor], batch: int | None = None) -> Tensor:
        """On all the data, or on a new random batch."""
        rows = slice(None) if batch is None else torch.randint(self.examples, (batch,))
        x = F.linear(self.images[rows], *params[:2])
        for weight, bias in zip(params[2::2], params[3::2], strict=True):
            x = F.linear(x.tanh(), weight, bias)
        squares = sum(p.square().sum() for p in params)
        return F.cross_entropy(x, self.labels[rows]) + self.penalty / 2 * squares
