"""The one step loop: evaluate, direction, length, update, record."""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lrsfn.arguments import Allowed, integer, one_of
from lrsfn.curvature import Evaluation, Layout, Replay
from lrsfn.curvature.distributed import Replicas
from lrsfn.curvature.replay import is_capturing, watch_norms
from lrsfn.optim import agreement, checkpoint
from lrsfn.optim.iteration import iterate
from lrsfn.optim.loop_checks import (
    SpentGradients,
    refuse_compiled_block,
    refusing_outside_gradients,
    refusing_scalers,
)
from lrsfn.optim.objective import NEEDS_CLOSURE, Closure, Objective
from lrsfn.optim.options import PER_GROUP, GroupChecks
from lrsfn.optim.parts import Direction, Length, Options, Step
from lrsfn.optim.recorder import HessianBatches, Recorder
from lrsfn.optim.status import Guard, Monitor, StepRecord
from lrsfn.optim.weights import Weights
from lrsfn_kernels.dispatch import BACKEND_NAMES, get_backend

_COMMON = {"seed": integer(), "backend": one_of(*BACKEND_NAMES)}
_HESSIAN_BATCHES = one_of("all", "first", "none")


class Parts(NamedTuple):
    problem: list[object]  # the state starts afresh when this changes
    place: tuple[object, ...]  # and moves when this does
    replay: Replay
    weights: Weights
    direction: Direction
    length: Length


