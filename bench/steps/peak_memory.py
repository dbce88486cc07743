"""The peak resident memory of a process that builds a model and takes two steps at rank 40.

python -m bench.steps.peak_memory MODEL [--hessian-batch N] [--save]
"""

import argparse
import resource
import sys

from bench.steps.measure import report
from bench.steps.step_time import RANK, exact_optimizer
from bench.steps.workloads import MODELS, build


def peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--hessian-batch", type=int, default=8)
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    # A first step imports parts of torch, which are no cost of the method.
    tiny = build("pinn", 1)
    exact_optimizer(tiny, 2).step(tiny.loss)
    workload = build(options.model, options.hessian_batch)
    optimizer = exact_optimizer(workload, RANK)
    workload.loss().backward()
    optimizer.zero_grad()
    before = peak_gigabytes()
    for _ in range(2):
        optimizer.step(workload.loss, workload.hessian_loss)
    block = 4e-9 * RANK * sum(param.numel() for param in workload.params)
    figures = {"gradient_only_gb": before, "peak_gb": peak_gigabytes(), "flat_block_gb": block}
    case = f"{options.model}, Hessian batch {options.hessian_batch}"
    report("step_memory", case, dict(figures), options.save)


if __name__ == "__main__":
    main()
