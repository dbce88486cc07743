"""Calling a closure again within a step, as though for the first time."""

import threading
import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase

from lrsfn.curvature.redirect import Redirect

RandomState = tuple[Tensor, Tensor | None]


class Replay:
    """Create it before a step's first closure call, and wrap each later one in `again()`."""

    def __init__(self) -> None:
        self._random = _random_state()

    def again(self) -> AbstractContextManager[None]:
        """Repeat the first call's random numbers, and leave BatchNorm statistics where they are."""
        return frozen_statistics(self._random)


def is_capturing() -> bool:
    """Whether work is being recorded into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _random_state() -> RandomState:
    # A CUDA graph being captured owns its generator, and refuses to show its state.
    on_gpu = torch.cuda.is_initialized() and not is_capturing()
    return torch.get_rng_state(), torch.cuda.get_rng_state() if on_gpu else None


def _set_random_state(state: RandomState) -> None:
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


class frozen_statistics:
    """Undoes, on leaving, whatever the block did to running statistics.

    Given a `random` state, the block starts from that, and its draws are undone too. This is a
    class because a generator would cost a small problem a twentieth of each line search.
    """

    def __init__(self, random: RandomState | None = None) -> None:
        self._random = random

    def __enter__(self) -> None:
        self._scope: dict[int, tuple[Tensor, Tensor]] = {}
        for module in _norms.known or ():
            _save(module, self._scope)
        _norms.scopes.append(self._scope)
        watch_norms.__enter__()
        if self._random is not None:
            self._outer = _random_state()
            _set_random_state(self._random)

    def __exit__(self, *error: object) -> None:
        watch_norms.__exit__()
        _norms.scopes.pop()
        for buffer, saved in self._scope.values():
            # Live graphs have saved these buffers, and would object to a new version.
            buffer.data.copy_(saved)
        if self._random is not None:
            _set_random_state(self._outer)
