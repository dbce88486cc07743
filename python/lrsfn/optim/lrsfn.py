"""Low Rank Saddle Free Newton."""

from typing import Literal

from torch import Tensor
from torch.optim.optimizer import ParamsT

from lrsfn.arguments import FRACTION, POSITIVE, integer, one_of
from lrsfn.curvature.distributed import GroupOption
from lrsfn.linalg.sharded import ShardedPreconditioner
from lrsfn.optim.base import CurvatureOptimizer, Parts
from lrsfn.optim.fixed_lengths import BoundedLength, FixedLength
from lrsfn.optim.parts import Direction, Length, Options
from lrsfn.optim.saddle_free import SaddleFreeDirection
from lrsfn.optim.searches import Armijo, TrustRegion
from lrsfn.optim.self_tuning import SelfTuningDirection
from lrsfn.optim.sketched import check_rank

_SEARCHES: dict[str, type[Length]] = {"armijo": Armijo, "trust_region": TrustRegion}


def _tunes_itself(damping: object, step_control: object) -> bool:
    return damping == "auto" and step_control is None


class LRSFN(CurvatureOptimizer):
    """w ← w − lr (U|Λ|Uᵀ + γI)⁻¹ g, with the Hessian's `rank` dominant eigenpairs in U and Λ.

    A refresh costs 2 · rank Hessian products. By default γ tunes itself, for each weight, and `lr`
    needs no tuning. With a number for `damping`, and `refresh_every=1, momentum=0,
    safeguard=False`, this is the paper's algorithm exactly.
    """

    allowed = {
        "rank": integer(1),
        "damping": POSITIVE | one_of("auto"),
        "refresh_every": integer(1),
        "momentum": FRACTION,
        "safeguard": one_of(True, False),
        "step_control": one_of(None, *_SEARCHES),
        "rank_tolerance": FRACTION | one_of(None),
        "warmup_steps": integer(0),
    }
    _shard_basis = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        rank: int = 20,
        damping: float | Literal["auto"] = "auto",
        refresh_every: int | None = None,
        momentum: float = 0.0,
        safeguard: bool = True,
        weight_decay: float = 0.0,
        seed: int | None = None,
        backend: str = "auto",
        *,
        step_control: Literal["armijo", "trust_region"] | None = None,
        rank_tolerance: float | None = None,
        warmup_steps: int = 0,
        process_group: GroupOption = None,
        shard_basis: bool = False,
    ) -> None:
        one_of(True, False).check("shard_basis", shard_basis)
        if shard_basis and not process_group:
            raise ValueError(
                "shard_basis=True needs the ranks to divide the basis among; pass "
                "process_group=torch.distributed.group.WORLD as well"
            )
        if refresh_every is None:
            # A step that tunes itself does not rely on the sketch to be stable.
            refresh_every = 100 if _tunes_itself(damping, step_control) else 10
        super().__init__(locals())
        self._shard_basis = shard_basis
        check_rank(rank, sum(p.numel() for p, _ in self._trained()))

    def consolidate_state_dict(self, to: int = 0) -> None:
        """With `shard_basis`, call this on every rank before `state_dict()` on the rank `to`."""
        held = self._parts and getattr(self._parts.direction, "preconditioner", None)
        if isinstance(held, ShardedPreconditioner):
            held.consolidate(to)

    def _build(self, params: list[Tensor], options: Options) -> Parts:
        parts = super()._build(params, options)
        direction, group = parts.direction, self._replicas.group
        if self._shard_basis and group is not None:
            assert isinstance(direction, SaddleFreeDirection)
            backend, device = direction.backend, direction.layout.device
            direction.preconditioner = ShardedPreconditioner(
                backend, options["seed"], device, group
            )
        return parts

    def _part_types(self, options: Options) -> tuple[type[Direction], type[Length]]:
        if _tunes_itself(options["damping"], options["step_control"]):
            return SelfTuningDirection, FixedLength
        if options["step_control"] is not None:
            return SaddleFreeDirection, _SEARCHES[options["step_control"]]
        return SaddleFreeDirection, BoundedLength if options["safeguard"] else FixedLength
