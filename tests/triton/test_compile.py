"""Every launch shape compiles for GPUs that are not there, into code without known traps."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lrsfn_kernels.backends.triton_backend import shapes

ROOT = Path(__file__).parents[2]
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}  # for one program
PASSES = {"gram": shapes.GRAM, "transform": shapes.TRANSFORM, "project": shapes.PROJECT}


def every_case(dtype):
    cases = [f"{name}:{s.rows}:{dtype}" for name, table in PASSES.items() for s in table.aligned]
    cases += [
        f"{name}:{shape.rows}:{dtype}:ragged"
        for name, table in PASSES.items()
        for shape in table.unaligned
    ]
    plain = ["fill_probes:40", "update:40", "gram:128"]
    plain += [f"transform:{shape.rows}" for shape in shapes.TALL_TRANSFORM]
    cases += [f"{case}:{dtype}{layout}" for case in plain for layout in ("", ":ragged")]
    if dtype == "float32":
        small = ("whiten", "eigh", "spectrum")
        cases += [f"{name}:{shape.rows}:float64" for name in small for shape in shapes.SMALL]
    return cases


def step_cases(dtype):
    """What an optimizer launches at the default rank."""
    return [f"{name}:48:{dtype}" for name in ("fill_probes", *PASSES, "update")]


def compile_cases(architecture, cases):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.triton.ahead_of_time", str(architecture), *cases]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    reports = [json.loads(line) for line in run.stdout.splitlines()]
    assert [report["case"] for report in reports] == cases
    return reports


def faults(architecture, report):
    name, rank, dtype, *ragged = report["case"].split(":")
    found = [trap for trap in ("tf32", "atomics", "approximate") if report[trap]]
    if report["shared_bytes"] > SHARED_BYTES[architecture]:
        found.append(f"{report['shared_bytes']} bytes of shared memory")
    if architecture != 90 or int(rank) > shapes.ONE_PROGRAM_RANK:
        return found
    if report["spilled_bytes"]:
        found.append(f"{report['spilled_bytes']} bytes spilled")
    if name in PASSES and not report["float64_mma"]:
        found.append("no tensor cores")
    if name in PASSES and not ragged and not report["wide_loads"]:
        found.append("narrow loads")
    if name in PASSES and not ragged and dtype == "float32":
        # Each quarter of a processor has 16,384 registers, and each program reserves 1 KiB.
        warps = 4 * (16384 // (32 * 8 * -(-report["registers"] // 8)))
        fit = min(warps // report["warps"], (228 << 10) // (report["shared_bytes"] + 1024))
        if fit < shapes.shape_for(PASSES[name].aligned, int(rank)).resident:
            found.append(f"only {fit} programs fit on a processor")
    return found


def check(architecture, cases):
    found = {r["case"]: faults(architecture, r) for r in compile_cases(architecture, cases)}
    assert {case: traps for case, traps in found.items() if traps} == {}


def test_every_shape_compiles_for_the_h100():
    check(90, every_case("float32") + step_cases("bfloat16") + step_cases("float64"))


@pytest.mark.parametrize("architecture", [80, 89, 100])
def test_a_step_compiles(architecture):
    check(architecture, [*step_cases("float32"), "spectrum:16:float64"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_every_shape_compiles(architecture, dtype):
    check(architecture, every_case(dtype))
