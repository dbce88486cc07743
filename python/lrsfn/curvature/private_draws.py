"""A random generator for one thread, since rewinding torch's own would repeat others' draws."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from lrsfn.curvature.redirect import Redirect, ThreadMode


class PrivateDraws(ThreadMode):
    """Serves this thread's draws on the CPU from a generator in the state `start`.

    With no `start` it copies the default generator when first used, and moves that along as well.
    """

    supports_higher_order_operators = True

    def __init__(self, start: Tensor | None) -> None:
        super().__init__()
        self.start, self._is_first = start, start is None
        self._generator: torch.Generator | None = None
        self.has_drawn = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code stays compiled. It takes its seeds from operations that are seen here."""
        return True

    def __enter__(self) -> "PrivateDraws":
        self._outer = _default()
        _default_generator.__enter__()
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        _default_generator.__exit__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (_can_draw(func) and _uses_default_generator(args, kwargs)):
            return func(*args, **kwargs)
        generator, self.has_drawn = self._own(), True
        if self._is_first:
            func(*[a.clone() if isinstance(a, Tensor) else a for a in args], **kwargs)
        if func is torch.ops.aten.native_dropout.default:
            return _dropout(generator, *args)
        return func.overloadpacket(*args, **kwargs | {"generator": generator})

    def _own(self) -> torch.Generator:
        if self._generator is None:
            self.start = self._outer.get_state() if self.start is None else self.start
            self._generator = torch.Generator().set_state(self.start)
        return self._generator

    def call(self, method: str, *args: Any) -> Any:
        """A method of the default generator."""
        generator = self._own()
        if self._is_first:
            getattr(self._outer, method)(*args)
        return getattr(generator, method)(*args)


class _Generator:
    """The default generator as `torch.get_rng_state`, and so checkpointing, finds it."""

    def __init__(self, draws: PrivateDraws | None = None) -> None:
        self._draws = draws

    def __getattr__(self, method: str) -> Any:
        if self._draws is None:
            return getattr(_default(), method)
        return functools.partial(self._draws.call, method)


def _default() -> Any:
    for mode in reversed(_get_current_dispatch_mode_stack()):
        if isinstance(mode, PrivateDraws):
            return _Generator(mode)
    return torch.default_generator


_default_generator = Redirect(torch.random, "default_generator", _Generator())


@functools.cache
def _can_draw(func: Any) -> bool:
    """Fused attention is tagged too, but on the CPU it has no dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
        return False
    schemas = [getattr(func.overloadpacket, n)._schema for n in func.overloadpacket.overloads()]
    names = {argument.name for schema in schemas for argument in schema.arguments}
    return "generator" in names or func is torch.ops.aten.native_dropout.default


def _uses_default_generator(args: Any, kwargs: dict[str, Any]) -> bool:
    if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
        return False
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    device = kwargs.get("device") or (tensors[0].device if tensors else None)
    return device is None or device.type == "cpu"


def _dropout(generator: torch.Generator, x: Tensor, p: float, train: bool | None) -> Any:
    """`native_dropout` takes no generator."""
    if train is False:
        return torch.native_dropout(x, p, train)
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return (x * mask).mul_(0.0 if p == 1 else 1 / (1 - p)), mask
