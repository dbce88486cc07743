"""The one step loop: evaluate, direction, length, update, record."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lrsfn.arguments import NON_NEGATIVE, Allowed, integer, one_of
from lrsfn.curvature import Evaluation, Layout, Recording
from lrsfn.optim import checkpoint
from lrsfn.optim.objective import Closure, Objective
from lrsfn.optim.parts import Direction, Length, Options, Step
from lrsfn.optim.status import Guard, Halt, Monitor, Status, StepRecord
from lrsfn.optim.weights import Weights
from lrsfn_kernels.dispatch import BACKEND_NAMES, get_backend

_PER_GROUP = {"lr": NON_NEGATIVE, "weight_decay": NON_NEGATIVE}
_COMMON = {"seed": integer(), "backend": one_of(*BACKEND_NAMES)}


class _Parts(NamedTuple):
    signature: list[object]  # the parts are rebuilt when this changes
    weights: Weights
    direction: Direction
    length: Length


class CurvatureOptimizer(torch.optim.Optimizer):
    """One Hessian over all groups. A subclass names its options and picks its two parts."""

    allowed: ClassVar[dict[str, Allowed]] = {}

    def __init__(self, params: ParamsT, **options: Any) -> None:
        if options["seed"] is None:
            options["seed"] = torch.initial_seed()
        super().__init__(params, options)
        self._reset()
        self._trained()

    def _part_types(self, options: Options) -> tuple[type[Direction], type[Length]]:
        raise NotImplementedError

    def _reset(self) -> None:
        self.last_step: StepRecord | None = None
        self._parts: _Parts | None = None
        self._recording: Recording | None = None
        self._monitor = Monitor()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. Only `lr` and `weight_decay` may differ between groups."""
        shared = self.allowed | _COMMON
        if self.param_groups:
            param_group = {name: self.param_groups[0][name] for name in shared} | param_group
        super().add_param_group(param_group)
        try:
            self._check_groups(self.param_groups)
            if params := [p for g in self.param_groups for p in g["params"] if p.requires_grad]:
                get_backend(param_group["backend"], Layout(params).device)
        except Exception:
            self.param_groups.pop()
            raise

    def _check_groups(self, groups: list[Options]) -> None:
        for group in groups:
            for name, allowed in (_PER_GROUP | _COMMON | self.allowed).items():
                allowed.check(name, group[name])
                if name not in _PER_GROUP and group[name] != groups[0][name]:
                    raise ValueError(
                        f"{name} is {groups[0][name]!r} in one group and {group[name]!r} in "
                        "another; the groups share one Hessian, so only lr and weight_decay differ"
                    )

    def _trained(self, groups: list[Options] | None = None) -> list[tuple[Tensor, Options]]:
        groups = groups or self.param_groups
        trained = [(p, g) for g in groups for p in g["params"] if p.requires_grad]
        if not trained:
            raise ValueError("no parameter requires grad; unfreeze one with requires_grad_()")
        return trained

    def _signature(self, params: list[Tensor], options: Options) -> list[object]:
        identities = [(id(p), p.dtype, p.device, p.shape) for p in params]
        return [self._part_types(options), options["backend"], *identities]

    def _build(self, params: list[Tensor], options: Options) -> _Parts:
        layout = Layout(params)
        backend = get_backend(options["backend"], layout.device)
        direction, length = self._part_types(options)
        return _Parts(
            self._signature(params, options),
            Weights(layout, backend),
            direction(layout, backend, options),
            length(layout, backend, options),
        )

    def _current_parts(self) -> _Parts:
        """The state starts afresh when the trained parameters change, as the Hessian has."""
        trained, options = self._trained(), self.param_groups[0]
        params = [p for p, _ in trained]
        if self._parts is None or self._parts.signature != self._signature(params, options):
            self._parts = self._build(params, options)
        self._parts.weights.read_groups([group for _, group in trained])
        return self._parts

    @contextmanager
    def record(self) -> Iterator[None]:
        """Run forward and backward inside this block, once or several times; then call `step()`."""
        if self._recording is None:
            _, weights, direction, _ = self._current_parts()
            curvature = direction.needs_curvature(self.param_groups[0])
            self._recording = Recording(weights.layout, curvature, direction.compact)
        try:
            with self._recording:
                yield
        except BaseException:
            self._recording = None
            raise

    def step(  # type: ignore[override]
        self, closure: Closure | None = None, hessian_closure: Closure | None = None
    ) -> Any:
        """Take one step, and return what the first call of `closure` returned.

        A closure returns the loss, and may call backward itself. `hessian_closure` gives the loss
        on a separate Hessian batch, and is called only when the curvature is refreshed.
        """
        recording, self._recording = self._recording, None
        parts, options = self._current_parts(), self.param_groups[0]
        _, weights, direction, length = parts
        objective = Objective(
            weights.layout, closure, hessian_closure, recording, direction.compact
        )
        first = objective.start(direction.needs_curvature(options), length.searches)
        guard = Guard(deferred=_defers_checks(weights.layout.device) and not length.searches)
        step = Step(options, objective, weights, guard)
        with torch.no_grad():
            size, iterations = _iterate(step, first, direction, length)
        eigenvalues, damping = direction.spectrum()
        self.last_step = StepRecord(
            guard.status,
            eigenvalues,
            damping,
            size if (enabled := guard.enabled) is None else torch.where(enabled, size, 0.0),
            step.hessian_products,
            objective.closure_calls,
            iterations,
        )
        if self._monitor.report(guard.status):
            direction.forget_curvature()
        return None if first is None else first.result

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors, for `torch.load(weights_only=True)`. Tensors are not copied."""
        saved = super().state_dict()
        _, _, direction, length = self._current_parts()
        saved["lrsfn"] = checkpoint.pack(self, direction, length)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume. The options come from the checkpoint, except `backend`."""
        saved, params = checkpoint.unpack(self, state_dict)
        backend = self.param_groups[0]["backend"]
        groups = [group | {"backend": backend} for group in state_dict["param_groups"]]
        self._check_groups(groups)
        parts = self._build(params, groups[0])
        checkpoint.restore(saved, parts.direction, parts.length)
        super().load_state_dict({"state": {}, "param_groups": groups})
        self._reset()
        self._parts = parts

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"checkpoint": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state.pop("checkpoint", None)
        super().__setstate__(state)
        if saved is not None:
            self.load_state_dict(saved)


def _defers_checks(device: torch.device) -> bool:
    return device.type == "cuda"


def _iterate(
    step: Step, first: Evaluation | None, direction: Direction, length: Length
) -> tuple[float | Tensor, int]:
    """Returns the last step size and the number of moves; the guard gets the reason for a halt."""
    size: float | Tensor = 0.0
    moves = 0
    try:
        if first is None:
            raise Halt(Status.SKIPPED)
        point = step.checked(first)
        while moves < step.options.get("max_iter", 1):
            try:
                move = length.move(step, point, direction.propose(step, point))
            except Halt as halt:
                if direction.recover(step, halt.status):
                    continue
                raise
            direction.accept(step, point, move)
            size, moves, point = move.size, moves + 1, move.arrival or point
    except Halt as halt:
        step.guard.status = halt.status
    if moves and length.searches:
        step.weights.decay()
    return size, moves
