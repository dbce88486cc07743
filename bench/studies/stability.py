"""The largest stable step against batch size and damping, beside the bounds of Theorems 2 and 4.

    python -m bench.studies.stability

The problem is noisy least squares. A run starts at the minimum, and is stable, as in the paper, if
its mean distance from there stays below 1.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from bench.studies.report import exact_lrsfn, panels, parser, publish, table, take_step
from lrsfn.diagnostics import measure_stability, plot_step_bounds

SIZE, RANK, LABEL_NOISE = 30, 8, 1.0
CURVATURES = 10 * 0.6 ** torch.arange(SIZE, dtype=torch.float64)
BATCHES, DAMPINGS = (8, 32, 128, 512), (1e-3, 1e-2, 1e-1, 1.0)
# Each sweep holds the other setting here.
BATCH, DAMPING = 32, 1e-2


def draw(size: int) -> tuple[Tensor, Tensor]:
    inputs = torch.randn(size, SIZE, dtype=torch.float64) * CURVATURES.sqrt()
    return inputs, LABEL_NOISE * torch.randn(size, dtype=torch.float64)


def loss(w: Tensor, batch: tuple[Tensor, Tensor]) -> Tensor:
    return (batch[0] @ w - batch[1]).square().mean() / 2


def is_stable(lr: float, size: int, damping: float | None, steps: int) -> bool:
    """Of SGD if there is no damping. The distance is averaged over the run's second half."""
    torch.manual_seed(0)
    w, distances = torch.zeros(SIZE, dtype=torch.float64, requires_grad=True), []
    optimizer = exact_lrsfn([w], lr, RANK, damping) if damping else torch.optim.SGD([w], lr)
    for _ in range(steps):
        if damping:
            optimizer.step(partial(loss, w, draw(size)), partial(loss, w, draw(size)))
        else:
            take_step(optimizer, partial(loss, w, draw(size)))
        distances.append(float(w.detach().norm()))
        if distances[-1] > 100:
            return False
    return float(torch.tensor(distances[steps // 2 :]).mean()) < 1


def largest(holds: Callable[[float], bool], halvings: int) -> float:
    low, high = 1e-5, 4.0
    for _ in range(halvings):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def study(out: Path, steps: int = 100, halvings: int = 7) -> None:
    w, found = torch.zeros(SIZE, dtype=torch.float64, requires_grad=True), {}
    for size in BATCHES:
        torch.manual_seed(1)
        batches = [draw(size) for _ in range(32)]
        found[size] = measure_stability(partial(loss, w), [w], batches, size, RANK)
    sweeps = [
        ("SGD", "batch size", {size: (size, None) for size in BATCHES}),
        (f"LRSFN, γ = {DAMPING}", "batch size", {size: (size, DAMPING) for size in BATCHES}),
        (f"LRSFN, batch {BATCH}", "γ", {damping: (BATCH, damping) for damping in DAMPINGS}),
    ]
    figure, axes = panels(1, 3)
    rows = []
    for panel, (title, setting, cases) in zip(axes, tqdm(sweeps), strict=True):
        bounds, limits = {}, []
        for value, (size, damping) in cases.items():
            bound = found[size].lrsfn(damping, size, size) if damping else found[size].sgd(size)
            limit = largest(partial(is_stable, size=size, damping=damping, steps=steps), halvings)
            bounds[value], limits = bound, [*limits, limit]
            figures = limit, bound.geometry, bound.noise, bound.binding
            rows.append([title, f"{setting} = {value}", *figures])
        panel.loglog(list(cases), limits, "ko-", label="largest stable step")
        plot_step_bounds(bounds, setting, panel).set(title=title)
    header = ["Method", "Setting", "Largest stable step", "Geometry bound", "Noise bound", "Binds"]
    text = f"{SIZE} weights, rank {RANK}, {steps} steps, ζ = 0.5; both batches have the same size."
    publish(out, "stability", figure, text, table(header, rows))


if __name__ == "__main__":
    study(parser(__doc__).parse_args().out)
