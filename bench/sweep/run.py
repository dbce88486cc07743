"""Everything at every size, against plain PyTorch: python -m bench.sweep.run [--save]"""

import argparse
import gc
import itertools

import torch

from bench.races.harness import table
from bench.steps.measure import RESULTS, fastest
from bench.sweep.cases import CASES, DENSE, KERNELS, LARGEST_DENSE, Model

SIZES, DTYPES = (10**2, 10**4, 10**6, 3 * 10**7), ("float32", "float64", "bfloat16")
LEGEND = """# Every function at every size

`python -m bench.sweep.run --save`. A cell gives lrsfn's milliseconds, and in brackets how many
times as fast as plain PyTorch that is, with 4 tensors and then with 1,000 (100 at d = 100).

"""


def cell(name: str, size: int, many: bool, dtype: torch.dtype, seconds: float) -> str | None:
    if (name in DENSE and size > LARGEST_DENSE) or (name in KERNELS and many):
        return None
    torch.set_default_dtype(torch.promote_types(dtype, torch.float32))
    ours, theirs = (fastest(run, seconds) for run in CASES[name](Model(size, many, dtype)))
    gc.collect()
    return f"{float(f'{1e3 * ours:.2g}'):g} ({theirs / ours:.2f}×)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--sizes", nargs="+", type=float, default=SIZES)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--seconds", type=float, default=0.4, help="to repeat each timing for")
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    rows = []
    for name, dtype in itertools.product(options.cases, options.dtypes):
        rows.append([name, dtype])
        for size in map(int, options.sizes):
            cells = (cell(name, size, m, getattr(torch, dtype), options.seconds) for m in (0, 1))
            rows[-1].append("; ".join(filter(None, cells)))
        print(" | ".join(rows[-1]), flush=True)
    if options.save:
        header = ["Function", "dtype", *(f"d = {int(size):,}" for size in options.sizes)]
        (RESULTS / "sweep.md").write_text(LEGEND + table(header, rows))


if __name__ == "__main__":
    main()
