"""Checks of arguments, with errors that give the name, the value and what is allowed."""

import math
from collections.abc import Callable, Container
from numbers import Integral, Real
from typing import Any, NamedTuple

from torch import Tensor


class Allowed(NamedTuple):
    description: str
    holds: Callable[[Any], bool]

    def check(self, name: str, value: Any) -> None:
        if not self.holds(value):
            raise ValueError(f"{name}={value!r} is not allowed; pass {self.description}")

    def __or__(self, other: "Allowed") -> "Allowed":
        return Allowed(
            f"{self.description}, or {other.description}",
            lambda value: self.holds(value) or other.holds(value),
        )


def integer(low: float = -math.inf, high: float = math.inf) -> Allowed:
    limits = f" from {low}" * (low > -math.inf) + f" up to {high}" * (high < math.inf)
    return Allowed(
        f"an integer{limits}",
        lambda v: isinstance(v, Integral) and not isinstance(v, bool) and low <= int(v) <= high,
    )


def number(description: str, holds: Callable[[float], bool]) -> Allowed:
    def is_number(value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.numel() == 1
        return isinstance(value, Real) and not isinstance(value, bool)

    return Allowed(description, lambda value: is_number(value) and holds(float(value)))


def one_of(*choices: Any) -> Allowed:
    kinds: Container[type] = {type(choice) for choice in choices}
    return Allowed(" or ".join(map(repr, choices)), lambda v: type(v) in kinds and v in choices)


POSITIVE = number("a positive, finite number", lambda value: 0 < value < math.inf)
NON_NEGATIVE = number("a finite number from 0", lambda value: 0 <= value < math.inf)
FRACTION = number("a number from 0 and below 1", lambda value: 0 <= value < 1)
