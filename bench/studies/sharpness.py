"""Sharpness and test accuracy against batch size, and the loss between two solutions.

    python -m bench.studies.sharpness

Adam trains a network on part of Fashion-MNIST until its training loss reaches one target.
"""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from bench import fashion_mnist
from bench.studies.report import panels, parser, publish, spread, table, take_step
from lrsfn.diagnostics import loss_along_line, plot_line, sharpness

Data = tuple[Tensor, Tensor]
TARGET, EPSILON, MAX_EPOCHS = 0.05, 1e-3, 2000


def loss(model: nn.Module, data: Data, rows: Tensor | slice = slice(None)) -> Tensor:
    return F.cross_entropy(model(data[0][rows]), data[1][rows])


def trained(data: Data, batch: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    hidden = nn.Linear(data[0].shape[1], 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()
    model = nn.Sequential(*hidden, nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for _ in range(MAX_EPOCHS):
        for rows in torch.randperm(len(data[1])).split(batch):
            take_step(optimizer, partial(loss, model, data, rows))
        with torch.no_grad():
            if loss(model, data) < TARGET:
                return model
    raise RuntimeError(f"batches of {batch} did not reach a loss of {TARGET}")


def study(out: Path, train: Data, test: Data, batches: tuple[int, ...], seeds: int = 3) -> None:
    rows, models, means = [], [], []
    for batch in tqdm(batches):
        group = [trained(train, batch, seed) for seed in range(seeds)]
        sharp = [sharpness(partial(loss, m, train), m.parameters(), EPSILON) for m in group]
        right = [100 * float((m(test[0]).argmax(1) == test[1]).float().mean()) for m in group]
        rows.append([batch, spread(sharp, 1), spread(right, 1)])
        models.append(group[0])
        means.append((sum(sharp) / seeds, sum(right) / seeds))
    figure, axes = panels(1, 3)
    for column, label in enumerate(("sharpness", "test accuracy")):
        axes[column].semilogx(batches, [pair[column] for pair in means], "o-")
        axes[column].set(xlabel="batch size", ylabel=label)
    small, large, positions = models[0], models[-1], torch.linspace(-1, 2, 25)
    ends = small.parameters, small.parameters, large.parameters
    curves = {
        name: loss_along_line(partial(loss, small, data), *(end() for end in ends), positions)
        for name, data in (("training", train), ("test", test))
    }
    plot_line(positions, curves, axes[2]).set(title=f"from batch {batches[0]} to {batches[-1]}")
    text = (
        f"{len(train[1]):,} training images, {seeds} seeds, ε = {EPSILON}, trained to a loss of "
        f"{TARGET}. The lecture: larger batches end sharper, and less accurate."
    )
    publish(out, "sharpness", figure, text, table(["Batch", "Sharpness", "Test accuracy"], rows))


def halved(train: bool, count: int) -> Data:
    images, labels = (part[:count] for part in fashion_mnist.load(train))
    return F.avg_pool2d(images.view(-1, 1, 28, 28), 2).flatten(1), labels


if __name__ == "__main__":
    out = parser(__doc__).parse_args().out
    study(out, halved(True, 4096), halved(False, 10_000), (16, 64, 256, 1024, 4096))
