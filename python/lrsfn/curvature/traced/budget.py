"""The memory that a trace holds beside the graph, counted by the sizes of its live tensors."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage


class Budget:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._sizes: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        # What is freed is noticed only by a new sum, which is put off until it matters.
        self._most = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def exempt(self, tensor: Tensor) -> None:
        """Unless it is counted already, this memory is the graph's or the model's."""
        self._sizes.setdefault(tensor.untyped_storage(), 0)

    def count(self, tensor: Tensor) -> None:
        """Its memory counts, once, for as long as it lives."""
        if (storage := tensor.untyped_storage()) not in self._sizes:
            self._sizes[storage] = size = storage.nbytes()
            self._most += size

    def spare(self) -> float:
        """In bytes."""
        self._most = sum(self._sizes.values())
        return self.limit - self._most

    def is_exceeded(self) -> bool:
        return self._most > self.limit and self.spare() < 0


_active: ContextVar[Budget | None] = ContextVar("budget", default=None)


def active_budget() -> Budget:
    """That of the trace which is being built or run."""
    return _active.get() or Budget(math.inf)
