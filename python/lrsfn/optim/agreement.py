"""The check that ranks start alike. From there, equal inputs keep their decisions equal."""

import zlib

import torch
import torch.distributed as dist
from torch import Tensor

from lrsfn.curvature import Layout
from lrsfn.optim.parts import Options
from lrsfn_kernels.blocks import probe_key

_OWN_TO_A_RANK = ("params", "param_names", "seed", "backend")
_REMEDIES = {
    "options": "give every rank's optimizer the same options and learning rates",
    "weights": "build the model from one seed or broadcast it, or pass process_group=False",
    "step counts": "load the same checkpoint on every rank",
    "gradients": "DistributedDataParallel averages only the parameters that required grad when it "
    "was built, so wrap the model again after unfreezing",
}


def _checksum(value: object) -> int:
    if isinstance(value, Tensor):
        return zlib.crc32(value.cpu().numpy().data)
    return zlib.crc32(repr(value).encode())


def _gather(own: Tensor, group: "dist.ProcessGroup") -> list[list[int]]:
    """Every rank's value of each element."""
    everyone = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(everyone, own, group=group)
    return torch.stack(everyone, 1).tolist()


def check_start(
    group: "dist.ProcessGroup", layout: Layout, groups: list[Options], steps: int, gradient: object
) -> None:
    """A collective, which raises on every rank or on none."""
    options = [
        [
            (name, value.tolist() if isinstance(value, Tensor) else value)
            for name, value in sorted(options.items())
            if name not in _OWN_TO_A_RANK
        ]
        for options in groups
    ]
    values = options, layout.flatten(layout.params), steps, gradient
    own = torch.tensor([_checksum(value) for value in values], device=layout.device)
    for (name, remedy), checksums in zip(_REMEDIES.items(), _gather(own, group), strict=True):
        if others := [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]:
            raise RuntimeError(f"the {name} differ between rank 0 and ranks {others}; {remedy}")


def replacement_seed(group: "dist.ProcessGroup", device: torch.device, seed: int) -> int | None:
    """Rank 0's seed, unless every rank has it already. The ranks must draw the same probes."""
    seeds = _gather(probe_key(seed, 0, device), group)[0]
    return None if len(set(seeds)) == 1 else seeds[0]
