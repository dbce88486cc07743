"""Writing to the parameters, with each group's learning rate and weight decay."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lrsfn.arguments import NON_NEGATIVE
from lrsfn.curvature import Layout
from lrsfn.linalg.combination import Combination, constant
from lrsfn_kernels.backends.interface import Backend
from lrsfn_kernels.blocks import packed, small_tensor

# How far below zero rounding may take a schedule: in Python's floats, and in a float32 tensor as a
# share of the rate that it started from.
_ROUNDING, _RELATIVE_ROUNDING = 1e-12, 1e-6


def rate(group: dict[str, Any], name: str) -> float:
    """A group's `lr` or `weight_decay`, which a scheduler may have set to anything."""
    value = float(group[name])
    if value < 0:
        start = float(group.get(f"initial_{name}", 0.0))
        if value >= -max(_ROUNDING, _RELATIVE_ROUNDING * start):
            return 0.0
        NON_NEGATIVE.check(name, value)
    return value


class Weights:
    def __init__(self, layout: Layout, backend: Backend) -> None:
        self.layout, self.backend = layout, backend
        self.groups: list[dict[str, Any]] = []  # one for each parameter
        self._pairs: list[tuple[float, float]] = []
        self._overwrite = constant((0.0, 1.0), layout.device).repeat(len(layout.params), 1)

    def read_groups(self, unused: frozenset[int]) -> None:
        """Take this step's rates from each parameter's group. `lr` becomes the largest.

        As in torch, a parameter that got no gradient does not decay.
        """
        pairs = [(1 - (lr := rate(g, "lr")) * rate(g, "weight_decay"), lr) for g in self.groups]
        for index in unused:
            pairs[index] = 1.0, pairs[index][1]
        if pairs == self._pairs:
            return
        if not all(math.isfinite(keep + lr) for keep, lr in pairs):
            raise ValueError("a group's lr or weight_decay is not finite; check the scheduler")
        self._pairs, self._rates = pairs, small_tensor(pairs, self.layout.device)
        self.lr = max(lr for _, lr in pairs)
        self.decays = any(keep != 1 for keep, _ in pairs)
        self._uniform = all(lr == self.lr for _, lr in pairs)
        self._relative_lr: Tensor | None = None

    def relative_lr(self) -> Tensor | None:
        """Each coordinate's learning rate over the largest; None if all are equal."""
        if not self._uniform and self._relative_lr is None:
            vector = torch.empty(
                self.layout.size, dtype=self.layout.dtype, device=self.layout.device
            )
            for piece, (_, lr) in zip(vector.split(self.layout.sizes), self._pairs, strict=True):
                piece.fill_(lr / self.lr)
            self._relative_lr = vector
        return self._relative_lr

    def flat(self) -> Tensor:
        """An exact copy: the working dtype holds every parameter's values."""
        return self.layout.flatten(self.layout.params)

    def advance(self, direction: Combination, enabled: Tensor | None) -> None:
        """w ← (1 − lr · weight_decay) w + lr · direction"""
        self._write(direction, self._rates, enabled)

    def decay(self) -> None:
        if self.decays:
            torch._foreach_mul_(self.layout.params, [keep for keep, _ in self._pairs])

    def move_to(self, origin: Tensor, direction: Tensor, size: float) -> None:
        """w ← origin + size · direction"""
        coefficients = small_tensor((size, 1.0), origin.device)
        self._write(Combination(direction[None], coefficients, origin), self._overwrite, None)

    @contextmanager
    def tentatively(self) -> Iterator[Tensor]:
        """Gives the current weights, and puts them back bit for bit if anything is raised."""
        origin = self.flat()
        try:
            yield origin
        except BaseException:
            torch._foreach_copy_(self.layout.params, self.layout.split(origin))
            raise

    def overflow_check(self, reach: Tensor) -> Tensor:
        """A value that is finite only if no weight can overflow by moving up to `reach`."""
        # Under 1e30 a move is below half the spacing of the largest float32.
        check = reach * (1e278 if self.layout.dtype == torch.float32 else 1e17)
        if halves := [p for p in self.layout.params if p.dtype == torch.float16 and p.numel()]:
            peak = torch.stack(torch._foreach_norm(halves, torch.inf)).max()
            check = check + (peak + reach).half()
        return check

    def _write(self, combination: Combination, rates: Tensor, enabled: Tensor | None) -> None:
        params = self.layout.params
        targets = [packed(p) for p in params]
        combination.add_to(targets, rates, self.backend, enabled)
        for p, target in zip(params, targets, strict=True):
            if target is not p:
                p.copy_(target)
        torch.autograd.graph.increment_version(params)
