"""The Rosenbrock function in 10 dimensions, from zero: the paper's Figure 3.

python -m bench.studies.rosenbrock
"""

from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from bench.studies.functions import DEFAULTS, SECOND_ORDER, iterates, rosenbrock
from bench.studies.report import exact_lrsfn, panels, parser, publish, table

TARGET = 1e-18
IN_PAPER = {
    "GD": partial(torch.optim.SGD, lr=1e-3),
    **SECOND_ORDER,
    "LRSFN, r = 9": partial(exact_lrsfn, lr=1e-2, rank=9, damping=1.0),
}
PAPER = dict.fromkeys(IN_PAPER, "slow") | dict.fromkeys(("Newton", "Full SFN"), "15 steps")


def study(out: Path, steps: int = 1000) -> None:
    figure, axes = panels(1, 2)
    rows = []
    for name, method in tqdm((IN_PAPER | DEFAULTS).items()):
        torch.manual_seed(0)
        losses = []
        for w in iterates(rosenbrock, torch.zeros(10, dtype=torch.float64), method, steps):
            losses.append(float(rosenbrock(w)))
            if losses[-1] < TARGET:
                break
        reached = len(losses) - 1 if losses[-1] < TARGET else f"over {steps}"
        rows.append([name, reached, max(losses), losses[-1], PAPER.get(name, "")])
        axes[name in DEFAULTS].semilogy(losses, "--" if name == "Full SFN" else "-", label=name)
    for panel in axes:
        panel.set(xlabel="step", ylabel="loss", xscale="symlog", xlim=0, ylim=(TARGET, 1e4))
        panel.legend(fontsize=8)
    header = ["Method", f"Steps to {TARGET}", "Highest loss", "Last loss", "Paper"]
    publish(out, "rosenbrock", figure, table(header, rows))


if __name__ == "__main__":
    study(parser(__doc__).parse_args().out)
