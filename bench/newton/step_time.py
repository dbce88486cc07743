"""Milliseconds for one step of each method, beside the same step in plain PyTorch.

python -m bench.newton.step_time [METHOD ...] [--save]
"""

import argparse
from functools import partial

import torch

from bench.newton import plain
from bench.newton.problems import Classifier
from bench.peers import add_to_parameters
from bench.steps.measure import fastest, report

# So small a rate keeps every timing at the same weights.
RATE, SGI_BATCH = 1e-9, 100
DENSE = {"logistic": ((49, 10), 1000), "mlp": ((49, 16, 10), 1000)}
LARGE = {"logistic": ((784, 10), 5000), "mlp": ((784, 64, 10), 5000)}
METHODS = {
    "Newton": (plain.newton, DENSE, {}),
    "SaddleFreeNewton": (plain.saddle_free_newton, DENSE, {"damping": 1e-2}),
    "CurvatureScaledGD": (plain.curvature_scaled_gd, LARGE, {"lanczos_steps": 10}),
    "LanczosSFN": (plain.lanczos_sfn, LARGE, {"rank": 20, "damping": 1.0}),
    # The damping keeps CG from stopping early at negative curvature.
    "NewtonCG": (plain.newton_cg, LARGE, {"cg_steps": 20, "damping": 12.0, "forcing": 0.0}),
    "NewtonSGI": (plain.newton_sgi, LARGE, {"inner_steps": 20, "inner_lr": 0.01}),
}


def compare(name: str, problem: Classifier, seconds: float) -> dict[str, object]:
    (peer, _, options), params = METHODS[name], problem.start(0)
    loss = partial(problem.loss, params)
    sampled = [partial(loss, SGI_BATCH)] if name == "NewtonSGI" else []
    optimizer = plain.counterpart(name, params, **options)

    def direction() -> torch.Tensor:
        torch.manual_seed(0)
        return peer(loss, params, *sampled, **options)

    expected, before = direction(), torch.cat([p.detach().flatten() for p in params])
    torch.manual_seed(0)
    optimizer.step(loss, *sampled)
    taken = torch.cat([p.detach().flatten() for p in params]) - before
    if (taken - expected).norm() > 0.05 * expected.norm():
        raise SystemExit(f"{name} and its peer took different steps")
    add_to_parameters(params, taken, -1.0)

    optimizer.param_groups[0]["lr"] = RATE
    theirs = fastest(lambda: add_to_parameters(params, direction(), RATE), seconds, 3)
    ours = fastest(lambda: optimizer.step(loss, *sampled), seconds, 3)
    figures = {"plain_ms": 1e3 * theirs, "lrsfn_ms": 1e3 * ours, "ratio": theirs / ours}
    return {"weights": len(before)} | figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", help=", ".join(METHODS))
    parser.add_argument("--seconds", type=float, default=0.7)
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    for name in options.methods or METHODS:
        for model, sizes in METHODS[name][1].items():
            figures = compare(name, Classifier(*sizes), options.seconds)
            report("newton_step_time", f"{name}, {model}", figures, options.save)


if __name__ == "__main__":
    main()
