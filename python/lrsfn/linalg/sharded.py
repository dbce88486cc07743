"""The preconditioner with its basis divided among the ranks by coordinates."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from lrsfn.curvature import Coordinates, Operator
from lrsfn.curvature.distributed import AveragedHessian
from lrsfn.curvature.distributed_shards import Shard, ShardedBackend, ShardedOperator
from lrsfn.linalg.preconditioner import Preconditioner
from lrsfn_kernels.backends.interface import Backend


class ShardedPreconditioner(Preconditioner):
    """Its checkpoint holds the whole basis, so any number of ranks can load it."""

    def __init__(
        self, backend: Backend, seed: int, device: torch.device, group: "dist.ProcessGroup"
    ) -> None:
        super().__init__(backend, seed, device)
        self._local, self._group = backend, group
        self._gathered: Tensor | None = None

    def _divide(self, dimension: int, rank: int) -> Shard | None:
        """A shard that is no longer than the rank would pass for the whole space, and is tiny."""
        shard = Shard(dimension, self._group)
        divided = shard.size > rank
        self.backend = cast(Backend, ShardedBackend(self._local, shard)) if divided else self._local
        return shard if divided else None

    def refresh(self, operator: Operator, rank: int, *rest: Any, **more: Any) -> int:
        assert isinstance(operator, AveragedHessian)
        self.spectrum = self._gathered = None
        if shard := self._divide(operator.size, rank):
            operator = ShardedOperator(operator, shard)
        return super().refresh(operator, rank, *rest, **more)

    def consolidate(self, to: int) -> None:
        """A collective. The basis arrives in the host memory of the group's rank `to`."""
        shard = self._coordinates
        if self.spectrum is None or not isinstance(shard, Shard):
            return
        self._gathered, receives = None, self._group.rank() == to
        rows = len(self.basis) if receives else 0
        gathered = torch.empty(rows, shard.dimension, dtype=self.basis.dtype, device="cpu")
        for index, row in enumerate(self.basis):
            whole = shard.lift(row)
            if receives:
                gathered[index] = whole
        self._gathered = gathered if receives else None

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self.spectrum is None or not isinstance(self._coordinates, Shard):
            return state
        if self._gathered is None:
            raise RuntimeError(
                "the basis is sharded; call optimizer.consolidate_state_dict(to=0) on every rank, "
                "and then state_dict() on rank 0 alone"
            )
        return state | {"basis": self._gathered}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        shard = None
        # A basis in compact coordinates is small, and stays whole until the next sketch.
        if "basis" in state:
            coordinates = Coordinates.from_state_dict(state["coordinates"], torch.device("cpu"))
            if coordinates.is_identity:
                shard = self._divide(coordinates.dimension, len(state["basis"]))
        if shard is None:
            return super().load_state_dict(state)
        super().load_state_dict(state | {"basis": shard.restrict(state["basis"])})
        self._coordinates = shard
        return None
