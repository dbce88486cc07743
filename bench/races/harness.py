"""What the two races share: the search for each peer's best settings, workers and result files."""

import argparse
import json
import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

RESULTS = Path(__file__).parents[1] / "results"
OUTPUT = Path("output")  # raw curves, too bulky to keep
SEEDS, TUNING_SEED = (1, 2, 3), 0
LEARNING_RATES = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 3.0]

Settings = dict[str, Any]
# For each setting, its ladder of values and the one to start from.
Grid = dict[str, tuple[Sequence[Any], Any]]
Clock = Callable[[], float]
# Tuning counts processor time, so that it can share the machine. Races count the wall's.
TUNING_CLOCK, RACE_CLOCK = time.process_time, time.perf_counter


def tune(grid: Grid, loss_of: Callable[[Settings], float]) -> Settings:
    """Walks each ladder in turn, for as long as the loss falls."""
    best = {name: start for name, (_, start) in grid.items()}
    lowest = loss_of(best) if grid else 0.0
    for name, (ladder, start) in grid.items():
        for rungs in (ladder[ladder.index(start) + 1 :], ladder[: ladder.index(start)][::-1]):
            for value in rungs:
                loss = loss_of(best | {name: value})
                if not (loss < lowest or lowest != lowest):
                    break
                best, lowest = best | {name: value}, loss
            if best[name] != start:
                break
    return best


def _start_worker(warm_up: Callable[[], None]) -> None:
    torch.set_num_threads(1)
    warm_up()


def run_all(
    work: Callable[[Any], Any], jobs: Iterable[Any], workers: int, warm_up: Callable[[], None]
) -> Iterator[Any]:
    """Each job on one thread, after a warm-up that pays for lazy imports."""
    jobs = list(jobs)
    with multiprocessing.get_context("spawn").Pool(workers, _start_worker, (warm_up,)) as pool:
        yield from tqdm(pool.imap(work, jobs), total=len(jobs))


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def merge_into(path: Path, entries: Iterable[tuple[str, Any]]) -> None:
    """One entry a line. A partial or interrupted run replaces only those that it has finished."""
    merged = read(path)
    path.parent.mkdir(exist_ok=True)
    try:
        merged.update(entries)
    finally:
        lines = (f"{json.dumps(key)}: {json.dumps(merged[key])}" for key in sorted(merged))
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def parse(description: str | None, problems: Iterable[str], methods: Iterable[str]) -> Any:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("stages", nargs="+", choices=("tune", "race", "report"))
    parser.add_argument("--problems", nargs="+", choices=list(problems), default=list(problems))
    parser.add_argument("--methods", nargs="+", choices=list(methods), default=list(methods))
    parser.add_argument("--workers", type=int, default=2, help="at most one for each core")
    return parser.parse_args()


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
