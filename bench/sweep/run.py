"""Everything at every size, against plain PyTorch: python -m bench.sweep.run [--save]

A result gives lrsfn's milliseconds, and in brackets how many times as fast as plain PyTorch that
is: with 4 tensors, and then with 1,000 (100 at d = 100). The largest size takes half an hour.
"""

import argparse
import gc
import itertools

import torch

from bench.races.harness import merge_into
from bench.steps.measure import RESULTS, fastest
from bench.sweep.cases import CASES, DENSE, KERNELS, LARGEST_DENSE, Model

SIZES, DTYPES = (10**2, 10**4, 10**6, 3 * 10**7), ("float32", "float64", "bfloat16")


def cell(name: str, size: int, many: bool, dtype: torch.dtype, seconds: float) -> str | None:
    if (name in DENSE and size > LARGEST_DENSE) or (name in KERNELS and many):
        return None
    torch.set_default_dtype(torch.promote_types(dtype, torch.float32))
    runs = 2 if size < 10**7 else 1  # a first run may pay for lazy imports
    ours, theirs = (fastest(run, seconds, runs) for run in CASES[name](Model(size, many, dtype)))
    gc.collect()
    return f"{float(f'{1e3 * ours:.2g}'):g} ({theirs / ours:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--sizes", nargs="+", type=float, default=SIZES)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--seconds", type=float, default=0.4, help="to repeat each timing for")
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    for name, dtype, size in itertools.product(options.cases, options.dtypes, options.sizes):
        arguments = getattr(torch, dtype), options.seconds
        cells = (cell(name, int(size), many, *arguments) for many in (False, True))
        if result := "; ".join(filter(None, cells)):
            print(key := f"{name}, {dtype}, d = {size:.0e}", result, flush=True)
            if options.save:
                merge_into(RESULTS / "sweep.json", [(key, result)])


if __name__ == "__main__":
    main()
