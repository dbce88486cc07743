"""What the studies share: the paper's optimizer, and writing tables and figures."""

import argparse
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import lrsfn
from bench.races import harness


def exact_lrsfn(params: Iterable[Tensor], lr: float, rank: int, damping: float) -> lrsfn.LRSFN:
    return lrsfn.LRSFN(params, lr, rank, damping, refresh_every=1, momentum=0.0, safeguard=False)


def take_step(optimizer: torch.optim.Optimizer, loss: Callable[[], Tensor]) -> None:
    """One step of any optimizer, torch's or ours."""

    def closure() -> Tensor:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    optimizer.step(closure)


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    arguments.add_argument("--out", type=Path, default=Path("output"), help="folder for results")
    return arguments


def spread(values: Sequence[float], digits: int = 2) -> str:
    deviation = statistics.stdev(values) if len(values) > 1 else 0.0
    return f"{statistics.fmean(values):.{digits}f} ± {deviation:.{digits}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        return f"{value:.3g}" if isinstance(value, float) else str(value)

    return harness.table(header, [list(map(cell, row)) for row in rows]).rstrip()


def panels(rows: int, columns: int) -> tuple[Figure, list]:
    figure = Figure(figsize=(4.4 * columns, 3.5 * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def publish(out: Path, name: str, figure: Figure, *paragraphs: str) -> None:
    """Write NAME.md and NAME.png in `out`, and print the text."""
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / f"{name}.png", dpi=75)
    text = "\n\n".join(paragraphs)
    (out / f"{name}.md").write_text(f"{text}\n\n![]({name}.png)\n")
    print(text)
