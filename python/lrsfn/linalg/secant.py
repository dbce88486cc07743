"""The L-BFGS recursion over pairs (s, y) with H s ≈ y, as four passes over two blocks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lrsfn_kernels.backends.interface import Backend
from lrsfn_kernels.blocks import empty_block


class _Slot(NamedTuple):
    step: Tensor
    change: Tensor
    curvature: Tensor
    row: Tensor
    corner: Tensor


class SecantHistory:
    """B = VᵀB₀V + Sᵀ R⁻ᵀ D R⁻¹ S, with V = I − Yᵀ R⁻¹ S (Byrd, Nocedal and Schnabel's form).

    R is the upper triangle of S Yᵀ, with the pairs from oldest to newest, and D is its diagonal.
    Neither depends on B₀, which is free to change at any time. The rows are a ring.
    """

    def __init__(
        self, capacity: int, size: int, dtype: torch.dtype, device: torch.device, backend: Backend
    ) -> None:
        self._backend = backend
        self._allocate(capacity, torch.empty(0, size, dtype=dtype, device=device))

    def _allocate(self, capacity: int, like: Tensor) -> None:
        block = empty_block(2 * capacity, like.shape[1], like.dtype, like.device)
        self._steps, self._changes = block.split(capacity)
        self._inverse = like.new_zeros(capacity, capacity, dtype=torch.float64)  # R⁻¹
        self._curvatures = like.new_zeros(capacity, dtype=torch.float64)  # D
        # Indexing anew at each iteration would cost as much as the arithmetic of a small problem.
        views = self._changes[:, None], self._curvatures, self._inverse, self._inverse.diagonal()
        self._slots = list(map(_Slot, self._steps, *views))
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self._inverse.zero_()
        self._use(0)

    def _use(self, pairs: int) -> None:
        self.pairs, rows = pairs, min(pairs, self.capacity)
        self.steps, self.changes = self._steps[:rows], self._changes[:rows]
        self._square, self._diagonal = self._inverse[:rows, :rows], self._curvatures[:rows]

    def learn(self, step: Tensor, change: Tensor, curvature: float, length: float = 1.0) -> None:
        """Make B change = length · step. `curvature` is their product, and must be positive."""
        row = self.pairs % self.capacity
        if self.pairs < self.capacity:
            self._use(self.pairs + 1)
        else:
            self.pairs += 1
        slot = self._slots[row]
        torch.mul(step, length, out=slot.step)
        slot.change.copy_(change)
        slot.curvature.fill_(curvature)
        # The oldest pair's column has nothing but its diagonal, so this forgets that pair.
        slot.row.zero_()
        column = torch.mv(self._square, self._backend.project(self.steps, slot.change)[0])
        torch.div(column, -curvature, out=self._square[:, row])
        slot.corner.fill_(1 / curvature)

    def newest(self, ages: range) -> tuple[list[Tensor], list[Tensor]]:
        """The steps and the changes that are so many pairs old, as far as they are held."""
        rows = [(self.pairs - 1 - age) % self.capacity for age in ages if age < len(self.steps)]
        return [self.steps[row] for row in rows], [self.changes[row] for row in rows]

    def descent(self, gradient: Tensor, initial: Callable[[Tensor], Tensor], size: float) -> Tensor:
        """−B gradient, for B₀ = size · `initial`."""
        correct, steps, changes = self._backend.correct, self.steps, self.changes
        rest, weights = correct(gradient, 1.0, steps, None, self._square, changes)
        shift = weights.mul_(self._diagonal)
        return correct(initial(rest), -size, changes, shift, self._square.t(), steps)[0]

    def state_dict(self) -> dict[str, Any]:
        return {
            "pairs": self.pairs,
            "steps": self.steps.clone(),
            "changes": self.changes.clone(),
            "inverse": self._inverse,
            "curvatures": self._diagonal,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._allocate(len(state["inverse"]), self._steps)
        self._use(state["pairs"])
        self._inverse.copy_(state["inverse"])
        self._diagonal.copy_(state["curvatures"])
        self.steps.copy_(state["steps"])
        self.changes.copy_(state["changes"])
