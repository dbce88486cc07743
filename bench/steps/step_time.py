"""Seconds for one step of the paper's algorithm at rank 40, beside the two PyTorch peers.

    python -m bench.steps.step_time [MODEL ...] [--hessian-batch N ...] [--save]

The peers get the fastest of a loop and two sizes of vmap. With --extrapolate, a peer's step is its
gradient, its graph and 80 products at the rate of a few; its block algebra is counted as free.
"""

import argparse

import torch

import lrsfn
from bench.peers import PEERS
from bench.steps import plain_autograd
from bench.steps.measure import fastest, report
from bench.steps.workloads import MODELS, TUNED_ON, Workload, build

# So small a rate keeps every timing at the same weights.
RANK, DAMPING, RATE = 40, 1e-3, 1e-9


def best_chunk(workload: Workload, size: int) -> tuple[int, float]:
    """The peers' fastest chunk, and its seconds per product. A slow product rules out wide ones."""
    rates: dict[int, float] = {}
    for chunk in (1, 8, RANK):
        if rates and chunk * rates[1] > 1.5 or chunk * size > 10**8:
            break
        multiply, rows = plain_autograd.products(workload, chunk), torch.rand(2, chunk, size)
        rates[chunk] = fastest(lambda m=multiply, r=rows: m(*r), 0.1, runs=2) / chunk
        if rates[chunk] > rates[1]:
            break
    return min(rates.items(), key=lambda item: item[1])


def exact_optimizer(workload: Workload, rank: int) -> lrsfn.LRSFN:
    exact = {"refresh_every": 1, "momentum": 0, "safeguard": False}
    return lrsfn.LRSFN(workload.params, lr=RATE, rank=rank, damping=DAMPING, **exact)


def time_lrsfn(workload: Workload, seconds: float, runs: int, rank: int) -> tuple[float, float]:
    """Seconds, and the sum of the eigenvalues' magnitudes."""
    optimizer = exact_optimizer(workload, rank)
    elapsed = fastest(lambda: optimizer.step(workload.loss, workload.hessian_loss), seconds, runs)
    last = optimizer.last_step
    if last.status != "ok" or last.hessian_products != 2 * rank:
        raise SystemExit(f"lrsfn did not take a whole step: {last}")
    return elapsed, float(last.eigenvalues.abs().sum())


def compare(workload: Workload, options: argparse.Namespace) -> dict[str, object]:
    size = sum(param.numel() for param in workload.params)
    chunk, product = best_chunk(workload, size)
    ours, spectrum = time_lrsfn(workload, options.seconds, options.runs, options.rank)
    peers: dict[str, float] = {}
    if options.extrapolate:
        setup = fastest(lambda: plain_autograd.gradient(workload), 0)
        setup += fastest(lambda: plain_autograd.products(workload, chunk), 0)
        peers["extrapolated"] = setup + 2 * options.rank * product
    else:
        blocks = torch.ones(2, options.rank, size)
        for name, peer in PEERS.items():

            def step(peer=peer) -> None:
                values = plain_autograd.step(workload, peer, chunk, blocks, RATE, DAMPING)
                if not 0.75 < values.abs().sum() / spectrum < 1.33:
                    raise SystemExit("a peer and lrsfn found different spectra")

            peers[name] = fastest(step, options.seconds)
    figures = {"weights": size, "rank": options.rank, "peer_chunk": chunk, **peers}
    return figures | {"lrsfn": ours, "ratio": min(peers.values()) / ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=", ".join(MODELS))
    parser.add_argument("--hessian-batch", type=int, nargs="+", default=[8])
    parser.add_argument("--rank", type=int, default=RANK)
    parser.add_argument("--seconds", type=float, default=2, help="start no new run after this long")
    parser.add_argument("--runs", type=int, default=2, help="of lrsfn, whose first one allocates")
    parser.add_argument("--extrapolate", action="store_true")
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    if torch.cuda.is_available():
        torch.set_default_device("cuda")
    for name in options.models or [make.__name__ for make in TUNED_ON]:
        for batch in options.hessian_batch:
            figures = compare(build(name, batch), options)
            report("step_time", f"{name}, Hessian batch {batch}", figures, options.save)


if __name__ == "__main__":
    main()
