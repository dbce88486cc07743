"""SGD, L-BFGS, Newton-CG and Newton-SGI on logistic regression, by the data that they access.

    python -m bench.studies.data_accessed

The task is to tell Fashion-MNIST's T-shirts from its shirts. Each method shows the best of a few
settings, judged at the end of the budget.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import lrsfn
from bench import fashion_mnist
from bench.studies.report import panels, parser, publish, table, take_step
from lrsfn.diagnostics import Work

PENALTY, SGD_BATCH = 1e-3, 64


class Logistic:
    def __init__(self, inputs: Tensor, labels: Tensor) -> None:
        self.inputs, self.labels, self.size = inputs.double(), labels.double(), len(labels)

    def zeros(self) -> Tensor:
        return self.inputs.new_zeros(self.inputs.shape[1]).requires_grad_()

    def loss(self, w: Tensor, rows: Tensor | list[int] | slice = slice(None)) -> Tensor:
        misfit = F.binary_cross_entropy_with_logits(self.inputs[rows] @ w, self.labels[rows])
        return misfit + PENALTY / 2 * w @ w

    def sampled(self, w: Tensor, count: int) -> Tensor:
        return self.loss(w, torch.randint(self.size, (count,)))

    def minimum(self) -> Tensor:
        w = self.zeros()
        optimizer = lrsfn.NewtonCG([w], cg_steps=500, search=None)
        while torch.autograd.grad(self.loss(w), w)[0].norm() > 1e-12:
            optimizer.step(partial(self.loss, w))
        return w.detach()


def sgd(problem: Logistic, w: Tensor, work: Work, lr: float) -> Iterator[None]:
    """The rate falls as 1 / (1 + epochs)."""
    optimizer = torch.optim.SGD([w], lr)
    while True:
        optimizer.param_groups[0]["lr"] = lr / (1 + work.epochs)
        for _ in range(problem.size // SGD_BATCH // 2):
            take_step(optimizer, work.counted(partial(problem.sampled, w, SGD_BATCH), SGD_BATCH))
        yield


def lbfgs(problem: Logistic, w: Tensor, work: Work, history_size: int) -> Iterator[None]:
    options = {"max_eval": 25, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    optimizer = torch.optim.LBFGS([w], max_iter=1, history_size=history_size, **options)
    loss = work.counted(partial(problem.loss, w), problem.size)
    while True:
        take_step(optimizer, loss)
        yield
        # The next step opens by repeating the evaluation that ended this one.
        work.evaluations -= problem.size


def newton(
    method: type, problem: Logistic, w: Tensor, work: Work, batch: int, **options: int
) -> Iterator[None]:
    optimizer = method([w], search="armijo", **options)
    loss = work.counted(partial(problem.loss, w), problem.size)
    while True:
        optimizer.step(loss, partial(problem.sampled, w, batch))
        work.add(optimizer.last_step.hessian_products, batch)
        yield
        # As for L-BFGS, the accepted trial and the next gradient are one visit to the data.
        work.evaluations -= problem.size


METHODS: dict[str, tuple[Callable[..., Iterator[None]], list[dict]]] = {
    "SGD": (sgd, [{"lr": lr} for lr in (0.1, 0.3, 1.0, 3.0)]),
    "L-BFGS": (lbfgs, [{"history_size": size} for size in (10, 100)]),
    "Newton-CG": (
        partial(newton, lrsfn.NewtonCG),
        [{"batch": b, "cg_steps": k, "forcing": 0.01} for b in (600, 2400) for k in (10, 30)],
    ),
    "Newton-SGI": (
        partial(newton, lrsfn.NewtonSGI),
        [{"batch": b, "inner_steps": k} for b, k in ((20, 100), (20, 400), (100, 100))],
    ),
}


def curve(problem: Logistic, run: Callable, settings: dict, epochs: float) -> np.ndarray:
    """Rows of the epochs' worth of data accessed and the loss, within the budget."""
    torch.manual_seed(0)
    w, work = problem.zeros(), Work(problem.size)
    points = [(0.0, float(problem.loss(w.detach())))]
    for _ in run(problem, w, work, **settings):
        if work.epochs > epochs or work.epochs == points[-1][0]:
            break
        points.append((work.epochs, float(problem.loss(w.detach()))))
    return np.array(points)


def study(out: Path, problem: Logistic, epochs: int = 50) -> None:
    least, marks = float(problem.loss(problem.minimum())), (epochs // 10, epochs // 3, epochs)
    figure, (axes,) = panels(1, 1)
    rows = []
    for name, (run, grid) in tqdm(METHODS.items()):
        curves = [(settings, curve(problem, run, settings, epochs)) for settings in grid]
        settings, points = min(curves, key=lambda pair: pair[1][-1, 1])
        accessed, excess = points[:, 0], points[:, 1] - least
        axes.semilogy(accessed, excess, label=name)
        rows.append([name, f"`{settings}`", *(excess[accessed <= mark][-1] for mark in marks)])
    axes.set(xlabel="data accessed, in epochs", ylabel="loss above the minimum")
    axes.legend()
    header = ["Method", "Best settings", *(f"Excess loss at {mark} epochs" for mark in marks)]
    text = (
        f"{problem.size:,} examples, {problem.inputs.shape[1]} weights. The lecture: SGD falls "
        "fastest at first and then slows, and batch methods pass it."
    )
    publish(out, "data_accessed", figure, text, table(header, rows))


def shirts() -> Logistic:
    images, labels = fashion_mnist.load(train=True)
    chosen = (labels == 0) | (labels == 6)
    small = F.avg_pool2d(images[chosen].view(-1, 1, 28, 28), 2).flatten(1)
    return Logistic(F.pad(small - small.mean(0), (0, 1), value=1.0), labels[chosen] == 6)


if __name__ == "__main__":
    study(parser(__doc__).parse_args().out, shirts())
