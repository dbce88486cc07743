"""The settings under which a model can be differentiated twice."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from lrsfn.curvature.function_calls import recording_calls
from lrsfn.curvature.redirect import Redirect, Shared
from lrsfn.curvature.replay import frozen_statistics, watch_norms
from lrsfn_kernels.blocks import no_autocast

Hooks = dict[int, Callable[..., Any]]

_RECURRENT = {getattr(torch, name): name for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


@dataclass
class Seen:
    """What forward passes did that a later differentiation must allow for."""

    hooks: list[Hooks] = field(default_factory=list)  # on gradients
    recomputes: bool = False  # user code may run again, as a checkpointed segment does
    recomputes_recurrence: bool = False  # and that code has a recurrent layer


class _ForwardMode(TorchFunctionMode):
    def __init__(self, seen: Seen, scope: ExitStack) -> None:
        super().__init__()
        self.seen, self._scope = seen, scope

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _RECURRENT:
            if _saved_tensor_hooks(True) is not None and not self.seen.recomputes_recurrence:
                self.seen.recomputes = self.seen.recomputes_recurrence = True
                self._scope.enter_context(_unfused_recurrence)
            with _unfused:
                return func(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if func is Tensor.register_hook:
            self.seen.hooks.append(result.hooks_dict_ref())
        elif _saved_tensor_hooks(True) is not None:
            self.seen.recomputes = True
        return result


@Shared
@contextmanager
def _unfused() -> Iterator[None]:
    """cuDNN's RNNs have no second derivative, and oneDNN's hide their matrix products.

    The backends' own `flags()` would reset TF32 and determinism as well.
    """
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    enabled = cudnn.enabled, mkldnn.enabled
    cudnn.enabled = mkldnn.enabled = False
    try:
        yield
    finally:
        cudnn.enabled, mkldnn.enabled = enabled


@Shared
@contextmanager
def _unfused_recurrence() -> Iterator[None]:
    """No mode sees what a backward pass recomputes, so there the functions themselves change."""
    with ExitStack() as stack:
        for function, name in _RECURRENT.items():
            for owner in (torch, torch._VF):  # torch.nn's layers call the second
                stack.enter_context(Redirect(owner, name, _unfused(function)))
        yield


_math_attention = Shared(lambda: sdpa_kernel(SDPBackend.MATH))
_eager = Shared(lambda: torch.compiler.set_stance("force_eager"))


@contextmanager
def _plain_kernels(seen: Seen) -> Iterator[ExitStack]:
    with ExitStack() as stack:
        stack.enter_context(_math_attention)
        # Nothing is compiled until the compiler is imported, and importing it takes a second.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(_eager)
        if seen.recomputes_recurrence:
            stack.enter_context(_unfused_recurrence)
        yield stack


@contextmanager
def forward_pass(seen: Seen) -> Iterator[None]:
    """For user code whose curvature is wanted."""
    with (
        _plain_kernels(seen) as scope,
        watch_norms,
        recording_calls,
        _ForwardMode(seen, scope),
    ):
        yield


def backward_pass(seen: Seen, device: torch.device) -> AbstractContextManager[object]:
    """For differentiating what `forward_pass` built, with the hooks that were seen silent."""
    if seen.recomputes or seen.hooks:
        return _guarded_backward_pass(seen, device)
    return no_autocast(device)


@contextmanager
def _guarded_backward_pass(seen: Seen, device: torch.device) -> Iterator[None]:
    """A checkpointed segment runs forward again, and must pick the kernels it picked before."""
    with silenced(seen.hooks), _plain_kernels(seen), frozen_statistics(), no_autocast(device):
        yield


def parameter_hooks(params: Iterable[Tensor]) -> list[Hooks]:
    """Those that another thread has silenced just now are included."""
    tables = [p._backward_hooks for p in params if p._backward_hooks is not None]
    return [table for table in tables if table or _silence(table).is_active]


@contextmanager
def silenced(hooks: Iterable[Hooks]) -> Iterator[None]:
    with ExitStack() as stack:
        for table in hooks:
            stack.enter_context(_silence(table))
        yield


def _silence(table: Hooks) -> Shared:
    return Shared(lambda: _emptied(table), id(table))


@contextmanager
def _emptied(table: Hooks) -> Iterator[None]:
    entries = dict(table)
    table.clear()
    try:
        yield
    finally:
        table.update(entries)
