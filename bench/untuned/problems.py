"""Small mini-batch problems that differ in their loss, their model and their batch size.

The data is the same for every seed. A seed draws the starting weights and the batches.
"""

import functools
import pydoc_data.topics
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits, load_wine
from torch import Tensor, nn

from bench import fashion_mnist


@dataclass
class Problem:
    model: nn.Module
    criterion: Callable[[Tensor, Tensor], Tensor]
    inputs: Tensor
    targets: Tensor
    batch: int

    def __post_init__(self) -> None:
        """The last fifth of the data is held out."""
        self.train, self.held_out = torch.arange(len(self.inputs)).tensor_split(
            [4 * len(self.inputs) // 5]
        )

    def loss(self, rows: Tensor) -> Tensor:
        return self.criterion(self.model(self.inputs[rows]), self.targets[rows])

    @torch.no_grad()
    def full_loss(self, rows: Tensor) -> float:
        self.model.eval()
        total = sum(self.loss(piece).item() * len(piece) for piece in rows.split(512))
        self.model.train()
        return total / len(rows)


def network(activation: type[nn.Module], *widths: int) -> nn.Module:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _shuffled(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    order = torch.randperm(len(inputs), generator=_generator())
    return inputs[order], targets[order]


@functools.cache
def _digits() -> tuple[Tensor, Tensor]:
    digits = load_digits()
    return _shuffled(torch.tensor(digits.data / 16).float(), torch.tensor(digits.target))


@functools.cache
def _fashion(count: int) -> tuple[Tensor, Tensor]:
    """At 14 × 14 pixels."""
    images, labels = fashion_mnist.load(train=False)
    return F.avg_pool2d(images[:count].view(-1, 1, 28, 28), 2), labels[:count]


def _smooth_signal(count: int, width: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Inputs, and two smooth functions of them with values of about ±1."""
    inputs = torch.randn(count, width, generator=generator)
    hidden = (inputs @ torch.randn(width, 6, generator=generator) / width**0.5).sin()
    return inputs, hidden @ torch.randn(6, 2, generator=generator) / 1.5


def _zipf(words: int, count: int, generator: torch.Generator) -> Tensor:
    return torch.multinomial(1 / torch.arange(1.0, words + 1), count, True, generator=generator)


def cross_entropy() -> Problem:
    return Problem(network(nn.ReLU, 64, 64, 10), F.cross_entropy, *_digits(), 32)


def gaussian() -> Problem:
    """The network predicts a mean and a log-variance, and the loss goes below zero."""
    inputs, signal = _smooth_signal(4000, 4, generator := _generator())
    noise = 0.1 * signal[:, 1].exp() * torch.randn(4000, generator=generator)

    def criterion(outputs: Tensor, targets: Tensor) -> Tensor:
        mean, log_variance = outputs.unbind(1)
        return (log_variance + (mean - targets).square() * (-log_variance).exp()).mean() / 2

    return Problem(network(nn.ReLU, 4, 48, 48, 2), criterion, inputs, signal[:, 0] + noise, 64)


def hinge() -> Problem:
    def criterion(scores: Tensor, labels: Tensor) -> Tensor:
        margins = (1 + scores - scores.gather(1, labels[:, None])).relu()
        return margins.scatter(1, labels[:, None], 0.0).mean()

    return Problem(network(nn.ReLU, 64, 48, 10), criterion, *_digits(), 16)


def noisy_regression() -> Problem:
    inputs, signal = _smooth_signal(5000, 10, generator := _generator())
    targets = signal[:, :1] + 0.3 * torch.randn(5000, 1, generator=generator)
    return Problem(network(nn.Tanh, 10, 64, 1), F.mse_loss, inputs, targets, 16)


class _BagOfWords(nn.Module):
    def __init__(self, words: int, classes: int) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(words, 8), nn.Linear(8, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.table(tokens).mean(1))


def embedding() -> Problem:
    """Texts of 8 words with Zipf's frequencies, labelled by a hidden model of the same form."""
    tokens = _zipf(5000, 8 * 8000, generator := _generator()).view(-1, 8)
    scores = torch.randn(5000, 5, generator=generator)[tokens].sum(1)
    labels = torch.multinomial(scores.softmax(1), 1, generator=generator)[:, 0]
    return Problem(_BagOfWords(5000, 5), F.cross_entropy, tokens, labels, 64)


def batchnorm_cnn() -> Problem:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    model = nn.Sequential(*stage(1, 8), *stage(8, 16), nn.Flatten(), nn.Linear(256, 10))
    return Problem(model, F.cross_entropy, *_fashion(3000), 32)


def autoencoder() -> Problem:
    images = _digits()[0]
    return Problem(network(nn.Tanh, 64, 32, 16, 6, 16, 32, 64), F.mse_loss, images, images, 256)


def label_smoothing() -> Problem:
    images, labels = _fashion(5000)
    criterion = functools.partial(F.cross_entropy, label_smoothing=0.1)
    return Problem(network(nn.GELU, 196, 48, 48, 10), criterion, images.flatten(1), labels, 64)


def poisson() -> Problem:
    inputs, signal = _smooth_signal(5000, 8, generator := _generator())
    counts = torch.poisson((1.5 + signal[:, :1]).exp(), generator)
    return Problem(network(nn.ReLU, 8, 64, 1), F.poisson_nll_loss, inputs, counts, 128)


def quantile() -> Problem:
    """Three quantiles of a response whose noise has heavy tails."""
    inputs, signal = _smooth_signal(5000, 6, generator := _generator())
    noise = 0.2 * torch.randn(5000, 1, generator=generator).exp()
    levels = torch.tensor([0.1, 0.5, 0.9])

    def criterion(outputs: Tensor, targets: Tensor) -> Tensor:
        errors = targets - outputs
        return torch.maximum(levels * errors, (levels - 1) * errors).mean()

    return Problem(network(nn.ReLU, 6, 48, 48, 3), criterion, inputs, signal[:, :1] + noise, 512)


def separable() -> Problem:
    wine = load_wine()
    inputs = torch.tensor((wine.data - wine.data.mean(0)) / wine.data.std(0)).float()
    data = _shuffled(inputs, torch.tensor(wine.target))
    return Problem(network(nn.SiLU, 13, 40, 3), F.cross_entropy, *data, 24)


class _ByteTransformer(nn.Module):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(128, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, "gelu", batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(width, 128)
        self.mask = nn.Transformer.generate_square_subsequent_mask(length)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.layers(self.table(text) + self.positions, self.mask, is_causal=True))


def transformer() -> Problem:
    """Predicts the next byte of the language reference that comes with Python."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split()).encode("ascii", "ignore")
    windows = torch.tensor(list(text[: 17 * 1500])).view(-1, 17)

    def criterion(logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    data = _shuffled(windows[:, :-1], windows[:, 1:])
    return Problem(_ByteTransformer(16, 32), criterion, *data, 16)


@functools.cache
@torch.no_grad()
def _resnet_features() -> tuple[Tensor, Tensor]:
    import timm  # slow, and only this problem needs it

    with torch.random.fork_rng():
        backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    images, labels = fashion_mnist.load(train=False)
    images = F.interpolate(images[:3000].view(-1, 1, 28, 28), 64, mode="bilinear")
    return torch.cat([backbone(x.expand(-1, 3, -1, -1)) for x in images.split(100)]), labels[:3000]


def fine_tuned_head() -> Problem:
    """A linear classifier of Fashion-MNIST on a frozen ImageNet ResNet18."""
    return Problem(nn.Linear(512, 10), F.cross_entropy, *_resnet_features(), 128)


class _Factors(nn.Module):
    def __init__(self, users: int, items: int) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(users, 6), nn.Embedding(items, 6)
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, pairs: Tensor) -> Tensor:
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)


def factorisation() -> Problem:
    """Noisy entries of a matrix of rank 4."""
    generator = _generator()
    users, items = (torch.randint(count, (25_000,), generator=generator) for count in (400, 300))
    left, right = (torch.randn(count, 4, generator=generator) for count in (400, 300))
    ratings = (left[users] * right[items]).sum(1) + 0.3 * torch.randn(25_000, generator=generator)
    return Problem(_Factors(400, 300), F.mse_loss, torch.stack((users, items), 1), ratings, 256)


def _named(*makers: Callable[[], Problem]) -> dict[str, Callable[[], Problem]]:
    return {make.__name__: make for make in makers}


# Defaults were chosen on the first half alone.
TUNING = _named(
    cross_entropy, gaussian, hinge, noisy_regression, embedding, batchnorm_cnn, autoencoder
)
HELD_OUT = _named(
    label_smoothing, poisson, quantile, separable, transformer, fine_tuned_head, factorisation
)
