"""The paper's transfer learning: Table 2, and Figures 4 and 5.

    python -m bench.studies.transfer {cifar10,cifar100,fashion}

The CIFAR studies have the paper's sizes, and want a GPU. `fashion` is a small one for a CPU.
Run the same command again to resume.
"""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from bench.studies.report import panels, parser, publish, spread, table
from bench.studies.transfer_run import METHODS, result
from bench.studies.transfer_setup import LOSSES, Features, Setup
from lrsfn.diagnostics import SignedSpectrum, plot_spectrum

SETUPS = {
    "cifar10": Setup("cifar10"),
    "cifar100": Setup("cifar100"),
    "fashion": Setup("fashion", "resnet18.a1_in1k", 64, 2000, 300, 1500, 4, 15.0, 4),
}
PAPER = {
    "SGD": {"cifar10": "91.5 ± 0.50", "cifar100": "69.2 ± 0.18"},
    "Adam": {"cifar10": "91.5 ± 0.52", "cifar100": "69.0 ± 0.32"},
    "LRSFN": {"cifar10": "93.8 ± 0.09", "cifar100": "75.7 ± 0.32"},
}


def study(
    features: Features,
    methods: Sequence[str],
    losses: Sequence[str],
    seeds: int,
    out: Path,
    save_every: float = 60.0,
) -> dict[str, list[dict]]:
    """Each method's runs, with the loss that gave it the better validation accuracy."""
    # Runs of another set-up are never mistaken for this one's.
    folder = out / "-".join(map(str, dataclasses.astuple(features.setup)))
    folder.mkdir(parents=True, exist_ok=True)
    runs: dict[str, dict[str, list[dict]]] = {m: {loss: [] for loss in losses} for m in methods}
    for seed, method, loss in tqdm(list(itertools.product(range(seeds), methods, losses)), "runs"):
        runs[method][loss].append(result(features, method, loss, seed, folder, save_every))
    return {
        method: max(by_loss.values(), key=lambda rs: sum(r["work"]["validation"] for r in rs))
        for method, by_loss in runs.items()
    }


def report(setup: Setup, runs: dict[str, list[dict]], out: Path) -> None:
    budgets = {"work": setup.epochs} | ({"time": setup.seconds} if setup.seconds else {})
    datasets = [setup.data] if setup.data in PAPER["SGD"] else list(PAPER["SGD"])
    header = ["Optimizer", *(f"Test accuracy, equal {budget}" for budget in budgets)]
    header += ["Seconds per epoch of work", *(f"Paper, {name}" for name in datasets)]
    rows = [
        [
            method,
            *(spread([r[budget]["test"] for r in records], 1) for budget in budgets),
            statistics.fmean(r["history"][-1][1] / r["history"][-1][0] for r in records),
            *(PAPER.get(method, {}).get(name, "") for name in datasets),
        ]
        for method, records in runs.items()
    ]
    figure, axes = panels(2, 2)
    for column, limit in enumerate(budgets.values()):
        for method, records in runs.items():
            histories = [np.array(r["history"]) for r in records]
            grid = np.linspace(max(h[0, column] for h in histories), limit, 50)
            curves = [np.interp(grid, h[:, column], h[:, 2]) for h in histories]
            axes[column].plot(grid, np.mean(curves, 0), label=method)
        axes[column].set(xlabel=["epochs of work", "seconds"][column], ylabel="validation accuracy")
    axes[0].legend(fontsize=8)
    spectra = runs["LRSFN"][0]["spectra"] if "LRSFN" in runs else {}
    for panel, (title, values) in zip(axes[2:], reversed(spectra.items()), strict=False):
        plot_spectrum(SignedSpectrum(torch.tensor(values), len(values)), panel).set(title=title)
    for panel in axes:
        panel.set_visible(panel.has_data())
    publish(out, f"transfer_{setup.data}", figure, f"`{setup}`", table(header, rows))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("data", choices=SETUPS)
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments.add_argument("--work", type=Path, default=Path("output"), help="for data and runs")
    options = arguments.parse_args()
    setup = SETUPS[options.data]
    seeds, losses = (3, ["cross-entropy"]) if setup.data == "fashion" else (5, list(LOSSES))
    features = Features(setup, options.work, pretrained=True)
    report(setup, study(features, options.methods, losses, seeds, options.work), options.out)


if __name__ == "__main__":
    main()
