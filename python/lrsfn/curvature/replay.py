"""Calling a closure again within a step, as though for the first time."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase

from lrsfn.curvature.redirect import Redirect


class Replay:
    """Create it before a step's first closure call, and wrap each later one in `again()`."""

    def __init__(self) -> None:
        self._random = _random_state()

    @contextmanager
    def again(self) -> Iterator[None]:
        """Repeat the first call's random numbers, and leave BatchNorm statistics where they are."""
        current = _random_state()
        _set_random_state(self._random)
        try:
            with frozen_statistics():
                yield
        finally:
            _set_random_state(current)


def is_capturing() -> bool:
    """Whether work is being recorded into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _random_state() -> tuple[Tensor, Tensor | None]:
    # A CUDA graph being captured owns its generator, and refuses to show its state.
    on_gpu = torch.cuda.is_initialized() and not is_capturing()
    return torch.get_rng_state(), torch.cuda.get_rng_state() if on_gpu else None


def _set_random_state(state: tuple[Tensor, Tensor | None]) -> None:
    torch.set_rng_state(state[0])
    if state[1] is not None:
        torch.cuda.set_rng_state(state[1])


class _Norms(threading.local):
    """An optimizer has no model, so normalisation layers are found by watching them being called.

    A compiled model makes no such calls. Its layers are remembered from its eager curvature passes.
    """

    def __init__(self) -> None:
        self.known: weakref.WeakSet[_NormBase] = weakref.WeakSet()
        self.scopes: list[dict[int, tuple[Tensor, Tensor]]] = []


_norms = _Norms()


def _save(module: _NormBase, scope: dict[int, tuple[Tensor, Tensor]]) -> None:
    if module.training:
        for buffer in module.buffers(recurse=False):
            if id(buffer) not in scope and not torch.nn.parameter.is_lazy(buffer):
                scope[id(buffer)] = buffer, buffer.clone()


def _watched_call(module: _NormBase, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        _norms.known.add(module)
        for scope in _norms.scopes:
            _save(module, scope)
    return torch.nn.Module.__call__(module, *args, **kwargs)


watch_norms = Redirect(_NormBase, "__call__", _watched_call)


@contextmanager
def frozen_statistics() -> Iterator[None]:
    """Undo, on leaving, whatever the block did to running statistics."""
    scope: dict[int, tuple[Tensor, Tensor]] = {}
    for module in _norms.known:
        _save(module, scope)
    _norms.scopes.append(scope)
    try:
        with watch_norms:
            yield
    finally:
        _norms.scopes.pop()
        for buffer, saved in scope.values():
            # Live graphs have saved these buffers, and would object to a new version.
            buffer.data.copy_(saved)
