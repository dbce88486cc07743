"""The Michalewicz function in 100 dimensions: the paper's Table 1, and Figures 1 and 2.

python -m bench.studies.michalewicz
"""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from bench.studies.functions import DEFAULTS, SECOND_ORDER, iterates, michalewicz
from bench.studies.report import exact_lrsfn, panels, parser, publish, spread, table
from lrsfn.diagnostics import plot_spectrum, signed_spectrum

SIZE = 100
RANKS = {
    f"LRSFN, r = {rank}": partial(exact_lrsfn, lr=1.0, rank=rank, damping=1e-3)
    for rank in (20, 40, 50, 60, 80)
}
CLASSICAL = {"GD": partial(torch.optim.SGD, lr=1.0)} | SECOND_ORDER
# The mean and the deviation of the lowest loss in a run.
PAPER = {
    "GD": (-2.79, 1.66),
    "CSGD": (-8.21, 2.09),
    "Newton": (-0.29, 1.39),
    "Full SFN": (-24.26, 2.65),
    "LRSFN, r = 20": (-4.35, 0.83),
    "LRSFN, r = 40": (-10.07, 4.73),
    "LRSFN, r = 50": (-19.37, 3.21),
    "LRSFN, r = 60": (-19.34, 2.91),
    "LRSFN, r = 80": (-22.13, 2.59),
}
METHODS = CLASSICAL | RANKS | DEFAULTS


def runs(name: str, starts: int, steps: int) -> tuple[Tensor, Tensor]:
    """The losses, (starts, steps + 1), and the first run's iterates."""
    paths = []
    for seed in range(starts):
        torch.manual_seed(seed)
        start = torch.randn(SIZE, dtype=torch.float64)
        paths.append(torch.stack(list(iterates(michalewicz, start, METHODS[name], steps))))
    return torch.stack([torch.vmap(michalewicz)(path) for path in paths]), paths[0]


def study(out: Path, starts: int = 10, steps: int = 100) -> None:
    results = {name: runs(name, starts, steps) for name in tqdm(METHODS)}
    rows = []
    for name, (losses, _) in results.items():
        lowest, paper = losses.min(1).values, ["", ""]
        if name in PAPER:
            mean, deviation = PAPER[name]
            paper = [f"{mean:.2f} ± {deviation:.2f}", f"{(lowest.mean() - mean) / deviation:+.1f}"]
        rows.append([name, spread(lowest.tolist()), f"{lowest.min():.2f}", *paper])

    figure, axes = panels(3, 3)
    for panel, group in zip(axes, (CLASSICAL, RANKS, DEFAULTS), strict=False):
        for name in group:
            panel.plot(results[name][0].mean(0), label=name)
        panel.set(xlabel="step", ylabel="mean loss")
        panel.sharey(axes[0])
        panel.legend(fontsize=8)
    moments = [("GD", 0), *((n, steps // 2) for n in ("GD", "CSGD"))]
    moments += [(f"LRSFN, r = {rank}", steps // 2) for rank in (20, 40, 60)]
    for panel, (name, step) in zip(axes[3:], moments, strict=True):
        w = results[name][1][step].clone().requires_grad_()
        plot_spectrum(signed_spectrum(partial(michalewicz, w), [w], SIZE), panel)
        panel.set(title=f"{name}, step {step}" if step else "the start")
        panel.set_ylim(bottom=1e-8)
    header = ["Method", "Lowest loss", "Best run", "Paper", "Gap, in the paper's deviations"]
    publish(out, "michalewicz", figure, f"{starts} starts, {steps} steps.", table(header, rows))


if __name__ == "__main__":
    study(parser(__doc__).parse_args().out)