class CurvatureOptimizer(torch.optim.Optimizer):
    """One Hessian over all groups. A subclass names its options and picks its two parts."""

    allowed: ClassVar[dict[str, Allowed]] = {}

    def __init__(self, arguments: dict[str, Any]) -> None:
        """`arguments` are the `locals()` of a subclass's constructor."""
        options = {name: arguments[name] for name in PER_GROUP | self.allowed | _COMMON}
        if options["seed"] is None:
            options["seed"] = torch.initial_seed()
        self._replicas = Replicas(arguments["process_group"])
        self._attach()
        super().__init__(arguments["params"], options)
        self._reset()
        self._trained()

    def _part_types(self, options: Options) -> tuple[type[Direction], type[Length]]:
        raise NotImplementedError

    def _attach(self) -> None:
        self._itself = weakref.ref(self)
        self._options = GroupChecks(type(self).__name__, _COMMON | self.allowed, CurvatureOptimizer)

    def _unwrapped(self) -> "CurvatureOptimizer":
        """Lightning's wrappers run our methods on themselves. Only their reads reach us."""
        return self._itself() or self

    def _reset(self) -> None:
        self.last_step: StepRecord | None = None
        self._parts: Parts | None = None
        self._recorder: Recorder | None = None
        self._monitor, self._spent = Monitor(), SpentGradients()
        self._steps, self._ranks_agree = 0, False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. Only `lr` and `weight_decay` may differ between groups."""
        if self.param_groups:
            param_group = {n: self.param_groups[0][n] for n in self._options.shared} | param_group
        super().add_param_group(param_group)
        try:
            self._check_groups(self.param_groups)
            if params := [p for g in self.param_groups for p in g["params"] if p.requires_grad]:
                get_backend(param_group["backend"], Layout(params).device)
        except Exception:
            self.param_groups.pop()
            raise

    def _check_groups(self, groups: list[Options]) -> None:
        self._options.check(groups)

    def _trained(self) -> list[tuple[Tensor, Options]]:
        trained = [(p, g) for g in self.param_groups for p in g["params"] if p.requires_grad]
        if not trained:
            raise ValueError("no parameter requires grad; unfreeze one with requires_grad_()")
        return trained

    def _problem(self, params: list[Tensor], options: Options) -> list[object]:
        # Parts read the first two only when built, and at rank 0 nothing replaces old curvature.
        built_in = options["seed"], options.get("history_size"), options.get("rank") == 0
        return [self._part_types(options), built_in, *[(id(p), p.dtype, p.shape) for p in params]]

    def _build(self, params: list[Tensor], options: Options) -> Parts:
        layout = Layout(params)
        backend = get_backend(options["backend"], layout.device)
        direction, length = self._part_types(options)
        return Parts(
            self._problem(params, options),
            _place(params, options),
            Replay(layout.device),
            Weights(layout, backend),
            direction(layout, backend, options),
            length(layout, backend, options),
        )

    def _current_parts(self) -> Parts:
        """Curvature starts afresh when the trained parameters change, as the Hessian has."""
        self._options.check_changes(self.param_groups)
        trained, options = self._trained(), self.param_groups[0]
        params, old = [p for p, _ in trained], self._parts
        parts = old
        if parts is None or parts.problem != self._problem(params, options):
            parts, self._ranks_agree = self._build(params, options), False
            if old is not None:
                parts.direction.inherit(old.direction)
        elif parts.place != _place(params, options):
            old, parts = parts, self._build(params, options)
            parts.direction.load_state_dict(old.direction.state_dict())
            parts.length.load_state_dict(old.length.state_dict())
        self._parts = parts
        parts.weights.groups = [group for _, group in trained]
        return parts

    @contextmanager
    def _first_batch(self, layout: Layout) -> Iterator[None]:
        may_wait = self.last_step is None or not _defers_checks(layout.device)
        with refusing_outside_gradients(layout, may_wait):
            yield

    def record(self, hessian: HessianBatches = "all") -> AbstractContextManager[None]:
        """Run forward and backward inside this block, once or several times; then call `step()`.

        On a step that needs the Hessian, "all" keeps every block's graph. "first" keeps one, and
        multiplies its Hessian by the number of blocks. "none" is for use with `hessian_closure`.
        """
        if torch.compiler.is_compiling():
            refuse_compiled_block()
        _HESSIAN_BATCHES.check("hessian", hessian)
        return self._unwrapped()._recording(hessian)

    @contextmanager
    def _recording(self, hessian: HessianBatches) -> Iterator[None]:
        recorder = self._pending_recorder(read_values=True)
        if recorder is None:
            parts = self._current_parts()
            if parts.length.searches:
                raise RuntimeError(NEEDS_CLOSURE)
            curvature = parts.direction.needs_curvature(self.param_groups[0])
            recorder = Recorder(parts.weights.layout, curvature, hessian)
        self._recorder = recorder
        check = self._first_batch(recorder.layout) if recorder.is_empty else nullcontext()
        try:
            with check, refusing_scalers(), self._replicas.watching(), recorder.batch():
                yield
        except BaseException:
            self._recorder = None
            raise

    def _pending_recorder(self, read_values: bool) -> Recorder | None:
        """What has been recorded since the last step, unless its gradient has been dropped."""
        recorder = self._recorder
        if recorder is not None and recorder.is_open:
            raise RuntimeError("a record() block is open; leave it before step() or another block")
        if recorder is None:
            return None
        recorder.drop_discarded(read_values)
        return None if recorder.is_empty else recorder

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch. What `record()` has gathered goes with the gradient."""
        super().zero_grad(set_to_none)
        if self._recorder is not None and self._recorder.is_open:
            self._recorder.forget()
        else:
            self._unwrapped()._recorder = None

    # A step decides on the host and patches torch, so torch.compile must leave it alone.
    @torch._disable_dynamo
    def step(self, closure: Closure | None = None, hessian_closure: Closure | None = None) -> Any:
        """Take one step, and return what the first call of `closure` returned.

        A closure returns the loss, and may call backward itself. After `record()` it is one more
        batch. `hessian_closure` gives the loss on a separate Hessian batch, and is called only when
        the curvature is refreshed.
        """
        objective, first = self._evaluate(closure, hessian_closure)
        assert self._parts is not None
        *_, weights, direction, length = self._parts
        guard = Guard(deferred=_defers_checks(weights.layout.device) and not length.searches)
        unused = frozenset() if first is None else first.unused
        weights.read_groups(unused)
        step = Step(self.param_groups[0], objective, weights, guard, unused)
        # Each trial of a search watches these layers, and starting to watch is the dear part.
        with torch.no_grad(), watch_norms if length.searches else nullcontext():
            size, iterations = iterate(step, first, direction, length)
        # An autocast block around the loop would go on using its casts of the old weights.
        torch.clear_autocast_cache()
        if first is not None and first.from_backward:
            self._spent = SpentGradients(weights.layout.params)
        eigenvalues, damping = direction.spectrum()
        self._steps += 1
        self.last_step = StepRecord(
            guard.status,
            eigenvalues,
            damping,
            size,
            step.hessian_products,
            objective.closure_calls,
            iterations,
        )
        lockstep = self._replicas.group is not None
        self._monitor.report(guard.status, direction.forget_curvature, lockstep)
        return None if first is None else first.result

    def _evaluate(
        self, closure: Closure | None, hessian_closure: Closure | None
    ) -> tuple[Objective, Evaluation | None]:
        recorder = self._pending_recorder(False) or (self._recorder if closure is None else None)
        # It stays in sight of a zero_grad() that the closure calls.
        self._recorder = recorder
        try:
            parts = self._current_parts()
            layout = parts.weights.layout
            if recorder is not None and recorder.layout is not layout:
                raise RuntimeError(
                    "the trained parameters changed between record() and step(); freeze, move or "
                    "add parameters after the step"
                )
            if is_capturing():
                _check_capture(parts, self.param_groups[0])
            objective = Objective(
                layout, closure, hessian_closure, recorder, self._replicas, parts.replay
            )
            curvature = parts.direction.needs_curvature(self.param_groups[0])
            with refusing_scalers(), nullcontext() if recorder else self._first_batch(layout):
                first = objective.start(curvature, parts.length.searches)
        finally:
            self._recorder = None
        if first is None:
            self._spent.refuse_others(layout.params)
        if not self._ranks_agree and (group := self._replicas.group) is not None:
            assert first is not None
            agreement.check_start(group, layout, self.param_groups, self._steps, first.gradient)
            seed = agreement.replacement_seed(group, layout.device, self.param_groups[0]["seed"])
            if seed is not None:
                for options in self.param_groups:
                    options["seed"] = seed
                self._parts = None
                self._current_parts()
            self._ranks_agree = True
        return objective, first

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors, for `torch.load(weights_only=True)`. Tensors are not copied."""
        self = self._unwrapped()
        parts, options = self._parts, self.param_groups[0]
        params = [p for group in self.param_groups for p in group["params"]]
        # Parameters that are frozen just now, as in a GAN's other turn, keep their state.
        held = set(parts.weights.layout.params if parts else ())
        if not parts or parts.problem != self._problem([p for p in params if p in held], options):
            parts = self._build([p for p in params if p.requires_grad] or params, options)
        saved = super().state_dict()
        saved["lrsfn"] = checkpoint.pack(self, parts.direction, parts.length, self._steps)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume. The options come from the checkpoint, except `backend` and the distribution."""
        self = self._unwrapped()
        saved, params = checkpoint.unpack(self, state_dict)
        backend = self.param_groups[0]["backend"]
        groups = checkpoint.saved_groups(state_dict, PER_GROUP | _COMMON | self.allowed)
        groups = [group | {"backend": backend} for group in groups]
        self._check_groups(groups)
        parts = self._build(params, groups[0])
        checkpoint.restore(saved, parts.direction, parts.length)
        super().load_state_dict({"state": {}, "param_groups": groups})
        self._reset()
        self._parts, self._steps = parts, saved["steps"]

    def __getstate__(self) -> dict[str, Any]:
        """A process group cannot be copied, so a copy follows DDP or works alone."""
        replicas = Replicas(False if self._replicas.option is False else None)
        return super().__getstate__() | {"checkpoint": self.state_dict(), "_replicas": replicas}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state.pop("checkpoint", None)
        super().__setstate__(state)
        self._attach()
        if saved is not None:
            self.load_state_dict(saved)


def _place(params: list[Tensor], options: Options) -> tuple[object, ...]:
    return options["backend"], *[p.device for p in params]


def _check_capture(parts: Parts, options: Options) -> None:
    if parts.length.searches or not parts.direction.repeats_its_work(options):
        raise RuntimeError(
            "a CUDA graph would replay this step's decisions for ever; capture LRSFN with "
            "refresh_every=1 and no step_control or rank_tolerance, after a step with curvature"
        )


def _defers_checks(device: torch.device) -> bool:
    return device.type == "cuda"
