"""Loss against time on deterministic problems: python -m bench.races.full_batch tune race report"""

import itertools
import math
import statistics
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch

from bench.races import harness
from bench.races.deterministic_problems import HELD_OUT, TUNING
from bench.races.full_batch_methods import ABLATION, BFGS, DENSE_LIMIT, LBFGS, METHODS, OURS, SOAP
from bench.races.harness import Clock, Settings

PROBLEMS, DTYPES = TUNING | HELD_OUT, ("float32", "float64")
SECONDS, RATIO_CAP = 4.0, 1000
SETTINGS, CURVES = harness.RESULTS / "full_batch_settings.json", harness.OUTPUT / "full_batch.json"


def run(
    name: str, dtype: str, method: str, seed: int, settings: Settings, clock: Clock, seconds: float
) -> dict[str, Any] | None:
    """The lowest loss above the optimum so far, at each time that it fell, and the final error."""
    torch.set_default_dtype(getattr(torch, dtype))
    torch.manual_seed(seed)
    problem = PROBLEMS[name]()
    if method == BFGS and sum(p.numel() for p in problem.params) > DENSE_LIMIT:
        return None
    if method == ABLATION and dtype == "float32":
        return None
    # A gap below the loss's own rounding cannot be told from zero.
    floor = max(torch.finfo().eps * problem.optimum, torch.finfo().eps ** 2)
    curve = [(0.0, problem.loss().item() - problem.optimum)]

    def report(loss: float) -> float:
        elapsed, gap = clock() - start, max(loss - problem.optimum, floor)
        if elapsed <= seconds and gap < 0.99 * curve[-1][1]:
            curve.append((elapsed, gap))
        return elapsed / seconds

    start = clock()
    METHODS[method][0](problem, report, **settings)
    report(problem.loss().item())
    return {"curve": curve, "error": problem.held_out_error().item()}


def warm_up() -> None:
    for method, (_, grid) in METHODS.items():
        settings = {name: start for name, (_, start) in grid.items()}
        run("poisson", "float32", method, 0, settings, harness.TUNING_CLOCK, 0.05)


def tune(job: tuple[str, str, str]) -> Settings:
    def final_gap(settings: Settings) -> float:
        result = run(*job, harness.TUNING_SEED, settings, harness.TUNING_CLOCK, SECONDS)
        return result["curve"][-1][1] if result else math.inf

    return harness.tune(METHODS[job[2]][1], final_gap)


def race(job: tuple[str, str, str, int]) -> dict[str, Any] | None:
    name, dtype, method, _ = job
    tuned = harness.read(SETTINGS)
    settings = tuned.get(f"{name}/float32/{method}", {}) | tuned.get(f"{name}/{dtype}/{method}", {})
    return run(*job, settings, harness.RACE_CLOCK, SECONDS)


def time_to(result: dict[str, Any], gap: float) -> float:
    return next((time for time, reached in result["curve"] if reached <= gap), math.inf)


def report() -> None:
    curves = harness.read(CURVES)

    def runs(name: str, dtype: str, method: str) -> list[dict[str, Any]]:
        return [r for seed in harness.SEEDS if (r := curves.get(f"{name}/{dtype}/{method}/{seed}"))]

    def final(results: list[dict[str, Any]]) -> float:
        return statistics.median(result["curve"][-1][1] for result in results)

    figure, axes = plt.subplots(4, 4, figsize=(14, 11), layout="constrained")
    rows, ratios = [], {}
    for axis, (name, dtype) in zip(axes.flat, itertools.product(PROBLEMS, DTYPES), strict=True):
        cells, times = [], np.linspace(0, SECONDS, 200)
        for colour, method in enumerate(METHODS):
            if not (results := runs(name, dtype, method)):
                cells.append("")
                continue
            error = statistics.median(result["error"] for result in results)
            cells.append(f"{final(results):.1e} ({error:.2g})")
            steps = [np.array(result["curve"]).T for result in results]
            gaps = [gap[np.searchsorted(time, times, "right") - 1] for time, gap in steps]
            axis.semilogy(times, np.median(gaps, 0), f"C{colour}", label=method)
            axis.fill_between(
                times, np.min(gaps, 0), np.max(gaps, 0), color=f"C{colour}", alpha=0.15
            )
        axis.set(title=f"{name}, {dtype}" + ", held out" * (name in HELD_OUT))
        ours, peer = runs(name, dtype, OURS), runs(name, dtype, LBFGS)
        # LBFGS is timed to where it stopped improving, not to the end of the race.
        sooner = statistics.median(
            theirs["curve"][-1][0] / time_to(mine, theirs["curve"][-1][1])
            for mine, theirs in zip(ours, peer, strict=True)
        )
        below = [final(runs(name, dtype, method)) / final(ours) for method in (LBFGS, SOAP)]
        ratios[name, dtype] = [*(min(max(b, 1 / RATIO_CAP), RATIO_CAP) for b in below), sooner]
        rows.append([f"{name}, {dtype}", *cells, f"{sooner:.1f}×" if sooner else "never"])
    figure.legend(*axes[0, 1].get_legend_handles_labels(), loc="outside upper center", ncols=7)
    figure.supxlabel("seconds")
    figure.supylabel("training loss above the optimum: median and range of 3 seeds")
    figure.savefig(harness.RESULTS / "full_batch.png", dpi=70)

    summary = []
    for label, names in (("tuning", TUNING), ("held out", HELD_OUT), ("all", PROBLEMS)):
        columns = zip(*(ratios[key] for key in ratios if key[0] in names), strict=True)
        *below, sooner = columns
        reached = [ratio for ratio in sooner if ratio]
        means = [f"{statistics.geometric_mean(column):.1f}×" for column in (*below, reached)]
        summary.append([label, *means[:2], f"{means[2]} on {len(reached)} of {len(sooner)}"])
    header = ["Problems", "Loss below LBFGS", "Loss below SOAP", "Sooner to LBFGS's loss"]
    print(harness.table(header, summary))
    print(harness.table(["Problem", *METHODS, "Sooner than LBFGS"], rows))


def main() -> None:
    options = harness.parse(__doc__, PROBLEMS, METHODS)
    cases = list(itertools.product(options.problems, DTYPES, options.methods))
    if "tune" in options.stages:
        # Only LBFGS behaves differently in float64; the others keep their float32 settings.
        jobs = [c for c in cases if METHODS[c[2]][1] and (c[1] == "float32" or c[2] == LBFGS)]
        found = harness.run_all(tune, jobs, options.workers, warm_up)
        harness.merge_into(SETTINGS, zip(map("/".join, jobs), found, strict=True))
    if "race" in options.stages:
        races = [(*case, seed) for case in cases for seed in harness.SEEDS]
        results = harness.run_all(race, races, options.workers, warm_up)
        keys = ("/".join(map(str, job)) for job in races)
        harness.merge_into(CURVES, zip(keys, results, strict=True))
    if "report" in options.stages:
        report()


if __name__ == "__main__":
    main()
