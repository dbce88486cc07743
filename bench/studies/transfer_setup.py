"""The data and the network of the transfer-learning study."""

from dataclasses import dataclass
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from tqdm import tqdm

from bench import fashion_mnist

CLASSES = {"cifar10": 10, "cifar100": 100, "fashion": 10}
CIFAR = {"cifar10": torchvision.datasets.CIFAR10, "cifar100": torchvision.datasets.CIFAR100}
# Frozen features are computed once if they take less than this, and otherwise for every batch.
CACHE_BYTES = 4 << 30


@dataclass(frozen=True)
class Setup:
    """The defaults are the paper's."""

    data: str
    backbone: str = "resnet50.a1_in1k"
    pixels: int = 200
    train: int = 50_000
    validation: int = 2_000
    test: int = 8_000
    epochs: int = 50  # of equivalent work
    seconds: float = 0.0  # if positive, also score the best weights found within this time
    checks: int = 50  # validations within each budget
    rank: int = 40


def load_images(name: str, root: Path, train: bool) -> tuple[Tensor, Tensor]:
    """Images of bytes, channels first, and labels."""
    if name == "fashion":
        images, labels = fashion_mnist.load(train)
        pixels = (images * 90.0 + 72.9).round_().byte().view(-1, 1, 28, 28)
        return pixels.expand(-1, 3, -1, -1), labels
    data = CIFAR[name](root, train=train, download=True)
    return torch.from_numpy(data.data).permute(0, 3, 1, 2), torch.tensor(data.targets)


class Features:
    """The images as the frozen stages put them out: training, then validation, then test."""

    def __init__(self, setup: Setup, root: Path, pretrained: bool) -> None:
        self.setup = setup
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        net = timm.create_model(setup.backbone, pretrained=pretrained).to(self.device).eval()
        stages = net.conv1, net.bn1, net.act1, net.maxpool, net.layer1, net.layer2, net.layer3
        self._frozen, self.last_stage = nn.Sequential(*stages), net.layer4
        self._normalize = torchvision.transforms.Normalize(
            net.pretrained_cfg["mean"], net.pretrained_cfg["std"]
        )
        train, held = (load_images(setup.data, root, part) for part in (True, False))
        self._images, self.labels = (
            torch.cat((first[: setup.train], second[: setup.validation + setup.test]))
            for first, second in zip(train, held, strict=True)
        )
        rows = torch.arange(len(self.labels))
        self.train, self.validation, self.test = rows.split(
            [setup.train, setup.validation, setup.test]
        )
        self._cache, example = None, self._compute(rows[:1])
        with torch.no_grad():
            self.width = self.last_stage(example).numel()
        if example.nbytes * len(rows) < CACHE_BYTES:
            self._cache = torch.cat([self._compute(b) for b in tqdm(rows.split(50), "features")])

    @torch.no_grad()
    def _compute(self, rows: Tensor) -> Tensor:
        images = self._normalize(self._images[rows].to(self.device) / 255)
        return self._frozen(F.interpolate(images, self.setup.pixels, mode="bilinear")).contiguous()

    def __getitem__(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        features = self._compute(rows) if self._cache is None else self._cache[rows]
        return features, self.labels[rows].to(self.device)


def head(width: int, classes: int) -> nn.Module:
    hidden = 64 if classes == 10 else 128
    return nn.Sequential(
        nn.Flatten(),
        nn.BatchNorm1d(width),
        nn.Linear(width, hidden),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.BatchNorm1d(hidden),
        nn.Linear(hidden, classes),
    )


def with_least_squares(logits: Tensor, labels: Tensor) -> Tensor:
    targets = F.one_hot(labels, logits.shape[1]).to(logits.dtype)
    return F.cross_entropy(logits, labels) + F.mse_loss(logits.softmax(1), targets)


LOSSES = {"cross-entropy": F.cross_entropy, "mixed": with_least_squares}
