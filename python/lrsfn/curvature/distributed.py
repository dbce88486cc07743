"""The mean of the ranks' losses: its value, gradient and Hessian, the same bits on every rank."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lrsfn.curvature.evaluation import Evaluation
from lrsfn.curvature.layout import Layout
from lrsfn.curvature.operators import Hessian
from lrsfn.curvature.redirect import Redirect
from lrsfn_kernels.backends.interface import Backend

GroupOption: TypeAlias = "dist.ProcessGroup | Literal[False] | None"

# Short rows are copied together and sent as one message of up to this many numbers.
_MESSAGE = 1 << 20

_NO_GROUP = (
    "torch.distributed is initialised and the closure runs no DistributedDataParallel module that "
    "holds these parameters; pass process_group=torch.distributed.group.WORLD to train one model "
    "on the mean of the ranks' losses, or process_group=False if each rank has its own model"
)


def average_(tensor: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Replace a contiguous tensor by its mean over the ranks. gloo has only the sum."""
    dist.all_reduce(tensor.div_(group.size()), group=group)
    return tensor


class AveragedHessian(Hessian):
    """The mean of the ranks' operators, which must be in flat coordinates.

    Its chunk is the whole block: the local one follows the batch, and so differs between ranks.
    """

    def __init__(self, local: Hessian, layout: Layout, group: "dist.ProcessGroup") -> None:
        super().__init__(local.coordinates, layout, local.paths)
        self.local, self._group = local, group
        local.over_ranks = functools.partial(average_, group=group)

    def expect(self, products: int, compact: bool = False) -> None:
        """Compact coordinates follow a rank's own batch, so ranks cannot share them."""
        self.local.expect(products)

    def multiply(self, rows: Tensor, out: Tensor) -> None:
        self.local.multiply(rows, out)
        for chunk in out.split(max(_MESSAGE // self.size, 1)):
            if (mean := average_(chunk.contiguous(), self._group)) is not chunk:
                chunk.copy_(mean)

    def compress(self, block: Tensor, backend: Backend) -> Tensor:
        return average_(self.local.compress(block, backend).tril().contiguous(), self._group)


class Replicas:
    """The ranks that train one model: those of the user's group, or of a DDP module that runs."""

    def __init__(self, option: GroupOption) -> None:
        is_group = dist.is_available() and isinstance(option, dist.ProcessGroup)
        if not (option is None or option is False or is_group):
            raise ValueError(
                f"process_group={option!r} is not allowed; pass a torch.distributed group that "
                "holds this rank, False for independent models, or None to follow DDP"
            )
        self.option = option
        self._group = option or None
        # The DDP modules that have run, and whether each one's last pass averages the gradient.
        self._seen: dict[DistributedDataParallel, bool] = {}

    @property
    def group(self) -> "dist.ProcessGroup | None":
        """None for a rank that works alone, or whose DDP module has not run yet."""
        return self._group if _initialised() and self._group and self._group.size() > 1 else None

    @property
    def may_be_several(self) -> bool:
        """Known before any closure has run."""
        if self.option is False or not _initialised():
            return False
        return dist.get_world_size(self._group) > 1

    def watching(self) -> AbstractContextManager[None]:
        """For the user code whose evaluation goes to `average`."""
        return self._watching() if _initialised() else nullcontext()

    @contextmanager
    def _watching(self) -> Iterator[None]:
        _watchers[key := object()] = self._seen
        try:
            with _redirect():
                yield
        except BaseException:
            self._seen.clear()
            raise
        finally:
            del _watchers[key]

    def average(self, evaluation: Evaluation | None, layout: Layout) -> None:
        """Turn this rank's evaluation into the mean. Its `result` stays this rank's own."""
        if not _initialised():
            return
        averaged = self._follow_modules(layout)
        if evaluation is None:
            if self.may_be_several:
                raise ValueError(
                    "the closure returned None, and one rank cannot skip a step alone; return a "
                    "NaN multiple of the loss instead, which makes every rank skip it"
                )
            return
        if self._group is None and self.option is not False:
            raise RuntimeError(_NO_GROUP)
        if (group := self.group) is None:
            return
        loss = evaluation.loss.to(layout.device, torch.float64, copy=True)
        evaluation.loss = average_(loss, group).to(evaluation.loss.dtype)
        if evaluation.gradient is not None:
            done = averaged if evaluation.from_backward else set()
            _average_rest(evaluation.gradient, layout, done, group)
            # Only DDP makes the ranks agree on which gradients are missing.
            evaluation.unused = frozenset(
                i for i in evaluation.unused if id(layout.params[i]) in done
            )
        if evaluation.hessian is not None:
            evaluation.hessian = AveragedHessian(evaluation.hessian, layout, group)

    def _follow_modules(self, layout: Layout) -> set[int]:
        """Adopt the group of the modules that ran; return the parameters that they averaged."""
        seen, averaged = dict(self._seen), set()
        self._seen.clear()
        for module, synchronised in seen.items():
            managed = {id(p) for p in module._module_parameters}
            if managed.isdisjoint(map(id, layout.params)):
                continue
            if self.option is not False and self._group is None:
                self._group = module.process_group
            if module.process_group is not self._group:
                theirs = dist.get_process_group_ranks(module.process_group)
                ours = (
                    dist.get_process_group_ranks(self._group) if self._group else [dist.get_rank()]
                )
                if theirs != ours:
                    raise ValueError(
                        f"DistributedDataParallel averages these parameters over ranks {theirs} "
                        f"and the optimizer over ranks {ours}; give both the same process_group"
                    )
            if synchronised:
                averaged |= managed
        return averaged


def _initialised() -> bool:
    return dist.is_available() and dist.is_initialized()


def _average_rest(
    gradient: Tensor, layout: Layout, done: set[int], group: "dist.ProcessGroup"
) -> None:
    pieces = zip(gradient.split(layout.sizes), layout.params, strict=True)
    if not done:
        average_(gradient, group)
    elif rest := [piece for piece, p in pieces if id(p) not in done]:
        mean = average_(torch.cat(rest), group)
        torch._foreach_copy_(rest, mean.split([len(piece) for piece in rest]))


_watchers: dict[object, dict[DistributedDataParallel, bool]] = {}


@functools.cache
def _redirect() -> Redirect:
    """`torch.compile` binds a module's `__call__` early, so the watch sits further in."""

    @torch.compiler.disable
    def watched(module: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        for seen in list(_watchers.values()):
            seen[module] = module.require_backward_grad_sync and torch.is_grad_enabled()
        return redirect.original(module, *args, **kwargs)

    redirect = Redirect(DistributedDataParallel, "_pre_forward", watched)
    return redirect
