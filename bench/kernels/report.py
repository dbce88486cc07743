"""Markdown tables from the kernel benchmarks: `python -m bench.kernels.report FILE.json ...`."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from bench.kernels.cases import KERNELS, Passes

Times = dict[str, dict[str, float]]  # kernel -> contender -> seconds
HEADER = "| Kernel | r | d | ms | GB/s | Share of floor | × stock | × tuned |\n|---|" + "--:|" * 7
LEGEND = """Float32; the fastest round of each case. The floor is the time that torch takes, in the
same run, to read, write or rewrite the block as often as the kernel must. `chain` includes one
elementwise product that stands in for the Hessian; `chain, net` has that product's time taken off
every contender's. Where no tuned figure stands, both peers make the same calls."""


def _floor(passes: Passes, floors: dict[str, float]) -> float:
    read = min(floors["read"], floors["read by dot"])
    return passes.read * read + passes.write * floors["write"] + passes.rewrite * floors["rewrite"]


def _rows(kernel: str, rank: int, length: int, times: Times) -> Iterator[str]:
    passes, floors = KERNELS[kernel], times["floors"]
    has_floor = any(passes) and len(floors) == 5
    variants = {kernel: 0.0}
    if kernel == "chain" and has_floor:
        variants["chain, net"] = floors["scaling"]
    for label, discount in variants.items():
        seconds = {name: time - discount for name, time in times[kernel].items()}
        ours = seconds["lrsfn"]
        gigabytes = (passes.read + passes.write + 2 * passes.rewrite) * 4e-9 * rank * length
        cells = [
            *(label, str(rank), f"{length:,}" if any(passes) else "", f"{ours * 1e3:.4g}"),
            f"{gigabytes / ours:.0f}" if any(passes) else "",
            f"{_floor(passes, floors) / ours:.0%}" if has_floor else "",
            *(f"{seconds[p] / ours:.2f}" if p in seconds else "" for p in ("stock", "tuned")),
        ]
        yield f"| {' | '.join(cells)} |"


def report(runs: Iterable[dict[str, Any]]) -> str:
    shapes: dict[tuple[int, int], Times] = defaultdict(lambda: defaultdict(dict))
    notes = {LEGEND: None}
    for run in runs:
        for entry in run["benchmarks"]:
            info = entry["extra_info"]
            if "peak_blocks" in info:
                shape = f"{info['rank']} × {info['length']:,}"
                peak = f"{info['peak_blocks']:.2f} blocks of {shape}"
                notes[f"Peak memory of a step, beyond the model's own: {peak}."] = None
            elif "kernel" in info:
                times = shapes[info["length"], info["rank"]]
                times[info["kernel"]][info["contender"]] = entry["stats"]["min"]
                cpu = f"{info['threads']} threads of {run['machine_info']['cpu']['brand_raw']}"
                hardware = info.get("gpu", cpu)
                notes[f"{hardware}; {info['backend']} backend; torch {torch.__version__}."] = None
    lines = [
        line
        for kernel in KERNELS
        for (length, rank), times in sorted(shapes.items())
        if "lrsfn" in times[kernel]
        for line in _rows(kernel, rank, length, times)
    ]
    lines.sort(key=lambda line: line.startswith("| chain, net"))
    return "\n\n".join([*notes, "\n".join([HEADER, *lines])])


if __name__ == "__main__":
    print("# Kernel benchmarks\n")
    print(report(json.loads(Path(name).read_text()) for name in sys.argv[1:]))
