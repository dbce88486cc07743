"""Blocks whose columns are divided among the ranks, behind the ordinary three interfaces."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lrsfn.curvature.coordinates import Coordinates
from lrsfn.curvature.distributed import AveragedHessian
from lrsfn.curvature.operators import Operator
from lrsfn_kernels.backends.interface import Backend
from lrsfn_kernels.blocks import empty_block

# Whole rows exist only a few at a time: one, or as many as hold this many numbers.
_WHOLE_ROWS = 1 << 22


class Shard(Coordinates):
    """This rank's run of the flat coordinates. All are equally long, so the last ends in zeros."""

    def __init__(self, dimension: int, group: "dist.ProcessGroup") -> None:
        super().__init__(dimension)
        self.group, self.ranks, self.is_identity = group, group.size(), False
        self.size = -(-dimension // self.ranks)
        self._start = group.rank() * self.size

    def restrict(self, flat: Tensor) -> Tensor:
        own = flat[..., self._start : self._start + self.size]
        return torch.nn.functional.pad(own, (0, self.size - own.shape[-1]))

    def lift(self, compact: Tensor, out: Tensor | None = None) -> Tensor:
        """A collective, for one vector."""
        padded = compact.new_empty(self.ranks * self.size)
        self.gather(compact, padded)
        return padded[: self.dimension] if out is None else out.copy_(padded[: self.dimension])

    def gather(self, own: Tensor, padded: Tensor) -> None:
        dist.all_gather(list(padded.split(self.size)), own, group=self.group)


class ShardedOperator(Operator):
    """Gathers a few rows, multiplies them by this rank's Hessian, and scatters the mean."""

    def __init__(self, operator: AveragedHessian, shard: Shard) -> None:
        super().__init__(shard, operator.dtype, operator.device)
        self._local, self._shard = operator.local, shard

    def chunk_rows(self, rank: int) -> int:
        return min(rank, max(_WHOLE_ROWS // self.dimension, 1))

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        shard, chunk = self._shard, self.chunk_rows(len(rows))
        scratch = empty_block(chunk, shard.ranks * shard.size, self.dtype, self.device)
        for sources, targets in zip(rows.split(chunk), out.split(chunk), strict=True):
            padded = scratch[: len(sources)]
            for source, row in zip(sources, padded, strict=True):
                shard.gather(source, row)
            whole = padded[:, : self.dimension]
            self._local.multiply(whole, whole)
            for target, row in zip(targets, padded.div_(shard.ranks), strict=True):
                # gloo's reduce_scatter sends as much as a whole all-reduce, twice this.
                received = torch.empty_like(row)
                dist.all_to_all_single(received, row, group=shard.group)
                torch.sum(received.view(shard.ranks, -1), 0, out=target)


class ShardedBackend:
    """Completes each sum along a row over the ranks. The other primitives are the local ones."""

    def __init__(self, local: Backend, shard: Shard) -> None:
        self._local, self._shard = local, shard

    def __getattr__(self, name: str) -> Any:
        return getattr(self._local, name)

    def fill_probes(self, rows: Tensor, key: Tensor, first_row: int) -> None:
        whole = empty_block(1, self._shard.dimension, rows.dtype, rows.device)
        for index, row in enumerate(rows):
            self._local.fill_probes(whole, key, first_row + index)
            row.copy_(self._shard.restrict(whole[0]))

    def row_peaks(self, block: Tensor) -> Tensor:
        peaks = self._local.row_peaks(block)
        dist.all_reduce(peaks, dist.ReduceOp.MAX, self._shard.group)
        return peaks

    def gram(self, block: Tensor, scales: Tensor, wide: bool) -> Tensor:
        return self._total(self._local.gram(block, scales, wide))

    def transform(self, block: Tensor, matrix: Tensor, scales: Tensor) -> Tensor:
        return self._total(self._local.transform(block, matrix, scales))

    def project(self, block: Tensor, rows: Tensor) -> Tensor:
        return self._total(self._local.project(block, rows))

    def _total(self, small: Tensor) -> Tensor:
        dist.all_reduce(small, group=self._shard.group)
        return small
