"""Timing, and the files that keep the latest result of each case."""

import json
import time
from collections.abc import Callable
from pathlib import Path

import torch

RESULTS = Path(__file__).parents[1] / "results"


def fastest(run: Callable[[], object], seconds: float, runs: int = 1) -> float:
    """The best of at least `runs` runs, and of any more that start within `seconds`."""
    times: list[float] = []
    while len(times) < runs or sum(times) < seconds:
        start = time.perf_counter()
        run()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def report(name: str, case: str, figures: dict[str, object], save: bool) -> None:
    """Print a case, and with `save` replace its line in results/NAME.json."""
    rounded = {k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in figures.items()}
    print(case, rounded, flush=True)
    if save:
        path = RESULTS / f"{name}.json"
        cases = (json.loads(path.read_text()) if path.exists() else {}) | {case: rounded}
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in cases.items()]
        RESULTS.mkdir(exist_ok=True)
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
