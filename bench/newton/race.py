"""Seconds for Newton-CG to reach a loss, beside pytorch-minimize's and torchzero's.

    python -m bench.newton.race tune race

Every entrant's settings are tuned on one seed, and raced on three others, on one thread.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torchzero
from torch import Tensor
from tqdm import tqdm

import lrsfn
from bench.newton.problems import Classifier
from bench.races import harness
from bench.races.harness import Grid, Settings

# The target, and the seconds after which a run is given up.
PROBLEMS = {
    "logistic": (partial(Classifier, (784, 10), 5000), 0.23, 4.0),
    "mlp": (partial(Classifier, (784, 64, 10), 5000), 0.35, 6.0),
}
RESULTS = harness.RESULTS / "newton_race.json"
# Given the latest loss, says whether the run is over.
Finished = Callable[[float], bool]


def ours(
    problem: Classifier, params: list[Tensor], finished: Finished, batch=None, **options
) -> None:
    optimizer, loss = lrsfn.NewtonCG(params, **options), _watched(problem, finished)
    while True:
        optimizer.step(partial(loss, params), batch and partial(problem.loss, params, batch))


def minimize(problem: Classifier, params: list[Tensor], finished: Finished, method: str) -> None:
    """Its Newton-CG gives up at a limit on CG steps, so there is none to tune."""
    # It decorates one class with torch.jit.script, which recent releases of torch lack.
    vars(torch.jit).setdefault("script", lambda target: target)
    import torchmin

    loss, sizes = _watched(problem, finished), [p.numel() for p in params]

    def flat_loss(w: Tensor) -> Tensor:
        return loss([piece.view_as(p) for piece, p in zip(w.split(sizes), params, strict=True)])

    name, options = {
        "1-norm": ("newton-cg", {"normp": 1}),
        "2-norm": ("newton-cg", {"normp": 2}),
        "trust region": ("trust-ncg", {}),
    }[method]
    start = torch.cat([p.detach().flatten() for p in params])
    torchmin.minimize(flat_loss, start, name, tol=0.0, options=options)


def zero(
    problem: Classifier, params: list[Tensor], finished: Finished, trust: bool, **options
) -> None:
    if trust:
        modules = [torchzero.m.NewtonCGSteihaug(npc_terminate=True, **options)]
    else:
        modules = [torchzero.m.NewtonCG(npc_terminate=True, **options), torchzero.m.Backtracking()]
    optimizer, loss = torchzero.Optimizer(params, *modules), _watched(problem, finished)

    def closure(backward: bool = True) -> Tensor:
        value = loss(params)
        if backward:
            optimizer.zero_grad()
            value.backward()
        return value

    while True:
        optimizer.step(closure)


class _Over(Exception):
    pass


def _watched(problem: Classifier, finished: Finished) -> Callable[[list[Tensor]], Tensor]:
    """Every entrant stops at the first evaluation that reaches the target."""

    def loss(params: list[Tensor]) -> Tensor:
        value = problem.loss(params)
        if finished(value.item()):
            raise _Over
        return value

    return loss


_STEPS = [10, 20, 50, 100]
_OURS: Grid = {
    "search": (["armijo", "trust_region"], "trust_region"),
    "batch": ([500, 1000, 2000, None], 1000),
    "cg_steps": (_STEPS, 20),
}
_ZERO: Grid = {"maxiter": (_STEPS, 20), "tol": ([1e-8, 1e-3], 1e-8)}
ENTRANTS: dict[str, tuple[Callable[..., None], Grid]] = {
    "NewtonCG, defaults": (ours, {}),
    "NewtonCG, layer_rank=0": (partial(ours, layer_rank=0), {}),
    "NewtonCG, tuned": (partial(ours, forcing=0.1), _OURS),
    "pytorch-minimize": (minimize, {"method": (["1-norm", "2-norm", "trust region"], "2-norm")}),
    "torchzero, line search": (partial(zero, trust=False), _ZERO),
    "torchzero, trust region": (
        partial(zero, trust=True),
        _ZERO | {"hvp_method": (["fd_central", "fd_forward"], "fd_forward")},
    ),
}


def seconds(
    problem: Classifier, target: float, limit: float, run: Callable, seed: int, settings: Settings
) -> float:
    """Infinity if the run stops short or passes the limit."""
    params, reached, start = problem.start(seed), [], harness.RACE_CLOCK()

    def finished(loss: float) -> bool:
        elapsed = harness.RACE_CLOCK() - start
        if loss <= target:
            reached.append(elapsed)
        return loss <= target or elapsed > limit

    try:
        run(problem, params, finished, **settings)
    except _Over:
        return reached[0] if reached else math.inf
    return math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="+", choices=("tune", "race"))
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=list(ENTRANTS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.problems:
        make, target, limit = PROBLEMS[name]
        problem = make()
        for entrant in tqdm(options.entrants, name):
            (run, grid), key = ENTRANTS[entrant], f"{name}: {entrant}"
            # Lazy imports and kernel caches are paid for here.
            first = {setting: value for setting, (_, value) in grid.items()}
            for _ in range(2):
                seconds(problem, -math.inf, 0.1, run, 0, first)
            timed = partial(seconds, problem, target, limit, run)
            entry = harness.read(RESULTS).get(key, {})
            if "tune" in options.stages:
                entry = {"settings": harness.tune(grid, partial(timed, harness.TUNING_SEED))}
            if "race" in options.stages:
                times = [timed(seed, entry["settings"]) for seed in harness.SEEDS]
                entry |= {"seconds": [round(t, 3) for t in times]}
                tqdm.write(f"{key}: {statistics.median(times):.3g} s with {entry['settings']}")
            harness.merge_into(RESULTS, [(key, entry)])


if __name__ == "__main__":
    main()
