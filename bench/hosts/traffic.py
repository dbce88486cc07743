"""The bytes that a rank writes to its sockets in a step, as Linux counts them, beside DDP's own.

torchrun --standalone --nproc-per-node 2 -m bench.hosts.traffic [--save]
"""

import functools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lrsfn
from bench.steps.measure import report

RANK = 20


def written() -> int:
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


def megabytes(make) -> dict[str, object]:
    """For the third step, which refreshes the curvature, and the fourth, which does not."""
    torch.manual_seed(dist.get_rank())
    network = nn.Sequential(nn.Linear(500, 250), nn.Tanh(), nn.Linear(250, 500))
    model, x = DistributedDataParallel(network), torch.rand(8, 500)
    optimizer, sent = make(model.parameters()), []

    def closure() -> None:
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()

    for _ in range(4):
        dist.barrier()
        start = written()
        optimizer.step(closure)
        dist.barrier()
        sent.append(written() - start)
    mean = torch.tensor(sent[2:], dtype=torch.float64) / dist.get_world_size() / 1e6
    dist.all_reduce(mean)
    return dict(zip(["refresh_step_mb", "other_step_mb"], mean.tolist(), strict=True))


def main() -> None:
    dist.init_process_group("gloo")
    sketching = functools.partial(lrsfn.LRSFN, rank=RANK, refresh_every=2, warmup_steps=0)
    optimizers = {
        "AdamW": torch.optim.AdamW,
        "AdamLRSFN": functools.partial(lrsfn.AdamLRSFN, refresh_every=2),
        "LRSFN": sketching,
        "LRSFN, sharded": functools.partial(
            sketching, process_group=dist.group.WORLD, shard_basis=True
        ),
    }
    for name, make in optimizers.items():
        figures = megabytes(make)
        if dist.get_rank() == 0:
            report(
                "traffic", f"{name}, {dist.get_world_size()} ranks", figures, "--save" in sys.argv
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
