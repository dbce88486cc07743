"""Calling a closure again within a step, as though for the first time."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase

from lrsfn.curvature.private_draws import PrivateDraws
from lrsfn.curvature.redirect import Redirect


class Replay:
    """Wrap a step's first closure call in `first()`, and each later one in `again()`.

    Without `first()`, later calls start from the generators as they are now. `device` is that of
    the parameters; None stands for any.

    A lone thread rewinds torch's generators. Among others it draws from a private one, at a price
    for every operation, so that is done only while the closure is not known to draw nothing.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self._device, self._may_draw = device, True
        self._mark()

    def _mark(self) -> None:
        self._on_cpu = torch.get_rng_state()
        self._on_gpus = {gpu: torch.cuda.get_rng_state(gpu) for gpu in _gpus(self._device)}

    @contextmanager
    def first(self) -> Iterator[None]:
        self._mark()
        if _is_alone():
            self._may_draw = True
            yield
            return
        if self._may_draw:
            with PrivateDraws(None) as draws:
                yield
            self._may_draw = draws.has_drawn
            self._on_cpu = self._on_cpu if draws.start is None else draws.start
        else:
            yield
            self._may_draw = not torch.equal(self._on_cpu, torch.get_rng_state())
        self._on_gpus = {
            gpu: state
            for gpu, state in self._on_gpus.items()
            if not torch.equal(state, torch.cuda.get_rng_state(gpu))
        }

    def again(self) -> AbstractContextManager[None]:
        """Repeat the first call's random numbers, and leave BatchNorm statistics where they are."""
        if _is_alone():
            return _Rewound(self._on_cpu, self._on_gpus)
        return self._privately() if self._may_draw else _Rewound(None, self._on_gpus)

    @contextmanager
    def _privately(self) -> Iterator[None]:
        with _Rewound(None, self._on_gpus), PrivateDraws(self._on_cpu) as draws:
            yield
        self._may_draw = draws.has_drawn


def _is_alone() -> bool:
    return threading.active_count() == 1


def is_capturing() -> bool:
    """Whether work is being recorded into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _gpus(device: torch.device | None) -> list[torch.device]:
    # A CUDA graph being captured owns its generator, and refuses to show its state.
    if not torch.cuda.is_initialized() or is_capturing():
        return []
    if device is not None and device.type == "cuda":
        return [device]
    if device is not None and not _is_alone():
        return []
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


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

    This is a class because a generator would cost a small problem a twentieth of each line search.
    """

    def __enter__(self) -> None:
        self._scope: dict[int, tuple[Tensor, Tensor]] = {}
        for module in _norms.known or ():
            _save(module, self._scope)
        _norms.scopes.append(self._scope)
        watch_norms.__enter__()

    def __exit__(self, *error: object) -> None:
        watch_norms.__exit__()
        _norms.scopes.pop()
        for buffer, saved in self._scope.values():
            # Live graphs have saved these buffers, and would object to a new version.
            buffer.data.copy_(saved)


class _Rewound(frozen_statistics):
    """The block also starts from these states of the generators, and its draws are undone."""

    def __init__(self, on_cpu: Tensor | None, on_gpus: dict[torch.device, Tensor]) -> None:
        self._on_cpu, self._on_gpus = on_cpu, on_gpus

    def __enter__(self) -> None:
        super().__enter__()
        self._swap()

    def __exit__(self, *error: object) -> None:
        self._swap()
        super().__exit__()

    def _swap(self) -> None:
        if (state := self._on_cpu) is not None:
            self._on_cpu = torch.get_rng_state()
            torch.set_rng_state(state)
        if states := self._on_gpus:
            self._on_gpus = {gpu: torch.cuda.get_rng_state(gpu) for gpu in states}
            for gpu, state in states.items():
                torch.cuda.set_rng_state(state, gpu)
