"""Linear and superlinear convergence of sub-sampled Newton, as its samples grow.

    python -m bench.studies.rates

Logistic regression on random data, with unit steps from near the minimum. The gradient's noise
falls as 1/√|X|, so a linear rate multiplies the error by 1/√growth at each step.
"""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

import lrsfn
from bench.studies.data_accessed import Logistic
from bench.studies.report import panels, parser, publish, table

# The results are local, so the first sample must be large enough to land near the minimum.
SIZE, FIRST, STEPS = 10, 1000, 5
# The growth of the gradient's sample and of the Hessian's, and the lecture's result.
SCHEDULES = {
    "fixed": ({"growth": 1}, {"growth": 1}, "stalls"),
    "geometric": ({"growth": 3}, {"growth": 1}, "linear"),
    "faster than geometric": ({"growth": 1.5, "power": 2}, {"growth": 2}, "superlinear"),
}


def errors(problem: Logistic, best: Tensor, growths: tuple[dict, dict], seed: int) -> list[float]:
    torch.manual_seed(seed)
    w = (best + 0.2 * torch.randn_like(best)).requires_grad_()
    optimizer = lrsfn.NewtonCG([w], forcing=1e-3, search=None)
    samplers = [
        lrsfn.GrowingBatchSampler(problem.size, first, STEPS, **growth)
        for first, growth in zip((FIRST, FIRST), growths, strict=True)
    ]
    distances = []
    for batches in zip(*samplers, strict=True):
        optimizer.step(*(partial(problem.loss, w, torch.tensor(rows)) for rows in batches))
        distances.append(float((w.detach() - best).norm()))
    return distances


def study(out: Path, examples: int = 2_000_000, seeds: int = 20) -> None:
    torch.manual_seed(0)
    inputs = torch.randn(examples, SIZE)
    problem = Logistic(inputs, torch.bernoulli((inputs @ torch.randn(SIZE) / 4).sigmoid()))
    best = problem.minimum()
    figure, (axes,) = panels(1, 1)
    rows = []
    for name, (*growths, claim) in tqdm(SCHEDULES.items()):
        mean = torch.tensor([errors(problem, best, growths, seed) for seed in range(seeds)]).mean(0)
        sampler = lrsfn.GrowingBatchSampler(examples, FIRST, STEPS, **growths[0])
        sizes = ", ".join(str(sampler.size(step)) for step in range(STEPS))
        ratios = ", ".join(f"{ratio:.2f}" for ratio in mean[1:] / mean[:-1])
        rows.append([name, sizes, ratios, float(mean[-1]), claim])
        axes.semilogy(range(1, STEPS + 1), mean, "o-", label=name)
    axes.set(xlabel="step", ylabel="mean distance from the minimum", xticks=range(1, STEPS + 1))
    axes.legend()
    header = ["Growth", "Gradient samples", "Each error over the last", "Last error", "Lecture"]
    text = f"{examples:,} examples, {SIZE} weights, the mean of {seeds} runs."
    publish(out, "rates", figure, text, table(header, rows))


if __name__ == "__main__":
    study(parser(__doc__).parse_args().out)
