"""One launch of three ranks, on gloo over loopback, runs every case in `cases.py`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed.cases import CASES

COLLECTIVE_SECONDS = 120


def launch(ranks, *arguments):
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        + ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        + [*map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | loopback | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )


def test_every_case(tmp_path):
    result = launch(3, "-m", "tests.distributed.cases", tmp_path, COLLECTIVE_SECONDS)
    assert result.returncode == 0, result.stderr[-5000:]
    for rank in range(3):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        failures = [f"{name}\n{text}" for name, text in outcomes.items() if text != "passed"]
        if failures:
            pytest.fail(f"on rank {rank}:\n" + "\n".join(failures), pytrace=False)
        # Rank 2 dies in the last case.
        assert list(outcomes) == list(CASES)[: -1 if rank == 2 else None]


@pytest.mark.exhaustive
def test_trainers_on_two_ranks(tmp_path):
    result = launch(2, "-m", "tests.distributed.trainers", tmp_path)
    assert result.returncode == 0, result.stderr[-5000:]
