"""Loss against time on Fashion-MNIST: python -m bench.races.mini_batch tune race report

A decaying schedule reaches its loss only at its end. So "time to AdamW's loss" comes from whole
runs with shorter or longer schedules, interpolated between the two that straddle that loss.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pytorch_optimizer
import torch

import lrsfn
from bench.fashion_mnist import load
from bench.races import harness
from bench.races.harness import LEARNING_RATES, Clock, Settings
from bench.races.stochastic_problems import HELD_OUT, TUNING

PROBLEMS, STEPS = TUNING | HELD_OUT, {128: 1400, 1024: 300}
SETTINGS, RUNS = harness.RESULTS / "mini_batch_settings.json", harness.OUTPUT / "mini_batch.json"
OURS, ADAMW = "AdamLRSFN", "AdamW"
# Each optimizer, and the learning rate that its search starts from.
METHODS: dict[str, tuple[Callable[..., Any], float]] = {
    ADAMW: (functools.partial(torch.optim.AdamW, fused=True), 1e-2),
    OURS: (lrsfn.AdamLRSFN, 1e-2),
    "SGD": (functools.partial(torch.optim.SGD, momentum=0.9, fused=True), 0.1),
    "SOAP": (pytorch_optimizer.SOAP, 1e-2),
}
SHARES = [0.1, 0.2, 0.36, 0.6, 1, 1.5]  # of AdamW's steps
# SOAP's steps cost several of AdamW's, so it is tuned on, and starts from, a schedule of like time.
FIRST_SHARE = dict.fromkeys(METHODS, 1.0) | {"SOAP": 0.2}


def run(
    name: str,
    batch: int,
    method: str,
    seed: int,
    settings: Settings,
    clock: Clock,
    share: float,
) -> dict[str, float]:
    (images, labels), steps = load(train=True), round(share * STEPS[batch])
    torch.manual_seed(seed)
    task = PROBLEMS[name]()
    optimizer = METHODS[method][0](task.model.parameters(), **settings)
    order = torch.cat(
        [torch.randperm(len(images)) for _ in range(steps * batch // len(images) + 1)]
    )
    start = clock()
    for step, rows in enumerate(order.split(batch)[:steps]):
        factor = min(1, (step + 1) / (0.05 * steps)) * (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.param_groups[0]["lr"] = settings["lr"] * factor
        loss = functools.partial(task.loss, images.index_select(0, rows), labels[rows])
        if method == OURS:
            optimizer.step(loss)
        else:
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    seconds = clock() - start
    with torch.no_grad():
        pieces = zip(images.split(1000), labels.split(1000), strict=True)
        trained = statistics.mean(task.loss(*piece).item() for piece in pieces)
        return {"seconds": seconds, "loss": trained, "error": task.error(*load(train=False)).item()}


def warm_up() -> None:
    for method in METHODS:
        run("logistic", 128, method, 0, {"lr": 1e-3}, harness.TUNING_CLOCK, 0.01)


def tune(job: tuple[str, int, str]) -> Settings:
    def final_loss(settings: Settings) -> float:
        try:
            share = FIRST_SHARE[job[2]]
            return run(*job, harness.TUNING_SEED, settings, harness.TUNING_CLOCK, share)["loss"]
        except RuntimeError:  # diverged
            return math.inf

    return harness.tune({"lr": (LEARNING_RATES, METHODS[job[2]][1])}, final_loss)


def race(job: tuple[str, int, int, list[str]]) -> list[tuple[str, Any]]:
    """One seed of one setting: the full run of each method, then the runs that straddle AdamW's."""
    name, batch, seed, methods = job
    tuned, results = harness.read(SETTINGS), {}
    for method in dict.fromkeys([ADAMW, *methods]):
        settings = tuned[f"{name}/{batch}/{method}"]
        timed = functools.partial(run, name, batch, method, seed, settings, harness.RACE_CLOCK)
        results[method] = runs = [timed(FIRST_SHARE[method])]
        goal, first = results[ADAMW][0], SHARES.index(FIRST_SHARE[method])
        ahead = runs[0]["loss"] < goal["loss"]
        for share in SHARES[:first][::-1] if ahead else SHARES[first + 1 :]:
            # A peer that is behind after AdamW's time has lost; we also want to know by how much.
            if method != OURS and not ahead and runs[-1]["seconds"] >= goal["seconds"]:
                break
            runs.append(timed(share))
            if (runs[-1]["loss"] < goal["loss"]) != ahead:
                break
    return [(f"{name}/{batch}/{method}/{seed}", runs) for method, runs in results.items()]


def speedup(runs: list[dict[str, float]], adamw: dict[str, float]) -> float:
    """How many times sooner AdamW's loss is reached; zero if even the longest run fell short."""
    losses, seconds = zip(*sorted((r["loss"], r["seconds"]) for r in runs[-2:]), strict=True)
    if not losses[0] <= adamw["loss"]:
        return 0.0
    return adamw["seconds"] / math.exp(np.interp(adamw["loss"], losses, np.log(seconds)))


def report() -> None:
    results, rows = harness.read(RUNS), []
    figure, axes = plt.subplots(2, 4, figsize=(14, 6), layout="constrained")
    for axis, (name, batch) in zip(axes.T.flat, itertools.product(PROBLEMS, STEPS), strict=True):
        seeds = {m: [results[f"{name}/{batch}/{m}/{s}"] for s in harness.SEEDS] for m in METHODS}
        cells = []
        for colour, (method, runs) in enumerate(seeds.items()):
            loss, error, seconds = (
                statistics.median(r[0][key] for r in runs) for key in ("loss", "error", "seconds")
            )
            cells.append(f"{loss:.3f} ({error:.3f}), {seconds:.1f} s")
            if method != ADAMW:
                sooner = statistics.median(map(speedup, runs, (r[0] for r in seeds[ADAMW])))
                cells[-1] += f", **{sooner:.2f}×**" if sooner else ", not reached"
            for index, one in enumerate(runs):
                points = zip(*((r["seconds"], r["loss"]) for r in one), strict=True)
                axis.plot(*points, f"C{colour}o-", label=None if index else method, alpha=0.7)
        title = f"{name}, batch {batch}" + ", held out" * (name in HELD_OUT)
        axis.set(title=title)
        rows.append([title, *cells])
    axes[0, 0].legend()
    figure.supxlabel("seconds; each point is a whole run with its own schedule")
    figure.supylabel("final training loss")
    figure.savefig(harness.RESULTS / "mini_batch.png", dpi=70)
    print(harness.table(["Problem", *METHODS], rows))


def main() -> None:
    options = harness.parse(__doc__, PROBLEMS, METHODS)
    if "tune" in options.stages:
        jobs = list(itertools.product(options.problems, STEPS, options.methods))
        found = harness.run_all(tune, jobs, options.workers, warm_up)
        keys = ("/".join(map(str, job)) for job in jobs)
        harness.merge_into(SETTINGS, zip(keys, found, strict=True))
    if "race" in options.stages:
        races = itertools.product(options.problems, STEPS, harness.SEEDS, [options.methods])
        harness.merge_into(
            RUNS, itertools.chain(*harness.run_all(race, races, options.workers, warm_up))
        )
    if "report" in options.stages:
        report()


if __name__ == "__main__":
    main()
