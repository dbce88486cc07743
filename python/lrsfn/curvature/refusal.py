"""Refusing curvature that cannot be shown to be right."""

from typing import NoReturn

_REMEDY = (
    "replace it, or wrap the closure in lrsfn.finite_differences(closure), whose products need "
    "only gradients"
)


class SecondDerivativeError(RuntimeError):
    """The loss has a gradient, but no Hessian that can be trusted."""


def refuse(cause: str, remedy: str | None = None) -> NoReturn:
    raise SecondDerivativeError(f"{cause}; {remedy or _REMEDY}")
