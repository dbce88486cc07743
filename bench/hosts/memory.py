"""Resident memory after 100 and after 1,100 steps, with a closure that calls backward.

python -m bench.hosts.memory [--save]
"""

import os
import sys
from pathlib import Path

import torch
from torch import nn

import lrsfn
from bench.steps.measure import report

OPTIMIZERS = {
    "LRSFN": lambda params: lrsfn.LRSFN(params, rank=8, refresh_every=10),
    "AdamLRSFN": lambda params: lrsfn.AdamLRSFN(params, refresh_every=10),
    "FullBatchLRSFN": lambda params: lrsfn.FullBatchLRSFN(params, max_iter=1, history_size=32),
}


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def measure(make, keep_losses: bool) -> dict[str, object]:
    model = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128))
    optimizer, losses, sizes = make(model.parameters()), [], []

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        loss = (model(x) - x).square().mean()
        loss.backward()
        return loss

    for steps in (100, 1000):
        for _ in range(steps):
            x = torch.rand(64, 128)
            loss = optimizer.step(closure)
            losses.append(loss if keep_losses else loss.item())
        sizes.append(resident_megabytes())
    return {"after_100_mb": sizes[0], "growth_mb": sizes[1] - sizes[0]}


if __name__ == "__main__":
    for keep_losses in (False, True):
        for name, make in OPTIMIZERS.items():
            case = name + ", keeping every loss tensor" * keep_losses
            report("loop_memory", case, measure(make, keep_losses), "--save" in sys.argv)
