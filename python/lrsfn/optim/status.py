"""What a step did, and the checks that keep anything non-finite away from the weights."""

import enum
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_NON_FINITE_STEPS = 20


class Status(enum.IntEnum):
    OK = 0
    NON_FINITE_LOSS = 1
    NON_FINITE_GRADIENT = 2
    NON_FINITE_CURVATURE = 3
    NON_FINITE_STEP = 4
    CONVERGED = 5
    LINE_SEARCH_FAILED = 6
    STEP_REJECTED = 7
    SKIPPED = 8

    @property
    def text(self) -> str:
        return self.name.lower().replace("_", " ").replace("non ", "non-")


_ADVICE = {
    Status.NON_FINITE_LOSS: "check the data, and lower lr if the weights have diverged",
    Status.NON_FINITE_GRADIENT: "look for a root, logarithm or division at zero in the loss",
    Status.NON_FINITE_CURVATURE: "look for a norm, root or fractional power at zero in the loss",
    Status.NON_FINITE_STEP: "lower lr or raise damping",
}


class Halt(Exception):
    """Ends a step early, with the weights as its last completed iteration left them."""

    def __init__(self, status: Status) -> None:
        self.status = status


class Guard:
    """The checks of one step. A deferred guard never waits for the device: it masks instead."""

    def __init__(self, deferred: bool) -> None:
        self.deferred = deferred
        self.status: Status | Tensor = Status.OK

    def require_finite(self, value: Tensor, fault: Status) -> None:
        """`value` is 0-d."""
        if self.deferred:
            failed = ~value.isfinite() & (self.status == Status.OK)
            self.status = failed * int(fault) + self.status
        elif not abs(value.item()) < float("inf"):
            raise Halt(fault)

    @property
    def enabled(self) -> Tensor | None:
        return self.status == Status.OK.value if isinstance(self.status, Tensor) else None

    def commit(self, state: Tensor, new: Tensor) -> None:
        """state ← new, unless a check has failed."""
        if (enabled := self.enabled) is None:
            state.copy_(new)
        else:
            torch.where(enabled, new, state, out=state)


@dataclass(repr=False)
class StepRecord:
    """What the last step did. Values that are on a GPU are fetched when they are read."""

    _status: Status | Tensor
    eigenvalues: Tensor  # by falling magnitude; empty before the first sketch
    _damping: float | Tensor
    _step_size: float | Tensor
    hessian_products: int
    closure_calls: int
    iterations: int

    @property
    def status(self) -> str:
        """Either "ok", or the reason why the step stopped."""
        return Status(int(self._status)).text

    @property
    def damping(self) -> float:
        return float(self._damping)

    @property
    def step_size(self) -> float:
        """The multiple of the direction that was added to the weights; zero if none was."""
        masked = isinstance(self._status, Tensor) and self.status != "ok"
        return 0.0 if masked else float(self._step_size)

    def __repr__(self) -> str:
        names = "status damping step_size hessian_products closure_calls iterations eigenvalues"
        return f"StepRecord({', '.join(f'{n}={getattr(self, n)!r}' for n in names.split())})"


class Monitor:
    """Warns at the start of a run of non-finite steps, and raises once it is long."""

    def __init__(self) -> None:
        self._run = 0
        self._unread: deque[tuple[Tensor, torch.Event | None]] = deque()

    def report(self, status: Status | Tensor, on_fault: Callable[[], None], lockstep: bool) -> None:
        """Calls `on_fault` when a non-finite step comes to light.

        A GPU's status is read once it has arrived. Ranks must all react in the same step, so in
        `lockstep` it is read exactly one step later.
        """
        if not isinstance(status, Tensor):
            self._count(status, on_fault)
            return
        if not status.is_cuda:
            self._unread.append((status, None))
        elif not torch.cuda.is_current_stream_capturing():
            copy = status.to("cpu", non_blocking=True)
            self._unread.append((copy, torch.cuda.current_stream(status.device).record_event()))
        else:
            return
        while self._unread:
            if (arrival := self._unread[0][1]) is not None:
                if not (len(self._unread) > 1 if lockstep else arrival.query()):
                    break
                arrival.synchronize()
            self._count(Status(int(self._unread.popleft()[0])), on_fault)

    def _count(self, status: Status, on_fault: Callable[[], None]) -> None:
        if status not in _ADVICE:
            self._run = 0
            return
        on_fault()
        self._run += 1
        if self._run >= MAX_NON_FINITE_STEPS:
            raise RuntimeError(
                f"{self._run} steps in a row were skipped, the last for a {status.text}; "
                f"{_ADVICE[status]}"
            )
        if self._run == 1:
            message = f"a step was skipped for a {status.text}; {_ADVICE[status]}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
