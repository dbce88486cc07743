"""Run the GPU tests, the validation and the kernel benchmarks, and write one results file.

Run it from a checkout. It needs no network, and lrsfn need not be installed. Each step is a process
of its own, so a crash or a hang costs only that step.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from bench.kernels.sizes import LENGTHS, RANKS, shape_id

ROOT = Path(__file__).parents[1]
PYTEST = "pytest -q --tb=short -p no:cacheprovider"
# Shares of the time limit, by which each phase must have ended.
BUILD_ENDS, CHECKS_END, BENCHMARKS_END = 0.2, 0.5, 0.95
SHAPE_SECONDS = 60
CHECKS = {
    **{
        f"CUDA: {name}": f"{PYTEST} tests/triton/test_cuda.py -k {shlex.quote(selection)}"
        for name, selection in {
            "graphs": "graph",
            "long blocks": "blocks",
            "the rest": "not graph and not blocks",
        }.items()
    },
    "Hessian products": f"{PYTEST} tests/curvature/test_cuda.py",
    "launch shapes": f"{PYTEST} tests/triton/test_launch_shapes.py",
    "optimizer steps": f"{PYTEST} tests/triton/test_steps.py",
    **{
        f"kernels: {name}": f"{PYTEST} tests/kernels/test_{name}.py -k triton"
        for name in ("passes", "small", "block_qr")
    },
    "validation": "lrsfn.validate --backend triton",
}
REHEARSED_CHECKS = {
    "optimizer steps": CHECKS["optimizer steps"],
    "validation": "lrsfn.validate --backend cpp --seeds 2",
}


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float
    output: str


class Runner:
    def __init__(self, folder: Path, seconds: float) -> None:
        self.start, self.seconds = time.monotonic(), seconds
        paths = [ROOT / "python", ROOT, folder, os.environ.get("PYTHONPATH", ROOT)]
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}

    def run(self, name: str, command: str, share: float, limit: float = float("inf")) -> Outcome:
        """`python -m command`, stopped after `limit` seconds or at that share of the whole time."""
        start = time.monotonic()
        timeout = min(limit, self.start + share * self.seconds - start)
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                code = subprocess.run(
                    [sys.executable, "-m", *shlex.split(command)],
                    cwd=ROOT,
                    env=self.environment,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    timeout=timeout,
                ).returncode
                verdict = f"FAILED (exit {code})" if code else "ok"
            except subprocess.TimeoutExpired:
                verdict = "OUT OF TIME"
            log.seek(0)
            print(f"{name}: {verdict}", flush=True)
            return Outcome(name, verdict, time.monotonic() - start, log.read())


def run_steps(folder: Path, seconds: float, rehearse: bool) -> list[Outcome]:
    runner, outcomes, place = Runner(folder, seconds), [], shlex.quote(str(folder))
    if importlib.util.find_spec("_lrsfn_cpp") is None:  # the tests compare with it
        build = f"pip install --no-index --no-deps --no-build-isolation --target {place} ."
        outcomes.append(runner.run("build", build, BUILD_ENDS))

    # Checks spend their time compiling, so they run together. Benchmarks need the GPU alone.
    checks = REHEARSED_CHECKS if rehearse else CHECKS
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outcomes += pool.map(lambda name: runner.run(name, checks[name], CHECKS_END), checks)

    shapes = sorted(((r, d) for d in LENGTHS[::-1] for r in RANKS), key=lambda s: s[0] != 40)
    selections = [shape_id(*shape) for shape in shapes] + ["peak_memory"]
    for selection in [shape_id(RANKS[0], LENGTHS[0])] if rehearse else selections:
        command = f"{PYTEST} bench/kernels -k {selection} --benchmark-quiet"
        command += f" --benchmark-json={place}/{selection}.json"
        outcomes.append(
            runner.run(f"benchmark {selection}", command, BENCHMARKS_END, SHAPE_SECONDS)
        )
    timings = shlex.join(str(path) for path in folder.glob("*.json") if path.stat().st_size)
    return [*outcomes, runner.run("report", f"bench.kernels.report {timings}", 1.0)]


def results(outcomes: list[Outcome], hardware: str) -> str:
    lines = ["# GPU check", "", hardware, "", "| Step | Result | Seconds |", "|---|---|--:|"]
    lines += [f"| {step.name} | {step.verdict} | {step.seconds:.0f} |" for step in outcomes]
    for step in outcomes:
        if step.name == "report" and step.verdict == "ok":
            lines += ["", "#" + step.output]
        elif step.verdict != "ok" or not step.name.startswith(("benchmark", "build")):
            lines += ["", f"## {step.name}", "", "```", step.output[-6000:].strip(), "```"]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "output" / "gpu_check.md")
    parser.add_argument("--seconds", type=float, default=470, help="the time limit (default 470)")
    parser.add_argument("--rehearse", action="store_true", help="a few small steps; needs no GPU")
    options = parser.parse_args()
    if not torch.cuda.is_available() and not options.rehearse:
        parser.error("torch finds no CUDA device; --rehearse tries the command without one")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton")]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        outcomes = run_steps(Path(folder), options.seconds, options.rehearse)
    options.output.write_text(results(outcomes, "; ".join([device, *versions]) + "."))
    print(f"Wrote {options.output}")
    return int(any(step.verdict != "ok" for step in outcomes))


if __name__ == "__main__":
    sys.exit(main())
