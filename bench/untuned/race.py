"""`LRSFN(params)` against AdamW, at a constant rate.

python -m bench.untuned.race tune race report
"""

import functools
import itertools
import statistics
from typing import Any

import torch
from matplotlib.figure import Figure

import lrsfn
from bench.races import harness
from bench.races.harness import LEARNING_RATES, Settings
from bench.untuned.problems import HELD_OUT, TUNING

PROBLEMS = TUNING | HELD_OUT
STEPS, SETTLED, CHECK_EVERY = 3000, 300, 20
SEEDS, TUNING_SEEDS = (11, 12, 13, 14, 15), (0, 1)
SETTINGS, RUNS = harness.RESULTS / "untuned_settings.json", harness.OUTPUT / "untuned.json"
OURS, DEFAULT, TUNED, ABLATION = "LRSFN", "AdamW", "tuned AdamW", "LRSFN, rank=1"
_adamw = functools.partial(torch.optim.AdamW, fused=True)
METHODS: dict[str, Any] = {
    OURS: lrsfn.LRSFN,
    DEFAULT: _adamw,
    TUNED: _adamw,
    ABLATION: functools.partial(lrsfn.LRSFN, rank=1),
}


def run(
    name: str, method: str, seed: int, settings: Settings, steps: int, check_every: int
) -> dict[str, Any]:
    """The loss on all training data and the seconds spent, at the start and at each check."""
    torch.manual_seed(seed)
    problem = PROBLEMS[name]()
    optimizer, size = METHODS[method](problem.model.parameters(), **settings), len(problem.train)
    order = torch.cat([torch.randperm(size) for _ in range(steps * problem.batch // size + 1)])
    losses, held_out = ([problem.full_loss(rows)] for rows in (problem.train, problem.held_out))
    seconds = [0.0]
    for batches in order[: steps * problem.batch].view(-1, check_every, problem.batch):
        start = harness.TUNING_CLOCK()
        for rows in batches:
            if isinstance(optimizer, lrsfn.LRSFN):
                optimizer.step(functools.partial(problem.loss, rows))
            else:
                optimizer.zero_grad()
                problem.loss(rows).backward()
                optimizer.step()
        seconds.append(seconds[-1] + harness.TUNING_CLOCK() - start)
        losses.append(problem.full_loss(problem.train))
        held_out.append(problem.full_loss(problem.held_out))
    return {"losses": losses, "held out": held_out, "seconds": seconds}


def given_back(losses: list[float], settled: int) -> float:
    """The largest share of the best gain so far that is lost again, from index `settled` on."""
    lowest = list(itertools.accumulate(losses, min))
    pairs = zip(losses[settled:], lowest[settled:], strict=True)
    return max((loss - best) / (losses[0] - best) for loss, best in pairs)


def warm_up() -> None:
    for method in METHODS:
        run("cross_entropy", method, 0, {}, 2, 1)


def tune(name: str) -> Settings:
    def final_loss(settings: Settings) -> float:
        runs = [run(name, TUNED, seed, settings, STEPS, STEPS) for seed in TUNING_SEEDS]
        return statistics.fmean(one["losses"][-1] for one in runs)

    return harness.tune({"lr": (LEARNING_RATES, 3e-3)}, final_loss)


def race(job: tuple[str, str, int]) -> tuple[str, Any]:
    name, method, seed = job
    settings = harness.read(SETTINGS)[name] if method == TUNED else {}
    return f"{name}/{method}/{seed}", run(name, method, seed, settings, STEPS, CHECK_EVERY)


def _median_curve(runs: list[dict[str, Any]], key: str) -> list[float]:
    return [statistics.median(values) for values in zip(*(r[key] for r in runs), strict=True)]


def _sooner(ours: list[dict[str, Any]], peer: list[dict[str, Any]]) -> str:
    """The peer's time to its lowest median loss, over ours to the same loss."""
    goal = min(_median_curve(peer, "losses"))

    def seconds(runs: list[dict[str, Any]]) -> float | None:
        curve = zip(_median_curve(runs, "seconds"), _median_curve(runs, "losses"), strict=True)
        return next((time for time, loss in curve if loss <= goal), None)

    return f"{seconds(peer) / own:.2f}×" if (own := seconds(ours)) else "never"


def report() -> None:
    results, rates, training, testing = harness.read(RUNS), harness.read(SETTINGS), [], []
    figure = Figure(figsize=(17, 9), layout="constrained")
    axes = list(figure.subplots(3, 5).flat)
    for axis, name in zip(axes, PROBLEMS, strict=False):
        runs = {m: [results[f"{name}/{m}/{seed}"] for seed in SEEDS] for m in METHODS}
        losses = {method: _median_curve(runs[method], "losses") for method in METHODS}
        worst = [
            max(given_back(r["losses"], SETTLED // CHECK_EVERY) for r in runs[method])
            for method in (OURS, TUNED)
        ]
        title = f"{name}, {PROBLEMS[name]().batch}" + ", unseen" * (name in HELD_OUT)
        finals = [f"{losses[method][-1]:.4g}" for method in METHODS]
        finals[2] += f" ({rates[name]['lr']:g})"
        training.append([title, *finals, *(f"{share:.1%}" for share in worst)])
        held_out = [_median_curve(runs[method], "held out") for method in (OURS, DEFAULT, TUNED)]
        cost = [_median_curve(runs[method], "seconds")[-1] for method in (OURS, DEFAULT)]
        testing.append(
            [name, *(f"{min(curve):.4g} ({curve[-1]:.4g})" for curve in held_out)]
            + [
                f"{cost[0] / cost[1]:.1f}×",
                *(_sooner(runs[OURS], runs[m]) for m in (DEFAULT, TUNED)),
            ]
        )
        for method in (OURS, DEFAULT, TUNED):
            axis.plot(range(0, STEPS + 1, CHECK_EVERY), losses[method], label=method)
        lowest, highest = min(map(min, losses.values())), losses[DEFAULT][SETTLED // CHECK_EVERY]
        axis.set(title=title, yscale="log" if lowest > 0 else "linear")
        axis.set_ylim(lowest - 0.02 * abs(lowest), highest)
    axes[0].legend()
    axes[-1].set_visible(False)
    figure.supxlabel("step")
    figure.supylabel("median loss on all training data")
    figure.savefig(harness.RESULTS / "untuned.png", dpi=65)
    header = ["Problem, batch", *METHODS, f"Given back, {OURS}", f"Given back, {TUNED}"]
    print(harness.table(header, training))
    header = ["Problem", OURS, DEFAULT, TUNED, "Cost of a step", "Sooner than AdamW", "Than tuned"]
    print(harness.table(header, testing))


def main() -> None:
    options = harness.parse(__doc__, PROBLEMS, METHODS)
    if "tune" in options.stages:
        found = harness.run_all(tune, options.problems, options.workers, warm_up)
        harness.merge_into(SETTINGS, zip(options.problems, found, strict=True))
    if "race" in options.stages:
        jobs = itertools.product(options.problems, options.methods, SEEDS)
        harness.merge_into(RUNS, harness.run_all(race, jobs, options.workers, warm_up))
    if "report" in options.stages:
        report()


if __name__ == "__main__":
    main()
