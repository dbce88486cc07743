"""The two parts that an optimizer is made of, and what they share during a step."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from lrsfn.curvature import Evaluation, Layout
from lrsfn.linalg.combination import Combination, norm
from lrsfn.optim.objective import Objective
from lrsfn.optim.status import Guard, Status
from lrsfn.optim.weights import Weights
from lrsfn_kernels.backends.interface import Backend

Options = dict[str, Any]


class Point:
    """A loss and its gradient. Nothing waits for the device until `on_host` is read."""

    def __init__(self, loss: Tensor, gradient: Tensor, backend: Backend) -> None:
        self.loss, self.gradient, self._backend = loss, gradient, backend

    @cached_property
    def gradient_norm(self) -> Tensor:
        return norm(self.gradient, self._backend)

    @cached_property
    def on_host(self) -> tuple[float, float]:
        """The loss and the gradient's norm."""
        return self.loss.item(), math.sqrt(self._backend.dot(self.gradient, self.gradient))


@dataclass
class Step:
    """One call of `step()`."""

    options: Options
    objective: Objective
    weights: Weights
    guard: Guard
    unused: frozenset[int]  # the parameters that got no gradient
    hessian_products: int = 0

    def dot(self, left: Tensor, right: Tensor) -> Tensor:
        """In float64, and the same at any thread count."""
        return self.weights.backend.project(left[None], right[None])[0, 0]

    def point(self, evaluation: Evaluation) -> Point:
        gradient = evaluation.gradient
        assert gradient is not None
        return Point(evaluation.loss, gradient, self.weights.backend)

    def checked(self, evaluation: Evaluation) -> Point:
        point = self.point(evaluation)
        self.guard.require_finite(point.loss, Status.NON_FINITE_LOSS)
        self.guard.require_finite(point.gradient_norm, Status.NON_FINITE_GRADIENT)
        return point


class Move(NamedTuple):
    size: float | Tensor
    # Set by a search that ends with the gradient known; the next iteration starts there.
    arrival: Point | None = None
    slopes: tuple[float, float] = (0.0, 0.0)  # along the direction, before and after


class Part:
    """Holds state for one layout. Options are read at each step, so schedulers can change them."""

    # The attributes that a checkpoint keeps: tensors, plain values, or objects with a state_dict.
    saved: ClassVar[tuple[str, ...]] = ()

    def __init__(self, layout: Layout, backend: Backend, options: Options) -> None:
        self.layout, self.backend = layout, backend

    def zeros(self) -> Tensor:
        return torch.zeros(self.layout.size, dtype=self.layout.dtype, device=self.layout.device)

    def state_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self.saved}
        return {n: v.state_dict() if hasattr(v, "state_dict") else v for n, v in values.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.saved:
            held, value = getattr(self, name), state[name]
            if hasattr(held, "load_state_dict"):
                held.load_state_dict(value)
            elif isinstance(value, Tensor):
                # Some state lives on the host, wherever the parameters are.
                device = held.device if isinstance(held, Tensor) else self.layout.device
                setattr(self, name, value.to(device, copy=True))
            else:
                setattr(self, name, value)


class Direction(Part):
    """Chooses where to go."""

    def inherit(self, old: Self) -> None:
        """Parameters have been frozen or added. Keep what still holds for the others."""

    def needs_curvature(self, options: Options) -> bool:
        """Whether the next `propose` will ask for the Hessian."""
        raise NotImplementedError

    def repeats_its_work(self, options: Options) -> bool:
        """Whether every step from now on launches the same work, as a CUDA graph would."""
        return False

    def propose(self, step: Step, point: Point) -> Combination:
        raise NotImplementedError

    def accept(self, step: Step, point: Point, move: Move) -> None:
        """The weights have moved on from `point`. Tensors change through `step.guard.commit`."""

    def recover(self, step: Step, status: Status) -> bool:
        """An iteration has halted. True asks for another try from the same point."""
        return False

    def interrupted(self) -> None:
        """An exception has left `propose` or `accept` half done."""

    def forget_curvature(self) -> None:
        """A step was not finite, so the next must not rely on the curvature that is held."""

    def spectrum(self) -> tuple[Tensor, float | Tensor]:
        """The eigenvalues and the damping in use."""
        return torch.empty(0, dtype=self.layout.dtype, device=self.layout.device), 0.0


class Length(Part):
    """Chooses how far to go, and moves the weights."""

    # A search evaluates the loss again, so it needs a closure and waits for the device.
    searches = False

    def move(self, step: Step, point: Point, direction: Combination) -> Move:
        """Raises `Halt`, with the weights unchanged, if there is no move to make."""
        raise NotImplementedError
