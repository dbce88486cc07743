"""Compile the kernels for a GPU that is not there, through the backend's own launchers.

    python -m tests.triton.ahead_of_time 90 gram:40:float32 update:40:bfloat16:ragged

prints a line of JSON for each case. It needs a process without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from lrsfn_kernels.backends.interface import arithmetic_dtype
from lrsfn_kernels.backends.triton_backend.backend import TritonBackend
from lrsfn_kernels.backends.triton_backend.chip import COMPILER_OPTIONS, FAST_FLOAT64, Chip


@dataclass(frozen=True)
class CompilingChip(Chip):
    compiled: list = field(default_factory=list)

    def launch(self, kernel, grid, *arguments, **options):
        self.compiled.append(kernel.warmup(*arguments, grid=grid, **options, **COMPILER_OPTIONS))


def call(backend, primitive, rank, dtype, ragged):
    block = torch.empty(rank, 1001 if ragged else 1024, dtype=dtype)
    vectors = torch.empty(2, block.shape[1], dtype=arithmetic_dtype(dtype))
    square = torch.empty(rank, rank, dtype=torch.float64)
    line = torch.empty(rank, dtype=torch.float64)
    extras = (vectors[1], torch.tensor(True)) if ragged else (None, None)
    arguments = {
        "fill_probes": (block, torch.zeros(2, dtype=torch.int64), 0),
        "gram": (block, line, False),
        "transform": (block, square, line),
        "project": (block, vectors),
        "update": ([block[0]], square, block, line, vectors[0], *extras),
        "whiten": (square, 1e-14, -1.0),
        "eigh": (square,),
        "spectrum": (square, square, line, False),
    }
    getattr(backend, primitive)(*arguments[primitive])


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    ptx = "\n".join(line for line in kernel.asm["ptx"].splitlines() if "//" not in line[:3])
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": kernel.metadata.shared,
        "warps": kernel.metadata.num_warps,
        "tf32": ".tf32" in ptx,
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
        "approximate": bool(re.search(r"\.approx\.|\bdiv\.full\.", ptx)),
        "float64_mma": bool(re.search(r"mma\.sync\S*\.f64", ptx)),
        "wide_loads": bool(
            re.search(r"cp\.async\S+ [^;]*\], (0x10|16)\b|ld\.global\S*\.v[24]", ptx)
        ),
    }


def compile_case(architecture, case):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    primitive, rank, dtype, *ragged = case.split(":")
    chip = CompilingChip(torch.device("cpu"), 132, divmod(architecture, 10) in FAST_FLOAT64)
    call(TritonBackend(chip), primitive, int(rank), getattr(torch, dtype), bool(ragged))
    return chip.compiled[0]


if __name__ == "__main__":
    for case in sys.argv[2:]:
        print(
            json.dumps({"case": case, **describe(compile_case(int(sys.argv[1]), case))}), flush=True
        )
