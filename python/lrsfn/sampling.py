"""Batches that grow, which take a sub-sampled Newton method to the minimum at a fixed step."""

import math
from collections.abc import Iterator, Sized

import numpy as np
import torch
from torch.utils.data import Sampler

from lrsfn.arguments import integer, number

_FROM_ONE = number("a finite number from 1", lambda value: 1 <= value < math.inf)


class GrowingBatchSampler(Sampler[list[int]]):
    """A DataLoader's `batch_sampler`. Batch k has `first` · `growth`^(k^`power`) distinct indices.

    Growth is geometric at `power=1` and faster above, and ends at the whole of `data`, which is a
    data set or its length. One pass gives batches `start` to `steps` − 1. Each is drawn from the
    seed and k alone, so `start` resumes a run. `seed=None` draws a seed from torch's generator.
    """

    def __init__(
        self,
        data: Sized | int,
        first: int,
        steps: int,
        *,
        growth: float = 2.0,
        power: float = 1.0,
        start: int = 0,
        seed: int | None = None,
    ) -> None:
        self.population = len(data) if isinstance(data, Sized) else data
        integer(1).check("the length of data", self.population)
        integer(1).check("first", first)
        integer(1).check("steps", steps)
        integer(0, steps).check("start", start)
        _FROM_ONE.check("growth", growth)
        _FROM_ONE.check("power", power)
        self.seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        integer(0).check("seed", self.seed)
        self.first, self.steps, self.start = first, steps, start
        self.growth, self.power = growth, power

    def size(self, step: int) -> int:
        try:
            return min(round(self.first * self.growth ** (step**self.power)), self.population)
        except OverflowError:
            return self.population

    def __len__(self) -> int:
        return self.steps - self.start

    def __iter__(self) -> Iterator[list[int]]:
        for step in range(self.start, self.steps):
            generator = np.random.default_rng([self.seed, step])
            yield generator.choice(self.population, self.size(step), replace=False).tolist()
